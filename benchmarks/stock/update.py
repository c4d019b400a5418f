"""A config's update, done by torch's own optimisers: fused where they exist, with clipping and schedule."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from hogwild.config import Config, Schedule
from hogwild.errors import InputError, suggest
from hogwild.task import Task, overrides

OPTIMIZERS = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
}
SPARSE_OPTIMIZERS = {"sgd": "sgd", "adagrad": "adagrad", "adam": "sparseadam", "adamw": "sparseadam"}


def schedule_factor(schedule: Schedule, step: int, total_steps: int | None, epoch_steps: int | None) -> float:
    """The factor on every rate at a step counted from 0. The cuts of `plateau` are the caller's."""
    warmup, final = schedule.warmup_steps, schedule.final_scale
    if step < warmup:
        return (step + 1) / warmup
    if schedule.kind == "inverse_sqrt":
        return max(final, math.sqrt(warmup / (step + 1)))
    if schedule.kind == "step":
        if not (size := schedule.step_size or epoch_steps):
            raise InputError("Iterable data has no known epoch. Set schedule.step_size.")
        return max(final, schedule.gamma ** (step // size))
    if schedule.kind in ("linear", "cosine"):
        if not (total := schedule.total_steps or total_steps):
            raise InputError("Iterable data has no known length. Set schedule.total_steps or max_steps.")
        start = warmup + schedule.hold * (total - warmup)
        progress = min(1.0, max(0.0, (step - start) / max(total - start, 1e-9)))
        left = 1 - progress if schedule.kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return final + (1 - final) * left
    return 1.0


def sparse_tables(model: nn.Module) -> dict[str, nn.Parameter]:
    """The trained tables whose gradients are sparse, by the name of their module."""
    return {
        name: module.weight  # type: ignore[misc]
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module.sparse
        and module.weight.requires_grad
    }


def _optimizer(name: str, groups: list[dict[str, Any]], arguments: dict[str, Any], fused: bool) -> Any:
    if name not in OPTIMIZERS:
        raise InputError(f"Unknown optimizer {name!r}. {suggest(name, OPTIMIZERS)}")
    kind = OPTIMIZERS[name]
    if fused and "fused" in inspect.signature(kind).parameters:
        # torch 2.11 fuses Adagrad on the CPU only.
        on_gpu = groups[0]["params"][0].is_cuda
        arguments = arguments | ({} if name == "adagrad" and on_gpu else {"fused": True})
    try:
        return kind(groups, **arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"torch.optim.{kind.__name__} refuses {arguments}: {error}.") from None


def _groups(groups: Iterable[dict[str, Any]], wanted: set[int], lr: float) -> list[dict[str, Any]]:
    kept = []
    for group in groups:
        if params := [param for param in group["params"] if id(param) in wanted]:
            options = {key: value for key, value in group.items() if key != "lr_scale"}
            kept.append(options | {"params": params, "lr": group.get("lr", lr * group.get("lr_scale", 1.0))})
    return kept


class Update:
    """One optimiser for dense parameters and one for sparse tables, with state private to the process."""

    def __init__(self, task: Task, model: nn.Module, epoch_batches: int | None, fused: bool = True) -> None:
        self._task, self._model = task, model
        config = self._config = task.context.config
        self.epoch_steps = epoch_batches and math.ceil(epoch_batches / config.optim.accumulate)
        limits = [config.max_steps, config.epochs and self.epoch_steps and config.epochs * self.epoch_steps]
        self.total_steps = min(filter(None, limits), default=None)
        self.plateau = 1.0
        self._tables = sparse_tables(model)
        self._parameters = [param for param in model.parameters() if param.requires_grad]
        self._hooked = overrides(task, "after_update")
        self._scheduled = config.schedule.kind != "constant" or config.schedule.warmup_steps > 0
        self._row_decay: list[tuple[dict[str, Any], float, bool]] = []

        groups = [group | {"params": _listed(group["params"])} for group in task.param_groups(model)]
        sparse = {id(weight) for weight in self._tables.values()}
        self._optimizers = []
        if dense := _groups(groups, {id(param) for param in self._parameters} - sparse, config.lr):
            self._optimizers.append(
                _optimizer(config.optimizer.lower(), dense, config.optim.arguments(), fused)
            )
        if rows := _groups(groups, sparse, config.lr if config.sparse.lr is None else config.sparse.lr):
            self._optimizers.append(self._sparse_optimizer(config, rows))
        self._rates = [(group, group["lr"]) for each in self._optimizers for group in each.param_groups]

    def _sparse_optimizer(self, config: Config, groups: list[dict[str, Any]]) -> Any:
        name = (config.sparse.optimizer or config.optimizer).lower()
        if name not in SPARSE_OPTIMIZERS:
            raise InputError(f"torch has no sparse {name}. Set sparse.optimizer to sgd, adagrad or adam.")
        arguments = ({} if config.sparse.optimizer else config.optim.arguments()) | config.sparse.arguments()
        decay = arguments.pop("weight_decay", 0.01 if name == "adamw" else 0.0)
        for group in groups:  # torch's sparse optimisers have no weight decay, so `step` adds it by row.
            if amount := group.pop("weight_decay", decay):
                self._row_decay.append((group, amount, name == "adamw"))
        return _optimizer(SPARSE_OPTIMIZERS[name], groups, arguments, fused=False)

    def share_memory(self) -> None:
        """Shares the state of those optimisers that can, with processes that are forked later."""
        for optimizer in self._optimizers:
            if hasattr(optimizer, "share_memory"):
                optimizer.share_memory()

    def step(self, number: int) -> None:
        """Applies the gradients as global step `number`, and clears them."""
        config = self._config
        if self._scheduled:
            factor = schedule_factor(config.schedule, number, self.total_steps, self.epoch_steps)
            for group, rate in self._rates:
                group["lr"] = rate * factor * self.plateau
        if config.optim.clip_norm or self._row_decay or self._hooked:
            for weight in self._tables.values():
                weight.grad = weight.grad if weight.grad is None else weight.grad.coalesce()
        if config.optim.clip_norm:
            self._clip(config.optim.clip_norm)
        if self._row_decay:
            self._decay_rows()
        for optimizer in self._optimizers:
            optimizer.step()
        if self._hooked:
            grads = {name: weight.grad for name, weight in self._tables.items()}
            with torch.no_grad():
                rows = {name: grad.indices()[0] for name, grad in grads.items() if grad is not None}
                self._task.after_update(self._model, rows)
        for param in self._parameters:
            param.grad = None

    def _clip(self, limit: float) -> None:
        grads = [param.grad for param in self._parameters if param.grad is not None]
        values = [grad._values() if grad.is_sparse else grad for grad in grads]
        scale = (limit / (nn.utils.get_total_norm(values, foreach=True) + 1e-6)).clamp(max=1.0)
        torch._foreach_mul_(values, scale)

    @torch.no_grad()
    def _decay_rows(self) -> None:
        for group, amount, decoupled in self._row_decay:
            for weight in group["params"]:
                if weight.grad is not None:
                    ids = weight.grad.indices()[0]
                    if decoupled:
                        weight.index_add_(0, ids, weight.index_select(0, ids), alpha=-group["lr"] * amount)
                    else:
                        weight.grad._values().add_(weight.index_select(0, ids), alpha=amount)


def _listed(params: Any) -> list[torch.Tensor]:
    return [params] if isinstance(params, torch.Tensor) else list(params)
