"""A run with no workers: the calling process is its one rank, its evaluator and its collector."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch

from hogwild.data.cache_readers import PrivateReader
from hogwild.errors import RunFailed
from hogwild.launch.blueprint import own_device
from hogwild.launch.imports import environment, without_scipy_blas
from hogwild.launch.keeper import Request
from hogwild.launch.placement import allowed_cores
from hogwild.launch.run import Diverged, Run
from hogwild.metrics.logs import Record
from hogwild.metrics.merge import Listener, Merger
from hogwild.rank.roles import Post, Worker
from hogwild.shared import layout as at
from hogwild.shared.slot import Slot


class _TickingSlot(Slot):
    """With no launcher beside it, the rank does the launcher's rounds between its steps."""

    def commit(self, *args: Any, **kwargs: Any) -> None:
        super().commit(*args, **kwargs)
        self.call_launcher()

    def should_stop(self) -> bool:
        if not self.own[at.PUSHING]:
            self.call_launcher()
        return super().should_stop()


class Inline(ExitStack):
    workers = 0
    cannot_scale: str | None = "it has no workers, and trains in the launcher itself"

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run, self._roles, config = run, run.blueprint.roles, run.config
        listeners: list[Listener] = [
            self._note,
            *([self._roles.listener(True)] if self._roles.listens else []),
        ]
        self._merger = self.enter_context(Merger(run.run_dir, listeners, config.log.tensorboard))
        self._merger.catch_up()
        self._worker: Worker | None = None
        self._ticking = False

    def _note(self, record: Record) -> None:
        if record["kind"] == "train":
            self._run.latest[0] = record

    def send(self, record: Record) -> None:
        self._merger.offer(record)

    def train(self) -> None:
        run, config = self._run, self._run.config
        # As in a rank, so that the results are the same.
        self.callback(torch.set_num_threads, torch.get_num_threads())
        self.callback(torch.set_flush_denormal, torch.tensor(1e-39, dtype=torch.float32).mul(1).item() == 0)
        torch.set_num_threads(config.compute.threads)
        torch.set_flush_denormal(True)
        self.enter_context(environment({"RANK": "0", "WORLD_SIZE": "1"}))
        with without_scipy_blas():
            import_module("hogwild.shared.atomic").load_kernels()
        run.control.ranks_seen = max(1, run.control.ranks_seen)
        device = own_device(config)
        post = Post(_TickingSlot(run.control, 0, self._tick), device, run.run_dir, self.send, inline=True)
        self._worker = self.enter_context(self._roles.attach(post))
        try:
            self._worker.train()
        except RunFailed as error:
            raise Diverged(str(error)) from None

    def _tick(self) -> None:
        if not self._ticking:  # An evaluation may itself ask whether to stop.
            self._ticking = True
            try:
                self._run.tick()
            finally:
                self._ticking = False

    def evaluate(self, request: Request) -> None:
        assert self._worker is not None
        since, weights = time.monotonic(), self._roles.weights
        weights.require_finite(weights.tensors, request.step)
        values = self._worker.score(request.step, request.epoch, request.final)
        self._run.scored(values, time.monotonic() - since)

    def wait(self, until: Callable[[], bool]) -> None:
        self._tick()
        while not until():
            self._tick()

    def halt(self) -> bool:
        whole = not self._run.control.slots[0, at.PUSHING]
        self._run.control.recover(0)
        return whole

    def dismiss(self) -> None:
        self._merger.catch_up()

    def cache_stats(self) -> dict[str, float] | None:
        reader = getattr(self._worker, "reader", None)
        return reader.stats() if isinstance(reader, PrivateReader) else None

    def processes(self) -> list[dict[str, Any]]:
        gpus, steps = self._run.config.gpus, int(self._run.control.slots[0, at.STEPS])
        rank = {"role": "rank", "index": 0, "pid": os.getpid(), "state": "training", "cores": allowed_cores()}
        return [rank | {"gpu": gpus[0] if gpus else None, "steps": steps, "last": self._run.latest.get(0)}]
