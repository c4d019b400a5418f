"""Merging the sources' records into metrics.jsonl: each once, and each source's in order."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from hogwild.metrics.logs import LineFile, Record, read_records

Listener = Callable[[Record], object]


class Merger(ExitStack):
    """It keeps nothing that is not in the files, so a successor carries on where a dead one stopped."""

    def __init__(self, run_dir: Path, listeners: Sequence[Listener] = (), tensorboard: bool = False) -> None:
        super().__init__()
        self._logs = run_dir / "logs"
        self._file = self.enter_context(closing(LineFile(run_dir / "metrics.jsonl")))
        self._listeners = list(listeners)
        if tensorboard:
            self._listeners.append(self.enter_context(_tensorboard(run_dir)))
        self._next_seq: dict[str, int] = defaultdict(int)
        self._offsets: dict[str, int] = defaultdict(int)
        for record, _ in read_records(run_dir / "metrics.jsonl"):
            self._next_seq[record["source"]] = record["seq"] + 1

    def offer(self, record: Record) -> None:
        expected = self._next_seq[record["source"]]
        if record["seq"] == expected:
            self._accept(record)
        elif record["seq"] > expected:
            self._catch_up(record["source"])

    def catch_up(self) -> bool:
        """Reads whatever was not sent from the logs. False if the disk had no room for it."""
        return all(self._catch_up(path.stem) for path in sorted(self._logs.glob("*.jsonl")))

    def _catch_up(self, source: str) -> bool:
        for record, offset in read_records(self._logs / f"{source}.jsonl", self._offsets[source]):
            if record["seq"] >= self._next_seq[source] and not self._accept(record):
                return False
            self._offsets[source] = offset
        return True

    def _accept(self, record: Record) -> bool:
        try:
            self._file.append(record)
        except OSError:  # It stays in its source's log for the next attempt.
            return False
        self._next_seq[record["source"]] = record["seq"] + 1
        for listener in self._listeners:
            listener(record)
        return True


@contextmanager
def _tensorboard(run_dir: Path) -> Iterator[Listener]:
    from tensorboardX import SummaryWriter

    def write(record: Record) -> None:
        if record["kind"] in ("train", "eval"):
            prefix = "/".join(filter(None, (record["kind"], record.get("stream"))))
            engine = {key: record.get(key) for key in ("lr", "grad_norm", "samples_per_s", "staleness")}
            for name, value in (engine | record["values"]).items():
                if value is not None:
                    writer.add_scalar(f"{prefix}/{name}", value, record["step"], record["time"])

    with SummaryWriter(str(run_dir / "tensorboard"), flush_secs=5) as writer:
        yield write
