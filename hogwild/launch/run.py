"""A run in progress, whoever does its work: its logs, its summary, its scores, and how it ends."""

import dataclasses
import logging
import os
import socket
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Protocol

from hogwild.errors import InputError, RunFailed
from hogwild.launch.blueprint import Blueprint
from hogwild.launch.display import Progress, format_speed, format_values
from hogwild.launch.keeper import Keeper, Request
from hogwild.launch.scoreboard import Scoreboard
from hogwild.launch.signals import StopSignals
from hogwild.metrics.logs import Record, RecordLog, read_records
from hogwild.runs import checkpoints, live
from hogwild.runs.files import strict
from hogwild.runs.summary import Result, write_summary
from hogwild.shared import layout as at
from hogwild.shared.control import Counts

REPORT_S = 1.0
_LEVELS = {"restart": logging.WARNING, "warning": logging.WARNING, "checkpoint": logging.DEBUG}

log = logging.getLogger(__name__)


class Diverged(RunFailed):
    """Training itself has gone wrong, so its weights are not worth a checkpoint."""


class Crew(Protocol):
    """Whoever does the work: processes under a supervisor, or the launcher alone."""

    workers: int
    cannot_scale: str | None

    def train(self) -> None:
        """Returns once no rank is left."""

    def evaluate(self, request: Request) -> None:
        """Sees to it that `Run.scored` is called."""

    def wait(self, until: Callable[[], bool]) -> None: ...

    def halt(self) -> bool:
        """Ends all work at once. Returns whether that left no update half made."""

    def send(self, record: Record) -> None: ...

    def dismiss(self) -> None:
        """Completes the merged metrics, after the last record."""

    def processes(self) -> list[dict[str, Any]]: ...

    def cache_stats(self) -> dict[str, float] | None: ...


