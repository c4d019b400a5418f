"""Batches for one process, fetched in the fastest way that the data set allows."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import IterableDataset, Subset, TensorDataset

from hogwild.data.envs import EnvDataset
from hogwild.task import Task, overrides

LENGTH_POOL_BATCHES = 50


class Source:
    """One data set. Tensors stay on the device, and environments in memory once they are loaded."""

    def __init__(self, task: Task, data: Any, batch_size: int) -> None:
        self._task, self._data, self._batch_size = task, data, batch_size
        self._device = task.context.device
        self._channels_last = task.context.config.compute.channels_last
        self._tensors = None if overrides(task, "collate") else _tensors_of(data)
        if self._tensors is not None:
            self._tensors = [tensor.to(self._device) for tensor in self._tensors]
        if isinstance(data, EnvDataset):
            self._env = functools.cache(data._load_env)
        self.batches = None if isinstance(data, IterableDataset) else math.ceil(len(data) / batch_size)

    def walk(self, seed: list[int] | None = None, part: int = 0, parts: int = 1) -> Iterator[Any]:
        """Every `parts`-th batch of one pass: in order without a seed, else shuffled."""
        context = self._task.context
        if self.batches is None:
            samples = itertools.islice(self._data, part, None, parts)
            while chunk := list(itertools.islice(samples, self._batch_size)):
                context.batch_size = len(chunk)
                yield self._place(self._task.collate(chunk))
            return
        for indices in self._plan(seed)[part::parts]:
            context.batch_size = len(indices)
            yield self._fetch(indices)

    def _plan(self, seed: list[int] | None) -> list[torch.Tensor]:
        options, size = self._task.context.config.data, self._batch_size
        generator = np.random.default_rng(seed)
        shuffle = seed is not None and options.shuffle
        order = generator.permutation(len(self._data)) if shuffle else np.arange(len(self._data))
        grouped = seed is not None and options.group_by_length
        if grouped:
            pools = np.arange(len(order)) // (size * LENGTH_POOL_BATCHES)
            order = order[np.lexsort((np.asarray(self._data.lengths)[order], pools))]
        indices = torch.from_numpy(order)
        plan = list((indices if self._tensors is None else indices.to(self._device)).split(size))
        return [plan[i] for i in generator.permutation(len(plan))] if grouped and shuffle else plan

    def _fetch(self, indices: torch.Tensor) -> Any:
        data = self._data
        if self._tensors is not None:
            batch = [tensor.index_select(0, indices) for tensor in self._tensors]
            return self._place(batch) if self._channels_last else batch
        if isinstance(data, EnvDataset):
            samples = [data._make_sample(i, self._env(int(data._env_of[i]))) for i in indices.tolist()]
        elif hasattr(data, "__getitems__"):
            samples = data.__getitems__(indices.tolist())
        else:
            samples = [data[i] for i in indices.tolist()]
        return self._place(self._task.collate(samples))

    def _place(self, batch: Any) -> Any:
        if self._device.type == "cpu" and not self._channels_last:
            return batch
        return tree_map_only(torch.Tensor, self._move, batch)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        layout = torch.channels_last if self._channels_last and tensor.dim() == 4 else torch.preserve_format
        return tensor.to(self._device, memory_format=layout)


def _tensors_of(data: Any) -> list[torch.Tensor] | None:
    if type(data) is Subset and (whole := _tensors_of(data.dataset)) is not None:
        return [tensor[torch.as_tensor(data.indices)] for tensor in whole]
    return list(data.tensors) if type(data) is TensorDataset else None


def _sources(task: Task, data: Any, batch_size: int) -> dict[str | None, Source]:
    named = data if isinstance(data, Mapping) else {None: data}
    return {name: Source(task, each, batch_size) for name, each in named.items()}


class Feed:
    """One process's share of the training data. Named streams take turns by weight, and the first sets
    the length of an epoch."""

    def __init__(self, task: Task, data: Any, part: int = 0, parts: int = 1) -> None:
        self._context = task.context
        config = task.context.config
        self._seed, self._part, self._parts = config.seed, part, parts
        self._sources = _sources(task, data, config.batch_size)
        self._first, *others = self._sources
        self._turns = {name: config.data.streams.get(name or "", 1) for name in self._sources}
        self._others = {name: self._endless(name, number) for number, name in enumerate(others, 1)}
        self.batches = self._sources[self._first].batches
        """Per epoch, of all processes together; None for iterable data."""
        if self.batches is not None:
            rounds = self.batches // self._turns[self._first]
            self.batches += rounds * sum(self._turns[name] for name in others)

    def epoch(self, number: int) -> Iterator[Any]:
        context = self._context
        context.epoch = number
        first = self._sources[self._first].walk([self._seed, 0, number], self._part, self._parts)
        for count, batch in enumerate(first, 1):
            context.stream = self._first
            yield batch
            if self._others and count % self._turns[self._first] == 0:
                for name, batches in self._others.items():
                    context.stream = name
                    yield from itertools.islice(batches, self._turns[name])

    def _endless(self, name: str | None, number: int) -> Iterator[Any]:
        source = self._sources[name]
        parts = min(self._parts, source.batches or self._parts)  # Or a short stream starves a process.
        for lap in itertools.count():
            yield from source.walk([self._seed, number, lap], self._part % parts, parts)


class Scorer:
    """Runs the task's `evaluate` on its validation data."""

    def __init__(self, task: Task, data: Any) -> None:
        config = task.context.config
        self._task = task
        self._sources = _sources(task, data, config.eval.batch_size or config.batch_size)

    def __call__(self, model: torch.nn.Module, final: bool = False) -> dict[str, float]:
        context = self._task.context
        context.final = final
        model.eval()
        with torch.no_grad():
            values = self._task.evaluate(model, self._batches())
        model.train()
        context.final = False
        return {name: float(value) for name, value in values.items()}

    def _batches(self) -> Iterator[Any]:
        for name, source in self._sources.items():
            self._task.context.stream = name
            yield from source.walk()
