"""A `spawn` run as its processes get it. Hooks on `optimizer.step()` count its steps and gate its updates."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hogwild.data.seeds import derive_seed, random_state_kept, seed_everything
from hogwild.errors import InputError
from hogwild.metrics.meter import Meter
from hogwild.optim.shared import SharedOptimizer
from hogwild.rank import own_loop
from hogwild.rank.roles import Post, Roles
from hogwild.rank.scoring import evaluating, read_scores
from hogwild.shared import cuda
from hogwild.shared import layout as at
from hogwild.shared.slot import Slot
from hogwild.shared.weights import bind
from hogwild.task import scalar

_OWN_SCHEDULER = (
    "Each rank has its own copy of the scheduler, which counts only that rank's steps, and from 0 after a "
    "restart. Set param_groups[i]['lr'] from hogwild.global_step() instead."
)


@dataclass(kw_only=True)
class Script(Roles):
    function: Callable[..., object]
    args: Sequence[Any]
    modules: Sequence[nn.Module]
    model: nn.Module
    """The only module, or a list of them all."""
    loose: Sequence[Tensor]
    """Parameters of the optimisers that belong to none of the modules."""
    evaluate: Callable[..., Any] | None

    @contextmanager
    def attach(self, post: Post) -> Iterator["_Worker"]:
        yield _Worker(self, post)


class _Worker:
    def __init__(self, script: Script, post: Post) -> None:
        self._script, self._post = script, post

    def train(self) -> None:
        script, slot = self._script, self._post.slot
        seed = derive_seed(script.config.seed, "rank", slot.rank, script.control.entered)
        seed_everything(seed, cuda.generator(self._post.device))
        with ExitStack() as stack:
            meter = Meter(
                stack.enter_context(self._post.open_log()), slot.rank, script.config.log, perf_counter()
            )
            stack.callback(lambda: meter.flush(perf_counter()))
            steps = stack.enter_context(_Steps(script, slot, meter))
            slot.start_clock()
            slot.beat()
            try:
                script.function(slot.rank, *script.args)
            except SystemExit as exit:
                if exit.code not in (None, 0):
                    raise
            steps.require_shared()

    def score(self, step: int, epoch: int, final: bool) -> dict[str, float]:
        script = self._script
        assert script.evaluate is not None
        tensors = script.weights_for(self._post).tensors
        bind(script.model, tensors)
        try:
            with own_loop.joined(self._post.slot), random_state_kept(), evaluating(script.model):
                scores = script.evaluate(*script.modules)
        finally:
            bind(script.model, tensors)  # It may have moved the model to a GPU.
        return read_scores(scores)


class _Steps(ExitStack):
    """Makes each step of an optimiser over the shared weights a step of the run."""

    def __init__(self, script: Script, slot: Slot, meter: Meter) -> None:
        super().__init__()
        self._model, self._slot, self._meter = script.model, slot, meter
        self._addresses = {name: tensor.data_ptr() for name, tensor in script.weights.parameters.items()}
        self._shared = {*self._addresses.values(), *(tensor.data_ptr() for tensor in script.loose)}
        self._depth, self._unchecked = 0, True
        self._may_warn = slot.rank == 0 and (script.config.workers or 0) > 1
        self._entered: int | None = None
        self._step = self._read_at = script.control.entered
        self._since = self._began = perf_counter()
        self._member = self.enter_context(own_loop.joined(slot, self._log))
        self.callback(register_optimizer_step_pre_hook(self._before).remove)
        self.callback(register_optimizer_step_post_hook(self._after).remove)

    def require_shared(self) -> None:
        for name, parameter in self._model.named_parameters():
            if parameter.data_ptr() != self._addresses.get(name):
                raise InputError(
                    f"The shared model's {name} left shared memory in rank {self._slot.rank}, so the ranks "
                    "would no longer train one model. Move or convert a copy, and use ensure_shared_grads."
                )

    def _counts(self, optimizer: Optimizer) -> bool:
        return any(p.data_ptr() in self._shared for group in optimizer.param_groups for p in group["params"])

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._unchecked:
            self.require_shared()
            self._unchecked = False
        if not self._shared:
            raise InputError("Each rank is training a model of its own. Pass the shared one in args.")
        if not self._counts(optimizer):
            return
        if self._may_warn and "initial_lr" in optimizer.param_groups[0]:  # Every scheduler leaves that key.
            self._may_warn = False
            warnings.warn(_OWN_SCHEDULER, RuntimeWarning, stacklevel=3)
        self._depth += 1
        if self._depth > 1:  # A subclass has called its parent's step.
            return
        if self._slot.should_stop() and not self._member.asked_to_stop:
            raise SystemExit  # A loop that never asks would never end.
        self._began, self._entered = perf_counter(), self._slot.enter()
        if self._entered is None:
            if not self._member.asked_to_stop:
                raise SystemExit
            optimizer.zero_grad()  # Past max_steps: without gradients, the step changes nothing.

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._depth or not self._counts(optimizer):
            return
        self._depth -= 1
        if self._depth or self._entered is None:
            return
        skipped, now = getattr(optimizer, "_skip_streak", 0) > 0, perf_counter()
        staleness, self._step = self._entered - self._read_at, self._entered + 1
        # A record is ended before a step and not after, to hold what the loop logs about its last one.
        self._unchecked |= self._meter.flush_if_due(self._since)
        self._meter.enter_era(int(self._slot.words[at.ERA]), self._since)
        totals = self._meter.totals(None)
        totals.add_step(self._step, 0, 0, float(optimizer.param_groups[0].get("lr", 0.0)))
        totals.add_times(0.0, self._began - self._since, now - self._began)
        totals.skipped_steps += skipped
        totals.staleness += 0 if skipped else staleness
        if not skipped and (norm := getattr(optimizer, "_grad_norm", None)) is not None:
            totals.grad_norm = (totals.grad_norm or 0.0) + norm
        if isinstance(optimizer, SharedOptimizer) and optimizer._remedy:
            self._slot.count_remedy(*optimizer._remedy)
        self._slot.commit(-1, 0, skipped, -1 if skipped else staleness)
        self._read_at, self._since = self._slot.control.entered, perf_counter()
        self._meter.count_step()

    def _log(self, values: Mapping[str, Any]) -> None:
        numbers = {name: scalar(name, value) for name, value in values.items()}
        samples, totals = int(numbers.pop("samples", 0)), self._meter.totals(None)
        totals.step = self._step
        totals.samples += samples
        totals.add_values(numbers, 1)
        self._slot.control.tally(self._slot.rank)[at.SAMPLES] += samples
        self._slot.beat()
        self._unchecked |= self._meter.flush_if_due(perf_counter())
