"""Keeping a run's processes alive: each that dies or hangs is replaced alone, while the others go on."""

import os
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from hogwild.data.cache_manager import CacheManager, Loader
from hogwild.errors import InputError, RunFailed
from hogwild.launch.children import FORK_SERVER, Child, Children
from hogwild.launch.imports import THREAD_VARIABLES
from hogwild.launch.keeper import Request
from hogwild.launch.placement import Placement, Seat
from hogwild.launch.restarts import Restarts, cause_of_death
from hogwild.launch.run import Diverged, Run
from hogwild.launch.watch import Watch
from hogwild.metrics.logs import Record
from hogwild.metrics.merge import Merger
from hogwild.metrics.wire import Address, Sender
from hogwild.rank.channel import Message
from hogwild.runs import live
from hogwild.shared import layout as at

STOP_GRACE_S = 10.0
"""How long ranks get to finish their step after a signal."""
_LAST_WORDS_S = 5.0
_AT_ONCE_S = 30.0


class Supervisor(ExitStack):
    def __init__(self, run: Run, children: Children, placement: Placement, fds: Sequence[int]) -> None:
        super().__init__()
        self._run, self._children, self._placement, self._fds = run, children, placement, fds
        self._blueprint, self._config, self._control = run.blueprint, run.config, run.control
        self.workers = run.config.workers or 0
        strided = self._blueprint.plan is None and not self._blueprint.own_loop
        self.cannot_scale = "its data is iterable, and split by the number of ranks" if strided else None
        self._address = Address.new()
        self._sender = self.enter_context(Sender(self._address))
        self._listens = self._blueprint.roles.listens
        cache = self._blueprint.cache
        self._cache = None if cache is None else CacheManager(cache, self._control, self._blueprint.plan)
        self._restarts, self._watch = Restarts(run.config), Watch(run.config, run.blueprint.own_loop)
        self._seats: dict[Child, Seat] = {}
        self._halted = self._dismissing = self._merged = False
        self.callback(lambda: children.end(self._own()))

    def _own(self, role: str | None = None) -> list[Child]:
        return [
            child
            for child in self._children.living
            if child.role != FORK_SERVER and role in (None, child.role)
        ]

    # Starting.

    def train(self) -> None:
        self._placement.resize(self.workers)
        for index in range(self._config.cache.loaders if self._cache else 0):
            self._start("loader", index)
        for rank in range(self.workers):
            self._start("rank", rank)
        self._start("collector")
        if self._blueprint.snapshot is not None:
            self._start("evaluator")
        deadline = None
        while self._own("rank") or self._start_for_leftovers():
            self._turn()
            if self._run.signals.received:
                deadline = deadline or time.monotonic() + STOP_GRACE_S
                if time.monotonic() > deadline and not self._end_ranks():
                    self._run.warn_once("A rank was ended in its update, so the checkpoint has a part of it.")
            elif not self._run.stopping and (workers := live.take_scale_request(self._run.run_dir)):
                self._scale(workers)

    def _start_for_leftovers(self) -> bool:
        """A rank that was told to leave may have left a step behind, after the others had run out."""
        plan, (head, unfinished) = self._blueprint.plan, self._control.position()
        if plan is None or self._run.stopping or min([head, *unfinished]) >= plan.total_steps:
            return False
        self._start("rank", 0)
        return True

    def _environment(self, role: str, index: int) -> dict[str, str]:
        numbers = {"RANK": str(index), "WORLD_SIZE": str(self.workers)} if role == "rank" else {}
        return dict.fromkeys(THREAD_VARIABLES, str(self._config.compute.threads)) | numbers

    def _start(self, role: str, index: int = 0) -> None:
        config, placement, threads = self._config, self._placement, self._config.compute.threads
        if role == "rank":
            seat = placement.seat(index)
            self._control.ranks_seen = max(self._control.ranks_seen, index + 1)
        else:
            first = placement.seat(0)
            seat = Seat(placement.helper_cores, first.gpu, first.gpu_uuid)
        environment = self._environment(role, index)
        if seat.gpu_uuid is not None and not self._blueprint.own_loop:
            environment["CUDA_VISIBLE_DEVICES"] = seat.gpu_uuid
        elif seat.gpu_uuid is not None and "CUDA_VISIBLE_DEVICES" not in os.environ:
            environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # So that set_device() counts as `gpus` does.
        child = self._children.start(
            role,
            index,
            self._fds if role != "collector" or self._listens else (),
            cores=seat.cores,
            gpu_uuid=seat.gpu_uuid,
            threads=threads,
            environment=environment,
            run_dir=str(self._run.run_dir.absolute()),
            address=self._address,
            tensorboard=config.log.tensorboard,
        )
        self._seats[child] = seat
        self._watch.expect(child, self._progress(child))
        if role == "evaluator" and self._run.keeper.request is not None:
            self.evaluate(self._run.keeper.request)

    def evaluate(self, request: Request) -> None:
        threads = self._config.compute.threads
        if request.final:  # The ranks' cores are free by now.
            threads = len({core for rank in range(self.workers) for core in self._placement.seat(rank).cores})
        for child in self._own("evaluator"):
            child.channel.send(
                "score", step=request.step, epoch=request.epoch, final=request.final, threads=threads
            )

    def _scale(self, workers: int) -> None:
        self._run.event("scale", f"The number of ranks goes from {self.workers} to {workers}.")
        before, self.workers = self.workers, workers
        self._placement.resize(0)  # The cores that this run may use can have changed too.
        self._placement.resize(workers)
        ranks = {child.index: child for child in self._own("rank")}
        for rank, child in ranks.items():
            if rank >= workers:
                self._control.slots[rank, at.LEAVE] = 1
            else:
                self._seats[child] = self._placement.seat(rank)
                self._children.pin(child, self._seats[child].cores)
        for rank in range(before, workers):
            if rank not in ranks:
                self._start("rank", rank)
        self._run.report()

    # Watching.

    def wait(self, until: Callable[[], bool]) -> None:
        self._run.tick()
        while not until():
            self._turn(0.01)

    def _turn(self, timeout_s: float = 0.1) -> None:
        changed = False
        for child, message in self._children.poll(min(timeout_s, 0.02) if self._cache else timeout_s):
            self._handle(child, message)
            changed |= message["kind"] in ("born", "ended")
        if not self._halted:
            if self._cache is not None:
                self._cache.tick()
            self._run.tick()
            if changed and all(child.pid for child in self._children.living):
                self._run.report()
        for child, reason in self._watch.overdue(self._children.living, self._progress):
            self._children.kill(child, reason)

    def _progress(self, child: Child) -> int | None:
        if child.role == FORK_SERVER:
            return sum(other.pid is None for other in self._children.living) or None
        if self._dismissing:  # All that is left to do is to answer.
            return child.messages
        if child.role == "rank":
            return int(self._control.slots[child.index, at.BEAT])
        if child.role == "evaluator":
            return (
                None if self._run.keeper.request is None else int(self._control.slots[at.EVALUATOR, at.BEAT])
            )
        if child.role == "loader" and self._cache and (loader := self._cache.loaders.get(child.index)):
            return None if loader.env is None or loader.holding else child.messages
        return child.messages

    def _handle(self, child: Child, message: Message) -> None:
        match message["kind"]:
            case "record" if message["record"]["kind"] == "train":
                record = message["record"]
                self._run.latest[record["rank"] - self._blueprint.roles.host.first_rank] = record
            case "scored":
                self._run.scored(message["values"], message["eval_s"])
            case "ready" if self._cache:
                self._cache.loaders[child.index] = Loader(child.channel.send)
            case "measured" if self._cache:
                self._cache.measured(child.index, message["size_bytes"])
            case "written" if self._cache:
                self._cache.written(child.index)
            case "ended":
                self._ended(child)

    def _ended(self, child: Child) -> None:
        self._seats.pop(child, None)
        left = child.role == "rank" and bool(self._control.slots[child.index, at.LEAVE])
        work = self._clear_up_after(child)
        if self._dismissing:
            self._merged |= child.role == "collector" and child.done
            if child.error is not None:
                self._run.warn_once(cause_of_death(child))
            return
        if child.error is not None and child.error["cause"] != "raised":
            raise (InputError if child.error["cause"] == "input" else Diverged)(child.error["text"])
        wanted = self._wanted(child) and (left or not child.done)
        if child.done or child.pid is None:  # Its work is done, or it was never born.
            pass
        elif wanted:
            self._restarts.admit(child, work)
            self._run.restarts += 1
            self._run.event("restart", f"Starting a successor. {cause_of_death(child)}")
        elif child.error is not None and self._blueprint.own_loop and not self._run.signals.received:
            raise RunFailed(cause_of_death(child))
        elif not self._run.signals.received:
            self._run.event("warning", cause_of_death(child))
        if wanted and child.role == FORK_SERVER:
            self._children.fork_server()
        elif wanted:
            self._start(child.role, child.index)

    def _wanted(self, child: Child) -> bool:
        if self._run.signals.received:  # Slurm and systemd signal every process of a job.
            return False
        if child.role != "rank":
            return True
        at_limit = self._blueprint.own_loop and self._control.counts().steps >= (
            self._config.max_steps or at.NEVER
        )
        return child.index < self.workers and not self._run.stopping and not at_limit

    def _clear_up_after(self, child: Child) -> Hashable:
        """Frees what a child held, and returns what it was working on, if that can be told."""
        if child.role == "rank":
            steps = int(self._control.slots[child.index, at.STEPS])
            ticket = self._control.recover(child.index)
            if not child.done:
                self._run.keeper.rearm()
            if self._blueprint.plan is not None and ticket is not None:
                return "step", ticket
            return ("rank", child.index, steps) if child.error else None
        if child.role == "evaluator":
            self._control.recover(at.EVALUATOR)
            if self._run.keeper.request is not None:
                return "evaluation", self._run.keeper.request.step
        if child.role == "loader" and self._cache and (env := self._cache.lost(child.index)) is not None:
            return "env", env
        at_once = child.error is not None and time.monotonic() - child.started_at < _AT_ONCE_S
        return (child.role, child.index) if at_once else None

    # Ending.

    def _end_ranks(self) -> bool:
        whole = self._control.quiesce(1.0)
        ranks = self._own("rank")
        self._children.end(ranks)
        for child in ranks:
            self._control.recover(child.index)
        return whole

    def halt(self) -> bool:
        self._halted = True
        whole = self._end_ranks()
        self._children.end([child for child in self._own() if child.role != "collector"])
        return whole

    def dismiss(self) -> None:
        self._halted = self._dismissing = True
        self._children.end(self._own("loader"))
        if self._run.signals.received:  # It may be in the middle of an evaluation.
            self._children.end(self._own("evaluator"))
        for child in self._own():
            child.channel.send("finish")
        self._watch.hurry(_LAST_WORDS_S)
        while self._own():
            self._turn()
        if not self._merged:
            with suppress(OSError), Merger(self._run.run_dir) as merger:
                merger.catch_up()

    # Reporting.

    def send(self, record: Record) -> None:
        self._sender.send(record)

    def cache_stats(self) -> dict[str, float] | None:
        return None if self._cache is None else self._cache.stats()

    def processes(self) -> list[dict[str, Any]]:
        listed = []
        for child in sorted(
            self._children.living, key=lambda child: (child.role != "rank", child.role, child.index)
        ):
            entry: dict[str, Any] = {"role": child.role, "index": child.index, "pid": child.pid}
            if child.role == "rank":
                slot, seat = self._control.slots[child.index], self._seats[child]
                states = {
                    "leaving": slot[at.LEAVE],
                    "waiting": slot[at.WAITING],
                    "training": self._watch.began(child),
                }
                entry["state"] = next((state for state, holds in states.items() if holds), "starting")
                entry |= {"cores": seat.cores, "gpu": seat.gpu, "steps": int(slot[at.STEPS])}
                entry["last"] = self._run.latest.get(child.index)
            if child.pid is not None:
                listed.append(entry)
        return listed
