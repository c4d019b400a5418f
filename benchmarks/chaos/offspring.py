"""The processes that this one has started, orphans included, and whatever else they leave behind."""

import ctypes
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from hogwild.errors import RunFailed

T = TypeVar("T")
_PR_SET_CHILD_SUBREAPER = 36
SHARED_MEMORY = Path("/dev/shm")


def adopt_orphans() -> None:
    """From now on a process whose parent is killed becomes our child, so that none can hide."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER)")


def living() -> dict[int, psutil.Process]:
    """Only these are ever signalled, and psutil makes sure that a pid has not been reused since."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found[process.pid] = process
    return found


def wait_for(what: str, look: Callable[[], T | None], timeout_s: float = 90, every_s: float = 0.02) -> T:
    deadline = time.monotonic() + timeout_s
    while not (found := look()):
        if time.monotonic() > deadline:
            raise RunFailed(f"Waited {timeout_s:g} s for {what}.")
        time.sleep(every_s)
    return found


def sweep(grace_s: float = 5.0) -> list[str]:
    """Names and kills the processes that are still there after a grace. No Popen may be unwaited."""
    with suppress(RunFailed):
        wait_for("them to end", lambda: not living(), grace_s)
    left = []
    for process in living().values():
        with suppress(psutil.NoSuchProcess):
            left.append(f"process {process.pid}: {' '.join(process.cmdline())}")
            process.kill()
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return left


class Litter:
    """Named sockets and shared memory. The unnamed kinds end with the last process that holds them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._before = folder, set(SHARED_MEMORY.iterdir())

    def found(self) -> list[str]:
        sockets = [f"socket {path}" for path in self._folder.rglob("*") if path.is_socket()]
        return sockets + [f"shared memory {path}" for path in set(SHARED_MEMORY.iterdir()) - self._before]