class Run(ExitStack):
    def __init__(
        self, blueprint: Blueprint, run_dir: Path, signals: StopSignals, resumed: Mapping[str, Any] | None
    ) -> None:
        """`resumed` is the state in the checkpoint that the blueprint was restored from."""
        super().__init__()
        self.blueprint, self.run_dir, self.signals = blueprint, run_dir, signals
        self.config, self.control = blueprint.config, blueprint.roles.control
        self.stop_reason: str | None = None
        self.restarts = 0
        self.latest: dict[int, Record] = {}
        """Each rank's newest record."""
        self.board = Scoreboard(self.config, resumed and resumed["scores"])
        self.keeper = self._make_keeper()
        self._launched_at = time.time()
        self._eval: dict[str, float | None] = {}
        self._warned: set[str] = set()
        self._report_at, self._skipped_before = 0.0, self.control.counts().skipped_steps
        self._cache: dict[str, float] | None = None
        self._events, self._evals = (
            self.enter_context(RecordLog(run_dir, name, lambda record: self._crew.send(record)))
            for name in ("events", "eval")
        )
        if resumed is not None:
            self._take_up(resumed)

    def _make_keeper(self) -> Keeper:
        return Keeper(self.blueprint, self.run_dir, self._state, self.event)

    def counts(self) -> Counts:
        return self.control.counts()

    @property
    def total_steps(self) -> int | None:
        return self.blueprint.total_steps

    def conduct(self, crew: Crew, opening: str) -> Result:
        self._crew, self.keeper.evaluate = crew, crew.evaluate
        total, quiet = self.total_steps, self.config.log.quiet
        try:
            self.event("start", opening)
            with Progress(total, quiet=quiet, interactive=bool(self.config.workers)) as self._progress:
                self._follow_scores()
                self.keeper.tick()
                crew.train()
                self._close()
        except KeyboardInterrupt:
            crew.halt()
            with suppress(OSError):
                write_summary(self._result(status="stopped", stop_reason="SIGINT", eval={}))
            raise
        except BaseException as error:
            self._fail(error)
            raise
        if self.signals.received:
            return self._end(self._result(status="stopped", stop_reason=self.signals.received, eval={}))
        return self._end(
            self._result(status="finished", stop_reason=self.stop_reason or self._limit_reached())
        )

    @property
    def stopping(self) -> bool:
        return bool(self.control.words[at.STOP])

    def tick(self) -> None:
        if self.signals.received:
            again = ". A second Ctrl-C skips that" if self.signals.received == "SIGINT" else ""
            after = f", after a checkpoint{again}" if self.blueprint.saves else ""
            self.warn_once(f"Stopping for {self.signals.received}{after}.")
            self.control.stop()
        self.keeper.tick()
        if time.monotonic() >= self._report_at:
            self.report()

    def event(self, event: str, message: str) -> None:
        self._events.write("event", self.counts().steps, event=event, message=message)
        log.log(_LEVELS.get(event, logging.INFO), "%s", message)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.event("warning", message)

    def scored(self, values: dict[str, float], eval_s: float) -> None:
        request, board = self.keeper.request, self.board
        if request is None:  # The run has stopped waiting for it.
            return
        if board.lacks_metric(values):
            self.warn_once("The evaluation has no 'loss', so no best checkpoint is kept. Set eval.metric.")
        best = board.beats(board.value_in(values), board.value_in((self.keeper.best or {}).get("eval", {})))
        board.add(
            request.step, values, due=not request.final or self.keeper.timetable.eval_due_at(request.step)
        )
        self.keeper.scored(values, best=best)
        self._eval = dict(values)
        self._evals.write(
            "eval",
            **dataclasses.asdict(request),
            values=values,
            best=best,
            eval_s=eval_s,
            skipped_evals=self.keeper.skipped_evals,
        )
        log.info("Evaluation at step %s: %s%s", f"{request.step:,}", format_values(values), " (best)" * best)
        if not request.final:
            self._follow_scores()

    def _follow_scores(self) -> None:
        self.control.floats[at.LR_SCALE] = self.board.standing.lr_scale
        if self.stop_reason is None and (verdict := self.board.verdict()):
            self.stop_reason = verdict
            self.control.stop()

    def report(self) -> None:
        self._report_at = time.monotonic() + REPORT_S
        result, processes = self._result(), self._crew.processes()
        if result.skipped_steps > self._skipped_before:
            self.warn_once("A step was skipped, as its gradient was not finite. The summary counts them.")
        if result.cache != self._cache and result.cache is not None:
            self._cache = result.cache
            self._events.write("cache", result.steps, **result.cache)
        state = {"time": time.time(), "pid": os.getpid(), "host": socket.gethostname()}
        state |= {"workers": self._crew.workers, "total_steps": self.total_steps}
        try:
            write_summary(result)
            live.publish(
                self.run_dir, state | {"cannot_scale": self._crew.cannot_scale, "processes": processes}
            )
        except OSError as error:
            self.warn_once(f"Cannot write to {self.run_dir}: {error.strerror}. Training goes on.")
        self._progress.show(result, [process for process in processes if process["role"] == "rank"])

    def _result(self, **fields: Any) -> Result:
        control = self.control
        counts, seconds, first = self.counts(), control.train_seconds(), control.first_step_at()
        current = {
            **vars(counts),
            "train_seconds": seconds,
            "samples_per_s": counts.samples / seconds if seconds else 0.0,
            "restarts": self.restarts,
            "skipped_evals": self.keeper.skipped_evals,
            "staleness": control.staleness(),
            "staleness_remedy": control.staleness_remedy(),
            "eval": self._eval,
            "best": self.keeper.best,
            "started_at": first and time.time() - (time.monotonic() - first),
            "cache": self._crew.cache_stats(),
            "probe": self.blueprint.probe,
            "counters": control.counters(),
        }
        return Result(self.run_dir, **strict(current | fields))

    # Checkpoints.

    def _state(self) -> dict[str, Any]:
        state, plan = self.control.state(), self.blueprint.plan
        pending = min([state["next_step"], *state["unfinished_steps"]])
        return {
            "sizes": None,
            **state,
            **self.blueprint.position,
            "launched_at": self._launched_at,
            "own_loop": self.blueprint.own_loop,
            "epoch": None if plan is None else plan.epoch_of(pending),
            "shift": 0 if plan is None else plan.shift,
            "scores": self.board.state(),
            "restarts": self.restarts,
            "skipped_evals": self.keeper.skipped_evals,
            "probe": self.blueprint.probe,
        }

    def _take_up(self, state: Mapping[str, Any]) -> None:
        self.restarts, self.keeper.skipped_evals = state["restarts"], state["skipped_evals"]
        self.keeper.saved_steps = state["steps"]
        for record, _ in read_records(self.run_dir / "logs" / "eval.jsonl"):
            if record["step"] > self.board.standing.scored_step:  # It was under way at the checkpoint.
                due = not record["final"] or self.keeper.timetable.eval_due_at(record["step"])
                self.board.add(record["step"], record["values"], due=due)
        for path in checkpoints.listed(self.run_dir, "best"):
            try:
                self.keeper.best = checkpoints.verify(path).state
                return
            except InputError as error:
                log.warning(
                    "The best checkpoint is damaged, and the next evaluation will replace it: %s", error
                )
                checkpoints.set_aside(path)

    # The end.

    def _close(self) -> None:
        counts, keeper = self.counts(), self.keeper
        if not self.signals.received and not self.blueprint.own_loop and counts.steps == counts.skipped_steps:
            raise Diverged(
                f"Nothing was trained: the gradient was not finite in any of the {counts.steps} steps. "
                "Look for NaN in the data or the loss."
                if counts.steps
                else "Nothing was trained: train_data() gave no samples."
            )
        keeper.close(evaluate=not self.signals.received)
        self._crew.wait(lambda: keeper.idle or self.signals.received is not None)
        if not keeper.idle:
            keeper.close(evaluate=False, checkpoint=keeper.saved_steps != counts.steps)
            self._crew.wait(lambda: keeper.idle)

    def _limit_reached(self) -> str:
        if self.config.max_steps is not None and self.control.counts().steps >= self.config.max_steps:
            return "max_steps"
        return "returned" if self.blueprint.own_loop else "epochs"

    def _fail(self, error: BaseException) -> None:
        whole, counts = self._crew.halt(), self.control.counts()
        worth_keeping = whole and counts.steps > counts.skipped_steps and not isinstance(error, Diverged)
        self.keeper.close(evaluate=False, checkpoint=worth_keeping, failing=True)
        with suppress(RunFailed):  # The first failure is the one to report.
            while not self.keeper.idle:
                self.keeper.tick()
                time.sleep(0.005)
        known = isinstance(error, InputError | RunFailed)
        text = str(error) if known else "".join(traceback.format_exception(error))
        with suppress(RunFailed):
            self._end(self._result(status="failed", stop_reason="error", eval={}, error=text))

    def _end(self, result: Result) -> Result:
        if result.cache != self._cache and result.cache is not None:
            self._events.write("cache", result.steps, **result.cache)
        speed = f", at {format_speed(result.samples_per_s)} samples/s" if result.samples else ""
        skipped = f" {result.skipped_steps:,} of them were skipped." if result.skipped_steps else ""
        self.event(
            "end",
            f"{result.status.capitalize()} ({result.stop_reason}) after {result.steps:,} steps in "
            f"{result.train_seconds:.1f} s{speed}.{skipped} The run is in {self.run_dir}",
        )
        self._crew.dismiss()
        try:
            write_summary(result)
        except OSError as error:
            raise RunFailed(f"Cannot write the summary in {self.run_dir}: {error.strerror}.") from None
        return result
