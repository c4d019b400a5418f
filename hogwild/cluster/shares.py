"""A host's share of the training data. The shares are disjoint, and together they are all of it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from hogwild.cluster.hosts import Host
from hogwild.config import Config
from hogwild.data.envs import EnvDataset
from hogwild.data.seeds import derive_seed
from hogwild.data.streams import Streams, as_streams, is_iterable
from hogwild.errors import InputError


class _Strided(IterableDataset[Any]):
    def __init__(self, data: Any, host: Host) -> None:
        self._data, self._host = data, host

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._data, "set_epoch"):
            self._data.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return islice(self._data, self._host.index, None, self._host.count)


def share_out(streams: Streams, host: Host, config: Config) -> Streams:
    return as_streams({name: _share(data, host, config) for name, data in streams.items()}, "train_data")


def _share(data: Any, host: Host, config: Config) -> Any:
    if is_iterable(data):
        return _Strided(data, host) if config.data.shard else data
    random = np.random.RandomState(derive_seed(config.seed, "hosts"))
    parts, unit = (
        (len(data._names), "environments") if isinstance(data, EnvDataset) else (len(data), "samples")
    )
    if parts < host.count:
        raise InputError(
            f"The data has {parts} {unit}, which {host.count} hosts cannot share. Use fewer hosts."
        )
    if not isinstance(data, EnvDataset):
        return Subset(data, np.sort(random.permutation(parts)[host.index :: host.count]))  # type: ignore[arg-type]
    sizes, order = np.diff(data._starts), random.permutation(parts)
    owners, totals = np.empty(parts, np.int64), np.zeros(host.count, np.int64)
    for env in order[np.argsort(-sizes[order], kind="stable")]:  # The largest first, to whoever has least.
        owners[env] = totals.argmin()
        totals[owners[env]] += sizes[env]
    return Subset(data, np.flatnonzero(owners[data._env_of] == host.index))  # type: ignore[arg-type]
