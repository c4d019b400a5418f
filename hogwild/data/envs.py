"""Data that is grouped into environments, which are slow to load and need not all fit in memory."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from hogwild.errors import InputError

Arrays = Mapping[str, np.ndarray]


class EnvDataset(Dataset[Any]):
    """A data set whose environments (houses, scenes, videos, shards) are served by the env cache.

    `envs[i]` names the environment of sample i. `load(env)` returns a dict of arrays, with the same
    shapes each time; it runs in a background loader. `sample(i, arrays)` makes sample i from its
    environment's arrays, which are read-only. Without `sample`, every array has one row for each of
    the environment's samples, in their order, and a sample is the dict of its rows.

    Data sets that are given the same `load` share what the cache holds. Outside a run this is an
    ordinary Dataset that keeps only the last environment.
    """

    def __init__(
        self,
        envs: Iterable[Hashable],
        load: Callable[[Any], Mapping[str, Any]],
        sample: Callable[[int, Arrays], Any] | None = None,
    ) -> None:
        numbers: dict[Hashable, int] = {}
        names = envs.tolist() if hasattr(envs, "tolist") else envs  # Tensors hash by identity.
        self._env_of = np.fromiter((numbers.setdefault(name, len(numbers)) for name in names), np.int64)
        self._names = list(numbers)
        self._load = load
        self._sample = sample
        # Environment e has the samples _members[_starts[e]:_starts[e + 1]], in rising order.
        self._members = np.argsort(self._env_of, kind="stable")
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(self._env_of, minlength=len(numbers)))])

    def __len__(self) -> int:
        return len(self._env_of)

    def __getitem__(self, index: int) -> Any:
        env = int(self._env_of[index])
        if env not in self._last:
            self._last.clear()
            self._last[env] = self._load_env(env)
        return self._make_sample(int(index) % len(self), self._last[env])

    @cached_property
    def _last(self) -> dict[int, Arrays]:
        return {}

    def _samples_of(self, env: int) -> np.ndarray:
        return self._members[self._starts[env] : self._starts[env + 1]]

    def _load_env(self, env: int) -> dict[str, np.ndarray]:
        name = self._names[env]
        try:
            loaded = self._load(name)
        except InputError as error:
            raise InputError(f"Environment {name!r}: {error}") from error
        except Exception as error:
            error.add_note(f"This happened while loading environment {name!r}.")
            raise
        if not isinstance(loaded, Mapping):
            raise InputError(f"load({name!r}) returned a {type(loaded).__name__}. Return a dict of arrays.")
        arrays = {key: np.asarray(value, order="C").view() for key, value in loaded.items()}
        for key, array in arrays.items():
            if not isinstance(key, str) or array.dtype.kind not in "biufcSU":
                raise InputError(
                    f"load({name!r}) returned {key!r} of type {array.dtype}. "
                    "Return arrays of numbers or fixed-width strings, under string keys."
                )
            array.flags.writeable = False
        return arrays

    def _make_sample(self, index: int, arrays: Arrays) -> Any:
        if self._sample is not None:
            return self._sample(index, arrays)
        env = int(self._env_of[index])
        members = self._samples_of(env)
        for key, array in arrays.items():
            if array.shape[:1] != members.shape:
                raise InputError(
                    f"Environment {self._names[env]!r} has {len(members)} samples, but its array {key!r} has "
                    f"shape {array.shape}. Return one row per sample, or give EnvDataset a `sample` function."
                )
        row = members.searchsorted(index)
        return {key: array[row].copy() for key, array in arrays.items()}
