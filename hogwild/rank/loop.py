"""The loop that every rank runs: claim, pull, forward, backward, push, report."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

import torch

from hogwild.cluster.exchange import Link
from hogwild.cluster.hosts import Host
from hogwild.config import Config, Schedule
from hogwild.data.cache_readers import Abandoned
from hogwild.data.feed import Work
from hogwild.data.fetch import mover
from hogwild.data.seeds import derive_seed, seed_everything
from hogwild.errors import InputError, RunFailed
from hogwild.metrics.meter import Meter, Totals
from hogwild.optim import schedule as schedules
from hogwild.optim.staleness import Gauge, spread
from hogwild.optim.updater import Updater
from hogwild.rank.scoring import with_autocast
from hogwild.shared import cuda
from hogwild.shared import layout as at
from hogwild.shared.slot import Slot
from hogwild.shared.sync import Direct
from hogwild.task import Task, overrides, read_step


class Gradient(NamedTuple):
    """What is known of the gradient that the parameters hold."""

    scale: float
    """The factor that makes it the weighted mean over the step's batches."""
    values: list[tuple[dict[str, float], float]]
    """What `step` reported for each batch, and its weight."""


class Rank:
    def run(self, feed: Iterator[Work]) -> None:
        slot, sync, updater, meter = self.slot, self.sync, self.updater, self.meter
        slot.start_clock()
        start, unchecked = perf_counter(), True
        with suppress(Abandoned):
            for work in feed:
                step = self.host.step_of(work.ticket)
                batches = self._fetch(work, step)
                fetched = perf_counter()

                read_at = slot.words[at.ENTERED]
                sync.pull()
                rate = schedules.factor(self.schedule, step) * slot.control.floats.item(at.LR_SCALE)
                gradient = self.compute(batches, rate)
                computed = perf_counter()

                sync.hand_over()
                sync.fetch_buffers()
                norm = updater.measure(sync.lookups.take_gradients()) * gradient.scale
                finite = math.isfinite(norm)
                if unchecked:
                    sync.check()
                entered = slot.enter()
                assert entered is not None
                staleness, era = entered - int(read_at), slot.words[at.ERA]
                if finite:
                    self._push(rate, gradient.scale, norm, staleness)
                else:
                    self._skip(work)
                updater.clear()
                samples, pushed = sum(size for _, size in batches), perf_counter()
                slot.commit(
                    work.ticket, samples, not finite, staleness if finite else -1, work.epoch, work.turns
                )

                meter.enter_era(era, start)
                totals = meter.totals(work.stream)
                totals.add_step(step + 1, work.epoch, samples, self.config.lr * rate)
                totals.add_times(fetched - start, computed - fetched, pushed - computed)
                _report(totals, gradient, norm, staleness)
                meter.count_step()
                unchecked = meter.flush_if_due(start := perf_counter())
        sync.check()

    def __init__(
        self,
        task: Task,
        sync: Direct,
        updater: Updater,
        slot: Slot,
        meter: Meter,
        config: Config,
        schedule: Schedule,
        host: Host,
        link: Link | None,
    ) -> None:
        self.task, self.sync, self.updater, self.slot, self.meter = task, sync, updater, slot, meter
        self.config, self.schedule, self.host, self._link = config, schedule, host, link
        self._context, self._generator = task.context, cuda.step_generator(sync.model, sync.device)
        self._move = mover(sync.device, config.compute.channels_last)
        self._step: Callable[[Any, Any], Any] = with_autocast(task.step, config, sync.device)
        self._seed = derive_seed(config.seed, "steps")
        self._after_update = overrides(task, "after_update")
        self._gauge = Gauge(slot.control.floats[at.GAUGE :][:2]) if config.sync.staleness == "auto" else None
        self._skipped_in_a_row = 0

    def _fetch(self, work: Work, step: int) -> list[tuple[Any, int]]:
        context = self._context
        context.step, context.epoch, context.stream = step, work.epoch, work.stream
        seed_everything(self._seed + step, self._generator)
        return list(work.batches)

    def compute(self, batches: list[tuple[Any, int]], rate: float) -> Gradient:
        """Forward and backward. Several batches are averaged by weight, as if they were one."""
        values, total = [], 0.0
        for batch, samples in batches:
            self._context.batch_size = samples
            loss, reported, weight = read_step(self._step(self.sync.model, self._move(batch)), samples)
            if not weight:  # A mean over no tokens is NaN, and there is nothing to learn from it.
                continue
            if not getattr(loss, "requires_grad", False):
                raise InputError(
                    "step() returned a loss that has no gradient. Return the tensor itself, without "
                    ".item() or .detach(), and compute it outside torch.no_grad()."
                )
            (loss if len(batches) == 1 else loss * weight).backward()
            values.append((reported, weight))
            total += weight
        return Gradient(1 / total if total and len(batches) > 1 else 1.0, values)

    def _push(self, rate: float, scale: float, norm: float, staleness: int) -> None:
        self._skipped_in_a_row = 0
        self.apply(rate, scale, norm, staleness, self._gauge.add(staleness) if self._gauge else 0.0)
        self.sync.push_buffers()
        if self._after_update:
            rows = self.updater.touched_rows()
            self.sync.on_shared_weights(lambda model: self.task.after_update(model, rows))
        if self._link is not None and self._link.touched:
            self._link.mark(self.updater.touched_rows(), self.sync.trained)

    def apply(self, rate: float, scale: float, norm: float, staleness: int, usual: float) -> None:
        """`usual` is the run's staleness of late, or 0 if nothing is to be done about it."""
        if (limit := self.config.optim.clip_norm) is not None:
            scale *= min(1.0, limit / (norm + 1e-6))
        remedy = spread(staleness, usual)
        if self.updater.apply(rate, scale, remedy):
            self.slot.count_remedy(*remedy)

    def recover(self) -> None:
        """Undoes what a batch that was not finite has left in this process."""
        self.sync.restore_buffers()

    def _skip(self, work: Work) -> None:
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= self.config.optim.max_skipped_steps:
            weights = self.sync.weights
            with torch.no_grad():
                weights.require_finite(weights.tensors, work.ticket)
            raise RunFailed(
                f"Rank {self.slot.rank} skipped {self._skipped_in_a_row} steps in a row, up to step "
                f"{work.ticket}: {self.updater.culprit()}. Look for NaN in the data or the loss, or lower lr."
            )
        self.recover()


def _report(totals: Totals, gradient: Gradient, norm: float, staleness: int) -> None:
    if not math.isfinite(norm):
        totals.skipped_steps += 1
        return
    totals.grad_norm = (totals.grad_norm or 0.0) + norm
    totals.staleness += staleness
    for values, weight in gradient.values:
        totals.add_values(values, weight)
