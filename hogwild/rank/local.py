"""Local steps: a replica updates itself several times on its device, and pushes the change as one step."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from hogwild.optim import rules
from hogwild.optim.staleness import local_share
from hogwild.optim.state import Group
from hogwild.rank.loop import Gradient, Rank
from hogwild.shared.sync import Replica

_CLASSES = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad", "rmsprop": "RMSprop"}


def outer_group() -> Group:
    """The rule that adds a pushed change to the shared weights."""
    return Group("sgd", rules.complete("sgd", {"lr": 1.0}))


class LocalRank(Rank):
    """Its optimiser is torch's own, with private state that a restart or a skipped step resets."""

    def __init__(self, *args: Any, groups: Sequence[Group]) -> None:
        super().__init__(*args)
        self._groups = groups
        self._optimizers = [self._optimizer(group) for group in groups]

    def _optimizer(self, group: Group) -> torch.optim.Optimizer:
        kind = getattr(torch.optim, _CLASSES.get(group.rule, group.rule))
        known = inspect.signature(kind).parameters
        arguments = {key: value for key, value in group.arguments.items() if key in known}
        if group.rule in ("sgd", "adam", "adamw"):
            arguments["fused"] = self.sync.device.type != "cpu"  # On the CPU it ignores strides.
        own = dict(self.sync.model.named_parameters())
        optimizer: torch.optim.Optimizer = kind([own[name] for name in group.state], **arguments)
        return optimizer

    def compute(self, batches: list[tuple[Any, int]], rate: float) -> Gradient:
        size, limit, values = self.config.optim.accumulate, self.config.optim.clip_norm, []
        parameters = [p for optimizer in self._optimizers for p in optimizer.param_groups[0]["params"]]
        for start in range(0, len(batches), size):
            gradient = super().compute(batches[start : start + size], rate)
            values += gradient.values
            if gradient.scale != 1:
                torch._foreach_mul_([p.grad for p in parameters if p.grad is not None], gradient.scale)
            if limit is not None:
                torch.nn.utils.clip_grad_norm_(parameters, limit)
            for optimizer, group in zip(self._optimizers, self._groups, strict=True):
                optimizer.param_groups[0]["lr"] = group.arguments["lr"] * rate
                optimizer.step()
                optimizer.zero_grad()
        assert isinstance(self.sync, Replica)
        self.sync.change_as_gradient()
        return Gradient(1.0, values)

    def apply(self, rate: float, scale: float, norm: float, staleness: int, usual: float) -> None:
        share = local_share(usual)
        self.updater.apply(share, 1.0)
        if usual:
            self.slot.count_remedy(share, 0.0)

    def recover(self) -> None:
        super().recover()
        self._optimizers = [self._optimizer(group) for group in self._groups]
