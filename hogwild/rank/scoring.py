"""Running a model over held-out data, in order: for the evaluator, `hogwild eval` and `hogwild predict`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from torch import nn

from hogwild.config import Config
from hogwild.data.cache import plan_cache
from hogwild.data.cache_readers import PrivateReader, Reader
from hogwild.data.envs import EnvDataset
from hogwild.data.fetch import fetcher, mover
from hogwild.data.sources import read_samples
from hogwild.data.streams import Streams, as_streams, is_iterable
from hogwild.errors import InputError
from hogwild.task import Task, scalar


class Batches:
    """Every sample once, on the task's device. It sets the context's stream and batch size as it goes."""

    def __init__(
        self,
        task: Task,
        streams: Streams,
        batch_size: int,
        reader: Reader | None = None,
        beat: Callable[[], None] = lambda: None,
    ) -> None:
        if reader is None and (cache := plan_cache({}, streams, task.context.config)):
            reader = PrivateReader(*cache)
        self._task, self._streams, self._size, self._reader, self._beat = (
            task,
            streams,
            batch_size,
            reader,
            beat,
        )
        self._cursor = 0
        self.indices = np.zeros(0, np.int64)
        """Where the samples of the batch at hand stand in their data set."""

    def __iter__(self) -> Iterator[Any]:
        context = self._task.context
        move, self._cursor = mover(context.device, context.config.compute.channels_last), 0
        for name, data in self._streams.items():
            context.stream, empty = name, True
            for indices, batch in self._iterated(data) if is_iterable(data) else self._indexed(data):
                self.indices, context.batch_size, empty = indices, len(indices), False
                self._beat()
                yield move(batch)
            if empty:
                raise InputError("val_data() gave no samples. Its __iter__ must start afresh each time.")

    def _iterated(self, data: Any) -> Iterator[tuple[np.ndarray, Any]]:
        samples, start = iter(data), 0
        while chunk := list(islice(samples, self._size)):
            yield np.arange(start, start := start + len(chunk)), self._task.collate(chunk)

    def _indexed(self, data: Any) -> Iterator[tuple[np.ndarray, Any]]:
        if isinstance(data, EnvDataset):
            order, fetch = data._members, self._by_env(data)  # One environment after another.
        else:
            order, fetch = np.arange(len(data)), fetcher(data, self._task)
        for start in range(0, len(order), self._size):
            indices = order[start : start + self._size]
            yield indices, fetch(indices)

    def _by_env(self, data: EnvDataset) -> Callable[[np.ndarray], Any]:
        reader, before = self._reader, self._cursor
        assert reader is not None
        ids = reader.catalog.ids(data)
        self._cursor += len(ids)

        def fetch(indices: np.ndarray) -> Any:
            samples = []
            for env, members in groupby(indices, data._env_of.__getitem__):
                reader.move_cursor(before + int(env) + 1)
                samples += read_samples(data, ids, np.fromiter(members, np.int64), reader)
            return self._task.collate(samples)

        return fetch


def batches(task: Task, data: Any, batch_size: int) -> Batches:
    return Batches(task, as_streams(data, "val_data"), batch_size)


def score(task: Task, model: nn.Module, data: Any, batch_size: int) -> dict[str, float]:
    return score_batches(task, model, batches(task, data, batch_size))


def score_batches(task: Task, model: nn.Module, batches: Batches) -> dict[str, float]:
    evaluate = with_autocast(task.evaluate, task.context.config, task.context.device)
    with evaluating(model):
        return read_scores(evaluate(model, batches))


def read_scores(scores: Any) -> dict[str, float]:
    if not isinstance(scores, Mapping):
        raise InputError(f"evaluate returned a {type(scores).__name__}. Return a dict of numbers, by name.")
    return {str(name): scalar(name, value) for name, value in scores.items()}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; afterwards each module is in the mode that it was in."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def with_autocast(
    method: Callable[[Any, Any], Any], config: Config, device: torch.device
) -> Callable[[Any, Any], Any]:
    """Autocast keeps its casts of the weights until the block ends, so each call has its own."""
    if config.compute.autocast is None:
        return method

    def cast(model: Any, batch: Any) -> Any:
        with torch.autocast(device.type, torch.bfloat16):
            return method(model, batch)

    return cast
