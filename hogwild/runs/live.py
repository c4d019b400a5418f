"""A run as other processes see it: who holds its folder, what its ranks do, and asking it to rescale."""

import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hogwild.errors import InputError
from hogwild.runs.files import read_json, write_json
from hogwild.runs.summary import read_summary

FORMAT = 1
LOCK_FILE = ".lock"
# struct flock for a write lock on the whole file. The lock belongs to the open file, not the process,
# so it also keeps out a second run in this process, and asking about it disturbs no one.
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


@contextmanager
def hold(run_dir: Path) -> Iterator[None]:
    """Makes this launcher the only one in the folder. The kernel lets go when the launcher dies."""
    with (run_dir / LOCK_FILE).open("ab") as file:
        try:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise in_use(run_dir) from None
            raise InputError(f"Cannot lock {run_dir}: {error.strerror}. Use another file system.") from None
        _forget(run_dir)
        try:
            yield
        finally:
            _forget(run_dir)


def in_use(run_dir: Path) -> InputError:
    return InputError(f"Another launcher is running in {run_dir}. Stop it, or choose another --run-dir.")


def _forget(run_dir: Path) -> None:
    for name in ("live.json", "scale.json"):
        (run_dir / name).unlink(missing_ok=True)


def is_live(run_dir: Path) -> bool:
    try:
        with (run_dir / LOCK_FILE).open("rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return bool(struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK)


def publish(run_dir: Path, state: dict[str, Any]) -> None:
    write_json(run_dir / "live.json", {"format": FORMAT} | state, durable=False)


def read_status(run_dir: Path) -> dict[str, Any]:
    """The summary, with the status "dead" if its launcher was killed, and live.json under "live"."""
    if not (run_dir / "summary.json").is_file():
        raise InputError(f"{run_dir} is not a run folder: it has no summary.json.")
    live = is_live(run_dir)  # First, since a launcher writes its last summary before it lets go.
    status = read_summary(run_dir).as_json() | {"live": None}
    if live:
        status["status"] = "running"
        with suppress(InputError):  # It is not there until the ranks have started.
            status["live"] = read_json(run_dir / "live.json", FORMAT)
    elif status["status"] == "running":
        status["status"] = "dead"
    return status


def request_scale(run_dir: Path, workers: int) -> None:
    """Asks the run's launcher to add or remove ranks, which it starts to do within a second."""
    from hogwild.config import MAX_WORKERS  # Here, so that `hogwild status` need not wait for pydantic.

    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"Cannot scale to {workers} ranks. Give a number from 1 to {MAX_WORKERS}.")
    status = read_status(run_dir)
    if status["status"] != "running":
        raise InputError(f"The run in {run_dir} is {status['status']}. Use --resume --workers {workers}.")
    if status["live"] is None:
        raise InputError(f"The run in {run_dir} has not started its ranks yet. Try again in a moment.")
    if status["live"]["cannot_scale"]:
        raise InputError(f"The run in {run_dir} cannot be scaled: {status['live']['cannot_scale']}.")
    write_json(run_dir / "scale.json", {"format": FORMAT, "workers": workers}, durable=False)


def take_scale_request(run_dir: Path) -> int | None:
    taken = run_dir / ".scale.taken"
    try:
        (run_dir / "scale.json").replace(taken)  # So that a request made meanwhile is not deleted unread.
    except FileNotFoundError:
        return None
    try:
        return int(read_json(taken, FORMAT)["workers"])
    finally:
        taken.unlink()
