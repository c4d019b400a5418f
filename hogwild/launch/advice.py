"""Warnings about a task that would run, though hardly as its author meant."""

import difflib
import logging
from collections.abc import Mapping, Sequence

from torch import nn

from hogwild.config import Config, Schedule, flatten, nest
from hogwild.data.plan import Plan
from hogwild.errors import format_bytes
from hogwild.optim.state import Group
from hogwild.shared.weights import sparse_modules
from hogwild.task import Task

_LARGE_TABLE_BYTES = 64 << 20
_MEMBERS = [name for name in vars(Task) if not name.startswith("_")]
_ELSEWHERE = {
    "validation_data": "val_data",
    "val_dataloader": "val_data",
    "validation_step": "evaluate",
    "prepare_data": "prepare",
    "configure_optimizers": "defaults",
}
"""What other trainers call the members."""
_READ_BY = {
    "total_steps": ["linear", "cosine"],
    "hold": ["linear", "cosine"],
    "final_scale": ["step", "linear", "cosine", "inverse_sqrt", "plateau"],
    "step_size": ["step"],
    "gamma": ["step", "plateau"],
    "patience": ["plateau"],
}
"""The kinds of schedule that read each key."""

log = logging.getLogger(__name__)


def on_task(task: Task) -> None:
    """An optional member under a wrong name is never called, and nothing else would say so."""
    kinds = [kind for kind in type(task).__mro__ if kind not in Task.__mro__]
    defined = {name for kind in kinds for name in vars(kind)}
    for name in sorted(name for name in defined - {*_MEMBERS} if not name.startswith("_")):
        near = difflib.get_close_matches(name, _MEMBERS, n=1, cutoff=0.8)
        meant = near[0] if near else _ELSEWHERE.get(name)
        if meant not in (None, "context", *defined, *vars(task)):
            log.warning("hogwild does not use %s.%s. Did you mean %r?", type(task).__name__, name, meant)


def on_init(task: Task, inherited: Mapping[str, bytes]) -> None:
    if task.context.config.init and task.context.artifacts and not inherited:
        log.warning(
            "%s comes without a run's artifacts, so this run has made its own: %s. If the weights were "
            "trained with others, give their run folder, or a checkpoint within it, as init.",
            task.context.config.init,
            ", ".join(task.context.artifacts),
        )


def on_schedule(task: Task, schedule: Schedule) -> None:
    unasked = flatten(nest(task.defaults))
    for key, value in schedule.model_dump(exclude_defaults=True).items():
        kinds = _READ_BY.get(key, [schedule.kind])
        if schedule.kind not in kinds and value != unasked.get(f"schedule.{key}"):
            log.warning("schedule.%s has no effect unless schedule.kind is %s.", key, " or ".join(kinds))


def on_model(model: nn.Module, groups: Sequence[Group], plan: Plan | None, config: Config) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and not module.sparse:
            weight = module.weight
            users = sum(p is weight for _, p in model.named_parameters(remove_duplicate=False))
            if weight.requires_grad and weight.nbytes >= _LARGE_TABLE_BYTES and users == 1:
                log.warning(
                    "The table %s gets a gradient of its whole %s in every rank at every step. "
                    "Build it with sparse=True.",
                    name or "that is the model",
                    format_bytes(weight.nbytes),
                )
    lone = plan is not None and any(size % config.batch_size == 1 for size in plan.sizes)
    if lone and any(isinstance(module, nn.BatchNorm1d) for module in model.modules()):
        log.warning(
            "Each epoch ends with a batch of one sample, which BatchNorm1d may refuse. "
            "Change batch_size, or leave one sample out of train_data()."
        )
    for rule in {group.rule for group in groups if group.stock}:
        log.warning(
            "torch.optim.%s takes the slow path: each rank has its own state, which no checkpoint holds.",
            rule,
        )
    if config.sparse != type(config.sparse)() and not sparse_modules(model):
        log.warning("The [sparse] settings have no effect: the model has no table with sparse=True.")
