"""What the ranks of a chaos run tell the process that kills them.

Each successor imports this before its first step, so it imports none of the harness.
"""

import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np


class Notes:
    """Two files in a folder: each process's first step; and the step that some rank has just finished,
    beside the step at which the next fault is due."""

    def __init__(self, folder: Path) -> None:
        self._first_steps = folder / "first_steps.jsonl"
        with (folder / "step").open("ab") as file:
            file.truncate(16)
        self._step = np.memmap(folder / "step", np.int64, "r+").view(np.ndarray)
        self._stepped = False

    @property
    def step(self) -> int:
        return int(self._step[0])

    def expect_fault(self, step: int | None) -> None:
        self._step[1] = 0 if step is None else step + 1

    @property
    def fault_overdue(self) -> bool:
        return bool(0 < self._step[1] <= self._step[0] + 1)

    def finished(self, rank: int, step: int) -> None:
        self._step[0] = step
        if not self._stepped:
            self._stepped = True
            with self._first_steps.open("a") as file:
                file.write(json.dumps({"time": time.time(), "rank": rank, "pid": os.getpid()}) + "\n")

    def first_step_after(self, moment: float, rank: int | None = None, not_pid: int = 0) -> float | None:
        """When the first new process of that rank, or of any, finished its first step."""
        notes = (note for note in self._read() if note["pid"] != not_pid)
        times = [note["time"] for note in notes if note["time"] > moment and rank in (None, note["rank"])]
        return min(times, default=None)

    def newest_pids(self) -> dict[int, int]:
        return {note["rank"]: note["pid"] for note in self._read()}

    def _read(self) -> list[dict[str, Any]]:
        lines = self._first_steps.read_bytes().split(b"\n")[:-1] if self._first_steps.exists() else []
        return [json.loads(line) for line in lines]
