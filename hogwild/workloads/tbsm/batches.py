"""Samples as a data set that is fetched a batch at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from hogwild.workloads.tbsm.samples import Samples

UNLABELLED = -1.0


class Batches(Dataset[Any]):
    """`__getitems__` returns a whole batch: the ids per table, dense values, labels and sample numbers."""

    def __init__(self, samples: Samples) -> None:
        users, items, categories = samples.ids
        if (users == users[:, :1]).all():
            users = users[:, :1]
        self._ids = [np.ascontiguousarray(ids) for ids in (users, items, categories)]
        self._dense = np.ascontiguousarray(samples.dense_values().transpose(1, 2, 0), np.float32)
        labels = np.full(len(samples), UNLABELLED) if samples.labels is None else samples.labels
        self._labels = labels.astype(np.float32)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> list[Any]:
        return self.__getitems__([index])

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        rows = np.asarray(indices)
        ids = [torch.from_numpy(each.take(rows, axis=0).astype(np.int64)) for each in self._ids]
        dense = self._dense.take(rows, axis=0) if len(self._dense) > 1 else self._dense.copy()
        return [ids, *map(torch.from_numpy, (dense, self._labels[rows], rows))]
