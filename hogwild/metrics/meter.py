"""Averaging a rank's steps into records, so that reporting costs a step only a few additions."""

from collections.abc import Mapping

from hogwild.config import Log
from hogwild.metrics.logs import RecordLog


class Totals:
    """One stream's steps since the last record."""

    def __init__(self) -> None:
        self.values: dict[str, list[float]] = {}
        self.steps = self.samples = self.skipped_steps = self.staleness = self.step = self.epoch = 0
        self.data_s = self.compute_s = self.update_s = 0.0
        self.lr: float | None = None
        self.grad_norm: float | None = None

    def add_step(self, step: int, epoch: int, samples: int, lr: float) -> None:
        self.step, self.epoch, self.lr = step, epoch, lr
        self.steps += 1
        self.samples += samples

    def add_times(self, data_s: float, compute_s: float, update_s: float) -> None:
        self.data_s += data_s
        self.compute_s += compute_s
        self.update_s += update_s

    def add_values(self, values: Mapping[str, float], weight: float) -> None:
        if weight:
            for name, value in values.items():
                if (entry := self.values.get(name)) is None:
                    self.values[name] = [value * weight, weight]
                else:
                    entry[0] += value * weight
                    entry[1] += weight


class Meter:
    def __init__(self, log: RecordLog, rank: int, config: Log, now: float) -> None:
        self._log, self._rank, self._config = log, rank, config
        self._streams: dict[str | None, Totals] = {}
        self._since, self._steps, self._era = now, 0, 0

    def totals(self, stream: str | None) -> Totals:
        if stream not in self._streams:
            self._streams[stream] = Totals()
        return self._streams[stream]

    def enter_era(self, era: int, now: float) -> None:
        """A resume drops the records after its checkpoint, so none may have steps on both sides of one."""
        if era != self._era:
            self._era = era
            self.flush(now)

    def count_step(self) -> None:
        self._steps += 1

    def flush_if_due(self, now: float) -> bool:
        """Returns whether that completed a record."""
        due = now - self._since >= self._config.every_s or self._steps == self._config.every_steps
        if due:
            self.flush(now)
        return due

    def flush(self, now: float) -> None:
        streams, self._streams = self._streams, {}
        for stream, totals in sorted(streams.items(), key=lambda item: item[1].step):
            applied = max(1, totals.steps - totals.skipped_steps)
            self._log.write(
                "train",
                totals.step,
                rank=self._rank,
                epoch=totals.epoch,
                stream=stream,
                values={name: total / weight for name, (total, weight) in totals.values.items()},
                lr=totals.lr,
                grad_norm=None if totals.grad_norm is None else totals.grad_norm / applied,
                steps=totals.steps,
                samples=totals.samples,
                skipped_steps=totals.skipped_steps,
                samples_per_s=totals.samples / max(now - self._since, 1e-9),
                staleness=totals.staleness / applied,
                data_s=totals.data_s,
                compute_s=totals.compute_s,
                update_s=totals.update_s,
            )
        if streams:
            self._since, self._steps = now, 0
