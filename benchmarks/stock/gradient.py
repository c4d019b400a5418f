"""The forward and backward passes of one step, with the config's accumulation and compute options."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from hogwild.task import Task


class Gradient:
    """Reports no values, since reading one would make a GPU wait."""

    def __init__(self, task: Task, model: torch.nn.Module) -> None:
        config = task.context.config
        self._task, self._model = task, model
        self._forward = torch.compile(model) if config.compute.compile else model
        self._accumulate = config.optim.accumulate
        device = task.context.device.type
        self._autocast = torch.autocast(device, torch.bfloat16) if config.compute.autocast else nullcontext()

    def __call__(self, batches: Iterator[Any]) -> int:
        """Leaves the next step's gradient in the model. Returns its samples: 0 when the batches end."""
        context = self._task.context
        samples, total = 0, 0.0
        for batch in itertools.islice(batches, self._accumulate):
            with self._autocast:
                output = self._task.step(self._forward, batch)
            loss = output["loss"] if isinstance(output, Mapping) else output
            samples += context.batch_size
            if self._accumulate > 1:
                weight = output.get("weight") if isinstance(output, Mapping) else None
                weight = context.batch_size if weight is None else float(weight)
                loss, total = loss * weight, total + weight
            loss.backward()
        if total:
            for param in self._model.parameters():
                if param.grad is not None:
                    param.grad.div_(total)
        return samples
