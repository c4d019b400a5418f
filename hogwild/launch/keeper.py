"""Copying the weights between steps, for evaluations and checkpoints, and writing them in the background."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hogwild.errors import RunFailed
from hogwild.launch.blueprint import Blueprint
from hogwild.launch.timetable import Timetable
from hogwild.runs import checkpoints
from hogwild.shared import arena
from hogwild.shared import layout as at
from hogwild.shared.arena import Tensors

ENV_SIZES = "env cache sizes"
_FIRST_WAIT_S = 0.25
_RETRY_S = 5.0


@dataclass(frozen=True)
class Request:
    """The snapshot that the evaluator is to score."""

    step: int
    epoch: int
    final: bool
    train_seconds: float


@dataclass(frozen=True)
class _Write:
    kind: str
    step: int
    outcome: Future[Path]


class Keeper:
    """Ranks wait only while it copies. What falls due while it is busy is done as soon as it is free."""

    def __init__(
        self,
        blueprint: Blueprint,
        run_dir: Path,
        state: Callable[[], dict[str, Any]],
        event: Callable[[str, str], None],
    ) -> None:
        self._blueprint, self._run_dir, self._state, self._event = blueprint, run_dir, state, event
        self._config, self._control = blueprint.config, blueprint.roles.control
        self.timetable = Timetable(blueprint)
        self.evaluate: Callable[[Request], None] = lambda request: None
        self.request: Request | None = None
        self.best: dict[str, Any] | None = None
        """The step and the scores of the best checkpoint on disk."""
        self.skipped_evals = 0
        self.saved_steps: int | None = None
        self._unsaved_best: dict[str, Any] | None = None
        self._write: _Write | None = None
        self._eval_owed = self._checkpoint_owed = self._closing = self._failing = False
        self._retry_at = self._pause_at = 0.0
        self._wait_s, self._unarmed = _FIRST_WAIT_S, True
        self._checkpoint_at = time.monotonic() + self._config.checkpoint.every_s
        steps, self._round = self._control.counts().steps, self.timetable.iterable_round()
        self._next_eval = self.timetable.next_eval(steps)
        self._next_checkpoint = self.timetable.next_checkpoint(steps)

    @property
    def idle(self) -> bool:
        return not (
            self._eval_owed or self._checkpoint_owed or self.request or self._unsaved_best or self._write
        )

    def tick(self) -> None:
        now = time.monotonic()
        self._collect_write()
        if self._unsaved_best is not None and self._can_write(now):
            assert self._blueprint.snapshot is not None
            parts = {"weights": self._blueprint.snapshot.tensors}
            self._start_write("best", self._unsaved_best["step"], parts, self._unsaved_best, keep=1)
        if not self._closing:
            self._checkpoint_owed |= now >= self._checkpoint_at and self._blueprint.saves
            if (latest := self.timetable.iterable_round()) > self._round:
                self._round = latest
                self._owe_eval()
        wanted = self._unarmed or self._control.at_fence() or self._can_score() or self._can_checkpoint(now)
        if wanted and now >= self._pause_at:
            self._pause(now)

    def rearm(self) -> None:
        """After a rank's death, which may have left an update begun and never finished."""
        self._unarmed, self._pause_at = True, 0.0

    def scored(self, values: Mapping[str, float], *, best: bool) -> None:
        assert self.request is not None
        if best and self._blueprint.saves:  # The snapshot is not reused until that has been written.
            self._unsaved_best = {"step": self.request.step, "eval": dict(values)}
        self.request = None

    def close(self, *, evaluate: bool, checkpoint: bool = True, failing: bool = False) -> None:
        """For when no rank is left. Tick until `idle`."""
        self._closing, self._failing, self._retry_at, self._pause_at = True, failing, 0.0, 0.0
        self._eval_owed = evaluate and self._blueprint.snapshot is not None
        self._checkpoint_owed = checkpoint and self._blueprint.saves
        if not evaluate:
            self.request = None

    def _run_steps(self, steps: int) -> int:
        """The steps of the whole run, when this launcher's ranks have made these."""
        return steps

    def _owe_eval(self) -> None:
        self.skipped_evals += bool(self._eval_owed or self.request or self._unsaved_best)
        self._eval_owed = True

    def _can_score(self) -> bool:
        free = self._eval_owed and self.request is None and self._unsaved_best is None
        return free and (self._closing or not self._ending())

    def _ending(self) -> bool:
        """The final evaluation is about to come, and would score the same weights again."""
        total = self._blueprint.total_steps or at.NEVER
        return bool(self._control.words[at.STOP]) or self._control.counts().steps >= total

    def _can_write(self, now: float) -> bool:
        return self._write is None and now >= self._retry_at

    def _can_checkpoint(self, now: float) -> bool:
        return self._checkpoint_owed and self._can_write(now)

    def _pause(self, now: float) -> None:
        control = self._control
        if not self._closing and not control.quiesce(self._wait_s):
            # A rank is stuck in its update, or slow at it. The others go on, and it gets longer next time.
            self._unarmed, self._pause_at, self._wait_s = True, now + 10 * self._wait_s, 2 * self._wait_s
            control.set_fence(at.NEVER)
            return
        self._unarmed, self._wait_s = False, max(_FIRST_WAIT_S, 2 * (time.monotonic() - now))
        steps = control.counts().steps
        if not self._closing and steps >= self._next_eval:
            self._next_eval = self.timetable.next_eval(steps)
            self._owe_eval()
        if not self._closing and steps >= self._next_checkpoint:
            self._next_checkpoint, self._checkpoint_owed = self.timetable.next_checkpoint(steps), True
        if self._can_score():
            self._take_snapshot(steps)
        if self._can_checkpoint(now):
            self._take_checkpoint(steps)
        surplus = control.entered - steps
        if self._blueprint.own_loop and self._config.max_steps:
            control.set_limit(self._config.max_steps + surplus)
        control.set_fence(
            at.NEVER if self._closing else min(self._next_eval, self._next_checkpoint) + surplus
        )

    def _take_snapshot(self, steps: int) -> None:
        assert self._blueprint.snapshot is not None
        self._blueprint.snapshot.refresh()
        self._eval_owed = False
        self.request = Request(
            self._run_steps(steps),
            self.timetable.epoch_of(steps),
            self._closing,
            self._control.train_seconds(),
        )
        self.evaluate(self.request)

    def _take_checkpoint(self, steps: int) -> None:
        blueprint, every = self._blueprint, self._config.checkpoint
        self._checkpoint_owed, self._checkpoint_at = False, time.monotonic() + every.every_s
        if steps == self.saved_steps and not blueprint.own_loop:
            return
        parts = {"weights": blueprint.roles.weights.tensors, "optimizer": dict(blueprint.optimizer_state)}
        if self._config.workers and not self._closing:
            parts = {name: private_copy(tensors) for name, tensors in parts.items()}
        if blueprint.cache is not None:
            parts["optimizer"][ENV_SIZES] = torch.tensor(blueprint.cache.columns()[0])
        self._control.words[at.ERA] += 1
        # The last state of a failed run may be what made it fail, so it displaces no other.
        self._start_write("last", steps, parts, self._state(), every.keep + self._failing)

    def _start_write(
        self, kind: str, step: int, parts: Mapping[str, Tensors], state: Mapping[str, Any], keep: int
    ) -> None:
        weights, outcome = self._blueprint.roles.weights, Future[Path]()

        def write() -> None:
            try:
                weights.require_finite(parts["weights"], step)
                outcome.set_result(
                    checkpoints.write(self._run_dir, kind, step, parts, weights.keys, state, keep)
                )
            except Exception as error:
                outcome.set_exception(error)

        self._write = _Write(kind, step, outcome)
        if self._config.workers:
            threading.Thread(target=write, name="hogwild-writer", daemon=True).start()
        else:
            write()
            self._collect_write()

    def _collect_write(self) -> None:
        if self._write is None or not self._write.outcome.done():
            return
        write, self._write = self._write, None
        try:
            path = write.outcome.result()
        except OSError as error:
            problem = (
                f"Cannot write the {write.kind} checkpoint of step {write.step}: {error.strerror or error}."
            )
            if self._closing:
                raise RunFailed(f"{problem} Earlier ones are intact. Free some space, and resume.") from None
            self._event("warning", f"{problem} Training goes on, and it will be tried again.")
            self._retry_at = time.monotonic() + _RETRY_S
            self._checkpoint_owed |= write.kind == "last"
            return
        if write.kind == "best":
            self.best, self._unsaved_best = self._unsaved_best, None
        else:
            self.saved_steps = write.step
        self._event("checkpoint", f"Wrote {path.name}.")


def private_copy(tensors: Tensors) -> Tensors:
    mirror = arena.Mirror(tensors, arena.private_storage)
    mirror.refresh()
    return mirror.tensors
