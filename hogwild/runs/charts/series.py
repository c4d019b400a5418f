"""A run's records, boiled down to curves of a fixed size. Each record is read once, however often the
run is looked at, and a run of any length takes the same memory."""

import itertools
import json
import os
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from hogwild.errors import InputError
from hogwild.metrics.logs import read_records

BUCKETS = 400
MAX_RUNS = 100
MAX_CURVES = 200
MAX_EVENTS = 200
RANKS_DRAWN = 8
_CHUNK_RECORDS = 5000

Array = NDArray[np.float64]
Record = dict[str, Any]


def inside(run_dir: Path, name: str) -> Path:
    """A file of the run folder. A link that leads out of it is refused, as is a pipe or a device."""
    path = run_dir / name
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(run_dir)):
        raise InputError(f"{path} is a link that leads out of the run folder, so it is not read.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file, so it is not read.")
    return path


class Points(NamedTuple):
    x: Array
    y: Array
    low: Array
    high: Array


class Curve:
    """The weighted mean and the range of a value, in buckets of steps that double in width as needed."""

    def __init__(self) -> None:
        self._width = 1
        self._sums = np.zeros((3, BUCKETS))  # Of the weight, and of the step and the value times it.
        self._least = np.full((2, BUCKETS), np.inf)  # Of the value, and of its negative.

    def add(self, steps: Array, values: Array, weights: Array) -> None:
        usable = (np.abs(values) < 1e200) & (steps >= 0) & (steps < 2**53) & (weights > 0) & (weights < 2**53)
        steps, values, weights = steps[usable], values[usable], weights[usable]
        while len(steps) and steps.max() >= self._width * BUCKETS:
            self._widen()
        buckets = (steps // self._width).astype(np.intp)
        for sums, column in zip(self._sums, (weights, weights * steps, weights * values), strict=True):
            sums += np.bincount(buckets, column, BUCKETS)
        np.minimum.at(self._least[0], buckets, values)
        np.minimum.at(self._least[1], buckets, -values)

    def _widen(self) -> None:
        self._width *= 2
        room = ((0, 0), (0, BUCKETS // 2))
        self._sums = np.pad(self._sums.reshape(3, -1, 2).sum(axis=2), room)
        self._least = np.pad(self._least.reshape(2, -1, 2).min(axis=2), room, constant_values=np.inf)

    def points(self) -> Points:
        filled = self._sums[0] > 0
        weights, steps, values = self._sums[:, filled]
        return Points(steps / weights, values / weights, self._least[0, filled], -self._least[1, filled])


class Key(NamedTuple):
    kind: str
    """`train` and `eval` for the task's values, `rank` for one rank's speed, `engine` for the rest."""
    name: str
    stream: str = ""


class Series:
    """All the curves and the newest events of one run."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._forget()

    def _forget(self) -> None:
        self.curves: dict[Key, Curve] = {}
        self.events: deque[Record] = deque(maxlen=MAX_EVENTS)
        self.restarts: deque[float] = deque(maxlen=MAX_EVENTS)
        self.many_ranks = False
        self.left_out = False
        self._offset = 0
        self._fingerprint: tuple[int, bytes] | None = None

    def catch_up(self) -> None:
        path = inside(self._run_dir, "metrics.jsonl")
        try:
            if (before := _fingerprint(path, self._offset)) != self._fingerprint:
                self._forget()  # A resume has rewritten the file, without the steps that it takes back.
            records = read_records(path, self._offset, _loads)
            while chunk := list(itertools.islice(records, _CHUNK_RECORDS)):
                self._add([record for record, _ in chunk])
                self._offset = chunk[-1][1]
            # With the inode from before, so that a rewrite during the reading is noticed next time.
            self._fingerprint = before[0], _fingerprint(path, self._offset)[1]
        except FileNotFoundError:
            self._forget()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None

    def _add(self, records: Sequence[Record]) -> None:
        kinds = _split(records, "kind")
        for stream, part in _split(kinds["train"], "stream").items():
            self._add_values("train", stream, part, _column(part, "steps"))
        self._add_values("eval", "", kinds["eval"], np.ones(len(kinds["eval"])))
        self._add_engine(kinds["train"])
        self._add_cache(kinds["cache"])
        for record in kinds["event"]:
            (step,), (time,) = _column([record], "step"), _column([record], "time")
            event = {"event": str(record.get("event"))[:40], "message": str(record.get("message"))[:2000]}
            self.events.append(event | {"step": float(step), "time": float(time)})
            if event["event"] == "restart" and np.isfinite(step):
                self.restarts.append(float(step))

    def _add_values(self, kind: str, stream: str, records: Sequence[Record], weights: Array) -> None:
        tables = [values if isinstance(values := record.get("values"), dict) else {} for record in records]
        steps = _column(records, "step")
        for name in dict.fromkeys(itertools.chain.from_iterable(tables)):
            if curve := self._curve(Key(kind, name, stream)):
                curve.add(steps, _column(tables, name), weights)

    def _add_engine(self, records: Sequence[Record]) -> None:
        steps, weights, ranks = (_column(records, name) for name in ("step", "steps", "rank"))
        columns = {name: _column(records, name) for name in ("lr", "grad_norm", "staleness", "samples_per_s")}
        per_step = {"data_s": 1000, "compute_s": 1000, "update_s": 1000, "skipped_steps": 100}
        columns |= {
            name: unit * _column(records, name) / np.maximum(weights, 1) for name, unit in per_step.items()
        }
        for name, values in columns.items():
            self._add_to(Key("engine", name), steps, values, weights)
        self.many_ranks |= bool((ranks >= RANKS_DRAWN).any())
        for rank in range(RANKS_DRAWN):
            own = ranks == rank
            self._add_to(Key("rank", str(rank)), steps[own], columns["samples_per_s"][own], weights[own])

    def _add_cache(self, records: Sequence[Record]) -> None:
        steps, hits, misses = (_column(records, name) for name in ("step", "hits", "misses"))
        asked = np.where(hits + misses > 0, hits + misses, np.nan)
        figures = {"cache_hits": 100 * hits / asked, "cache_mb": _column(records, "resident_bytes") / 2**20}
        for name, values in figures.items():
            self._add_to(Key("engine", name), steps, values, np.ones(len(records)))

    def _add_to(self, key: Key, steps: Array, values: Array, weights: Array) -> None:
        if np.isfinite(values).any() and (curve := self._curve(key)):
            curve.add(steps, values, weights)

    def _curve(self, key: Key) -> Curve | None:
        if key not in self.curves:
            if len(self.curves) >= MAX_CURVES and key.kind in ("train", "eval"):
                self.left_out = True
                return None
            self.curves[key] = Curve()
        return self.curves[key]


class SeriesCache:
    """The series of the runs that were looked at last. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: OrderedDict[Path, tuple[threading.Lock, Series]] = OrderedDict()

    @contextmanager
    def current(self, run_dir: Path) -> Iterator[Series]:
        with self._lock:
            lock, series = self._runs.setdefault(run_dir, (threading.Lock(), Series(run_dir)))
            self._runs.move_to_end(run_dir)
            if len(self._runs) > MAX_RUNS:
                self._runs.popitem(last=False)
        with lock:
            series.catch_up()
            yield series


def _loads(line: bytes) -> Any:
    """Several times as fast as json.loads, but it refuses the lone surrogates of a path that is not UTF-8."""
    try:
        return from_json(line)
    except ValueError:
        return json.loads(line)


def _fingerprint(path: Path, offset: int) -> tuple[int, bytes]:
    """The inode alone would not do: a file system hands a freed one out again."""
    with path.open("rb") as file:
        start = file.seek(max(offset - 256, 0))
        return os.fstat(file.fileno()).st_ino, file.read(offset - start)


def _split(records: Sequence[Record], field: str) -> defaultdict[str, list[Record]]:
    parts = defaultdict(list)
    for record in records:
        parts[str(record.get(field) or "")].append(record)
    return parts


def _column(rows: Sequence[Record], name: str) -> Array:
    """One field of each row, and NaN where it is missing or not a number."""
    values: list[Any] = [row.get(name) for row in rows]
    try:
        return np.array(values, dtype=np.float64).reshape(len(rows))
    except (TypeError, ValueError, OverflowError):
        return np.array(
            [x if isinstance(x, int | float) and abs(x) < 1e200 else np.nan for x in values], np.float64
        )
