"""The memory of a process tree, as PSS: a page that n processes share counts 1/n in each."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

MB = 2**20


def tree_pss(pid: int) -> dict[int, int]:
    """The bytes of PSS of a process and each of its descendants, by pid. Empty if it has gone."""
    try:
        pids = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    except psutil.NoSuchProcess:
        return {}
    sizes = {}
    for member in pids:
        with suppress(FileNotFoundError, ProcessLookupError):  # It ended meanwhile.
            for line in Path(f"/proc/{member}/smaps_rollup").read_text().splitlines():
                if line.startswith("Pss:"):
                    sizes[member] = int(line.split()[1]) * 1024
    return sizes


class PeakPss:
    """Samples a tree's summed PSS in the background. A sample walks every page table, so time no
    run that is being watched."""

    def __init__(self, pid: int, every_s: float = 0.5) -> None:
        self.bytes = 0
        self.processes = 0
        """How many there were at the peak."""
        self._pid, self._every_s = pid, every_s
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while True:
            sizes = tree_pss(self._pid)
            if sum(sizes.values()) > self.bytes:
                self.bytes, self.processes = sum(sizes.values()), len(sizes)
            if self._done.wait(self._every_s):
                return
