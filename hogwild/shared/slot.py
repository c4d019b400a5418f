"""One process's place in the control block: claiming steps, passing the gate, and showing signs of life."""

import time
from collections.abc import Callable

from hogwild.shared import atomic, futex
from hogwild.shared import layout as at
from hogwild.shared.control import Control

_WAIT_S = 0.1


class Slot:
    def __init__(self, control: Control, rank: int, call_launcher: Callable[[], None]) -> None:
        self.control, self.rank, self.call_launcher = control, rank, call_launcher
        self.words, self.own = control.words, control.slots[rank]
        self.start = at.SLOTS + rank * at.SLOT_SIZE
        self._remedy = control.remedy_sums[rank]

    def beat(self) -> None:
        self.own[at.BEAT] += 1

    def start_clock(self) -> None:
        if not self.own[at.FIRST_US]:
            self.own[at.FIRST_US] = time.monotonic_ns() // 1000

    def should_stop(self) -> bool:
        return bool(self.words[at.STOP] or self.own[at.LEAVE])

    def claim(self, total: int) -> int | None:
        ticket = at.NONE_LEFT if self.should_stop() else atomic.claim(self.words, self.rank, total)
        return None if ticket == at.NONE_LEFT else ticket

    def enter(self) -> int | None:
        """Waits out any copy of the weights. Returns the updates before this one, or None past the limit."""
        while True:
            news = self.words[at.GATE_NEWS]
            entered = atomic.enter(self.words, self.start)
            if entered != at.CLOSED:
                return None if entered == at.OVER_LIMIT else entered
            self.wait(at.GATE_NEWS, int(news))

    def wait(self, futex_word: int, seen: int) -> None:
        self.call_launcher()
        futex.wait(self.words, futex_word, seen, _WAIT_S)
        self.beat()

    def count_remedy(self, at_once: float, extra_steps: float) -> None:
        """Between `enter` and `commit`, so that a checkpoint's counts agree."""
        sums = self._remedy
        sums[0] += 1
        sums[1] += at_once
        sums[2] += extra_steps

    def commit(
        self, ticket: int, samples: int, skipped: bool, staleness: int, epoch: int = 0, turns: int = 0
    ) -> None:
        now_us = time.monotonic_ns() // 1000
        if atomic.commit(self.words, self.start, ticket, samples, skipped, staleness, epoch, turns, now_us):
            self.call_launcher()
