"""Parameter groups and their optimiser state in shared memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hogwild.errors import InputError
from hogwild.optim import rules
from hogwild.shared import arena


@dataclass
class Group:
    rule: str
    """A key of `rules.DEFAULTS`, or the name of a `torch.optim` class for the slow path."""
    arguments: Mapping[str, Any]
    state: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """Per parameter name, its state by torch's names."""

    @property
    def stock(self) -> bool:
        return self.rule not in rules.DEFAULTS


def state_templates(group: Group, parameters: Mapping[str, Tensor]) -> dict[tuple[str, str], Tensor]:
    if group.stock:
        return {}
    like = {}
    for name, parameter in parameters.items():
        # An int64 count: torch's float32 one stops at 2^24.
        like[name, "step"] = torch.empty((), dtype=torch.int64, device="meta")
        for key in filter(None, rules.state_names(group.rule, group.arguments)):
            like[name, key] = arena.template(parameter)
    return like


def allocate_state(group: Group, parameters: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        if parameter.dtype not in (torch.float32, torch.float64) or not parameter.is_cpu:
            raise InputError(
                f"The parameter {name} is {parameter.dtype} on {parameter.device}. Shared weights are "
                "float32 or float64 on the CPU; a replica may be of any type, on any device."
            )
    like = state_templates(group, parameters)
    shared = arena.shared_zeros("optimizer", {f"{name}/{key}": t for (name, key), t in like.items()})
    group.state = {name: {} for name in parameters}
    for name, key in like:
        group.state[name][key] = shared[f"{name}/{key}"]
        if key == "sum" and group.arguments["initial_accumulator_value"]:
            group.state[name][key].fill_(group.arguments["initial_accumulator_value"])
