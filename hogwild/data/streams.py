"""What `train_data` and `val_data` returned, checked and made uniform: data sets by stream name."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from hogwild.data.envs import Arrays, EnvDataset
from hogwild.errors import InputError

Streams = dict[str | None, Any]
"""A lone data set is under None."""


def is_iterable(data: Any) -> bool:
    return isinstance(data, IterableDataset) or not (
        hasattr(data, "__getitem__") and hasattr(data, "__len__")
    )


def as_streams(data: Any, method: str) -> Streams:
    streams: Streams = dict(data) if isinstance(data, Mapping) else {None: data}
    if not streams:
        raise InputError(f"{method}() returned an empty dict. Return at least one data set.")
    for name, stream in streams.items():
        what = f"{method}()" if name is None else f"{method}()[{name!r}]"
        if not isinstance(name, str | None):
            raise InputError(f"{what} is not named by a string. Use strings as the keys.")
        if isinstance(stream, DataLoader):
            raise InputError(f"{what} is a DataLoader. Return its dataset: the ranks do the batching.")
        if isinstance(stream, Iterator) and not isinstance(stream, IterableDataset):
            raise InputError(f"{what} is an iterator, which runs only once. Return an IterableDataset.")
        if isinstance(stream, str) or (is_iterable(stream) and not isinstance(stream, Iterable)):
            raise InputError(
                f"{what} is a {type(stream).__name__}. Return a Dataset with __getitem__ and __len__, "
                "or an IterableDataset."
            )
        if not is_iterable(stream) and not len(stream):
            raise InputError(f"{what} is empty. Check the path and the filters of the data.")
        if isinstance(stream, EnvDataset) and type(stream).__getitem__ is not EnvDataset.__getitem__:
            raise InputError(f"{what} overrides __getitem__, which the cache does not call. Pass `sample`.")
    return {name: _env_subset(stream) for name, stream in streams.items()}


def unwrap(data: Any) -> tuple[Any, np.ndarray | None]:
    """The data set under any plain Subsets, as `random_split` makes, and the indices that they select."""
    indices = None
    while type(data) is Subset:
        chosen = np.asarray(data.indices, np.int64)
        chosen = np.where(chosen < 0, chosen + len(data.dataset), chosen)  # type: ignore[arg-type]
        indices = chosen if indices is None else chosen[indices]
        data = data.dataset
    return data, indices


def _env_subset(data: Any) -> Any:
    whole, indices = unwrap(data)
    if indices is None or not isinstance(whole, EnvDataset):
        return data
    envs = [whole._names[env] for env in whole._env_of[indices]]
    return EnvDataset(envs, whole._load, partial(_sample_of_subset, whole, indices))


def _sample_of_subset(whole: EnvDataset, indices: np.ndarray, index: int, arrays: Arrays) -> Any:
    return whole._make_sample(int(indices[index]), arrays)


def lengths_of(data: Any) -> np.ndarray:
    whole, indices = unwrap(data)
    if isinstance(whole, EnvDataset) or len(getattr(whole, "lengths", ())) != len(whole):
        raise InputError(
            "data.group_by_length needs a map-style data set, outside the env cache, whose `lengths` "
            "has one number per sample. Add that attribute, or switch the option off."
        )
    lengths = np.asarray(whole.lengths)
    return lengths if indices is None else lengths[indices]
