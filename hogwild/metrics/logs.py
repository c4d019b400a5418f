"""JSON Lines files that hold only whole records, through kills and full disks."""

import json
import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from hogwild.runs.files import strict, sync_to_disk

FORMAT = 1
Record = dict[str, Any]
_TAIL_BYTES = 1 << 20
_BACKLOG = 10_000


def _parse(line: bytes, loads: Callable[[bytes], Any] = json.loads) -> Record | None:
    with suppress(ValueError):
        if isinstance(record := loads(line), dict):
            return record
    return None


def read_records(
    path: Path, offset: int = 0, loads: Callable[[bytes], Any] = json.loads
) -> Iterator[tuple[Record, int]]:
    """Each whole record from an offset on, with the offset after it. A missing file has none."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            if (record := _parse(line, loads)) is not None:  # A power cut can leave a line of zeros.
                yield record, offset


class LineFile:
    """Appends records. Opening it drops a line that its last writer did not finish."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        start = max(0, self._file.seek(0, os.SEEK_END) - _TAIL_BYTES)
        tail = os.pread(self._file.fileno(), _TAIL_BYTES, start)
        self._size = self._file.truncate(start + tail.rfind(b"\n") + 1)
        self.last = next(filter(None, map(_parse, reversed(tail.split(b"\n")[:-1]))), None)

    def append(self, record: Mapping[str, Any]) -> None:
        """Writes all of the record, or raises OSError and leaves none of it."""
        line = json.dumps(record, separators=(",", ":"), allow_nan=False).encode() + b"\n"
        try:
            rest = line
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(self._size)
            raise
        self._size += len(line)

    def close(self) -> None:
        self._file.close()


class RecordLog:
    """One source's own log. It is the truth; what is sent to the collector is a notice."""

    def __init__(self, run_dir: Path, source: str, send: Callable[[Record], object]) -> None:
        self._path, self._source, self._send = run_dir / "logs" / f"{source}.jsonl", source, send
        self._file: LineFile | None = None
        self._seq = 0
        self._backlog: deque[Record] = deque(maxlen=_BACKLOG)

    def write(self, kind: str, step: int, **fields: Any) -> Record:
        """Never fails: on a full disk the latest records wait in memory."""
        record: Record = strict({"kind": kind, "time": time.time(), "step": step, **fields})
        self._backlog.append(record)
        self._drain()
        return record

    def _drain(self) -> None:
        try:
            while self._backlog:
                if self._file is None:
                    self._file = LineFile(self._path)
                    self._seq = 0 if self._file.last is None else self._file.last["seq"] + 1
                record = {"format": FORMAT, "source": self._source, "seq": self._seq} | self._backlog[0]
                self._file.append(record)
                self._backlog.popleft()
                self._seq += 1
                self._send(record)
        except OSError as error:
            message = f"Cannot write {self._path}: {error.strerror}. Its records wait in memory."
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._drain()
        if self._file is not None:
            self._file.close()


def rewind(run_dir: Path, keep: Callable[[Record], bool]) -> None:
    """Drops the records of steps that a resumed run is going to do again."""
    last_seq = {}
    for path in (run_dir / "logs").glob("*.jsonl"):
        end = 0
        for record, offset in read_records(path):
            if not keep(record):
                break
            end, last_seq[path.stem] = offset, record["seq"]
        os.truncate(path, end)
    partial = run_dir / ".metrics.jsonl.partial"
    partial.unlink(missing_ok=True)
    merged = LineFile(partial)
    try:
        for record, _ in read_records(run_dir / "metrics.jsonl"):
            if record["seq"] <= last_seq.get(record["source"], -1):
                merged.append(record)
    finally:
        merged.close()
    sync_to_disk(partial)
    partial.replace(run_dir / "metrics.jsonl")
