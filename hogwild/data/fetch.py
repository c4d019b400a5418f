"""From sample indices to the batch that a DataLoader would give, on a device."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import TensorDataset

from hogwild.data.streams import unwrap
from hogwild.task import Task, overrides

Fetch = Callable[[np.ndarray], Any]


def fetcher(data: Any, task: Task) -> Fetch:
    """Reads a whole batch in one call wherever the data set allows it."""
    whole, selected = unwrap(data)
    if selected is not None:
        inner = fetcher(whole, task)
        return lambda indices: inner(selected[indices])
    if callable(getattr(data, "__getitems__", None)):
        return lambda indices: task.collate(data.__getitems__(indices.tolist()))
    if not overrides(task, "collate"):
        if type(data).__getitem__ is TensorDataset.__getitem__:
            return lambda indices: [_select(tensor, indices) for tensor in data.tensors]
        if isinstance(data, Tensor):
            return partial(_select, data)
    return lambda indices: task.collate([data[index] for index in indices.tolist()])


def _select(tensor: Tensor, indices: np.ndarray) -> Tensor:
    return tensor.index_select(0, torch.from_numpy(indices))


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuilds nested lists, tuples, dicts and dataclasses around changed contents."""
    if isinstance(value, list):
        return [map_leaves(item, change) for item in value]
    if isinstance(value, tuple) and not isinstance(value, PackedSequence):
        items = [map_leaves(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_leaves(item, change)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_leaves(getattr(value, field.name), change))
        return record
    return change(value)


def mover(device: torch.device, channels_last: bool) -> Callable[[Any], Any]:
    """A function that puts a batch on the device."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf = leaf.to(device, non_blocking=True)
            return (
                leaf.contiguous(memory_format=torch.channels_last)
                if channels_last and leaf.ndim == 4
                else leaf
            )
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    if device.type == "cpu" and not channels_last:
        return lambda batch: batch
    return lambda batch: map_leaves(batch, move)
