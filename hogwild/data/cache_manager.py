"""Deciding what the env cache holds. It runs in the launcher, so no child's death can corrupt it.

What is wanted follows from the slowest reader of each stream. That only makes the cache fast; what
makes it safe is that a pinned environment is never evicted.
"""

import ctypes
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hogwild.data.cache import CURSOR_BITS, CacheState
from hogwild.data.plan import Plan
from hogwild.data.windows import Window, Windows
from hogwild.shared import futex
from hogwild.shared import layout as at
from hogwild.shared.control import Control

STUCK_S = 10.0
_PUNCH_HOLE = 0x01 | 0x02  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass
class Loader:
    """A loader is told to load, reports the size, holds the arrays until there is room, and writes them."""

    send: Callable[..., None]
    env: int | None = None
    holding: bool = False
    writing: bool = False


class CacheManager:
    def __init__(self, state: CacheState, control: Control, plan: Plan | None) -> None:
        self._state, self._control, self._plan = state, control, plan
        self._sizes, self._offsets, self._resident = state.columns()
        self._offsets[:] = -1
        self.loaders: dict[int, Loader] = {}
        self._loads = self._used_bytes = self._peak_bytes = self._file_end = 0
        self._beats: dict[int, tuple[int, float]] = {}
        self._needs: object = None
        self._sizes_changed = False
        self._missing: deque[int] = deque()
        self._urgent = np.zeros(0, np.int64)
        self._revision = 1
        self._last_wanted = np.zeros(len(self._sizes), np.int64)

    def stats(self) -> dict[str, float]:
        ranks = self._control.slots[: self._control.ranks_seen]
        return {
            "loads": self._loads,
            "hits": int(ranks[:, at.HITS].sum()),
            "misses": int(ranks[:, at.MISSES].sum()),
            "resident_bytes": self._used_bytes,
            "peak_bytes": self._peak_bytes,
            "wait_s": int(ranks[:, at.WAIT_US].sum()) / 1e6,
        }

    # What the loaders report.

    def measured(self, index: int, size_bytes: int) -> None:
        loader = self.loaders[index]
        loader.holding = True
        self._loads += 1
        if not self._sizes[loader.env]:
            self._sizes[loader.env] = size_bytes
            self._sizes_changed = True
            futex.bump(self._control.words, at.CACHE_NEWS)

    def written(self, index: int) -> None:
        self._resident[self.loaders[index].env] = 1
        self.loaders[index] = Loader(self.loaders[index].send)
        futex.bump(self._control.words, at.CACHE_NEWS)

    def lost(self, index: int) -> int | None:
        """Forgets a dead loader, and returns the environment that it had."""
        loader = self.loaders.pop(index, None)
        if loader is not None and loader.env is not None and loader.writing:
            self._free(loader.env)
        self._needs = None
        return None if loader is None else loader.env

    # Decisions.

    def tick(self) -> None:
        windows, cursor = self._windows_in_use(), int(self._control.slots[at.EVALUATOR, at.CURSOR])
        needs = ([(stream, window.lap, window.first) for stream, window in windows], cursor)
        stuck = not self._missing or any(loader.holding for loader in self.loaders.values())
        if needs != self._needs or (self._sizes_changed and stuck):
            self._needs, self._sizes_changed = needs, False
            self._revise(windows, cursor)
        for loader in self.loaders.values():
            if loader.holding:
                self._grant(loader)
        self._assign()

    def _windows_in_use(self) -> list[tuple[int, Window]]:
        """Each stream's earliest window that still has samples to be read, the most pressing first."""
        plan, control = self._plan, self._control
        if plan is None or control.words[at.STOP]:
            return []
        head, unfinished = control.position()
        unfinished = {ticket: rank for ticket, rank in unfinished.items() if not self._is_stuck(rank)}
        earliest: dict[int, tuple[int, int, int]] = {}
        upcoming = [(plan.next_ticket(stream, head), None) for stream in self._state.windows]
        for ticket, rank in [
            *sorted((t, r) for t, r in unfinished.items() if r is not None),
            *sorted(upcoming),
        ]:
            place = plan.locate(ticket)
            cursor = 0 if rank is None else int(control.slots[rank, at.CURSOR])
            position = place.start + (
                cursor % (1 << CURSOR_BITS) if cursor >> CURSOR_BITS == ticket + 1 else 0
            )
            if position < place.stop and ticket < plan.total_steps and place.stream in self._state.windows:
                earliest.setdefault(place.stream, (ticket, place.lap, position))
        return [
            (stream, self._state.windows[stream].find(lap, position, self._sizes))
            for stream, (_, lap, position) in earliest.items()
        ]

    def _is_stuck(self, rank: int | None) -> bool:
        """The others must not wait for such a rank. Should it wake, what it needs is loaded again."""
        if rank is None:
            return False
        beat, now = int(self._control.slots[rank, at.BEAT]), time.monotonic()
        if self._beats.get(rank, (-1, now))[0] != beat:
            self._beats[rank] = beat, now
        return now - self._beats[rank][1] > STUCK_S

    def _revise(self, in_use: list[tuple[int, Window]], cursor: int) -> None:
        state = self._state
        known = self._sizes[self._sizes > 0]
        share_bytes = state.budget_bytes // (2 * len(state.windows) + 1)
        guess = int(known.mean()) if len(known) else share_bytes // max(1, len(self.loaders))
        sizes = np.where(self._sizes > 0, self._sizes, guess)

        def within(envs: np.ndarray, room_bytes: int) -> np.ndarray:
            return envs[: max(1, int(sizes[envs].cumsum().searchsorted(room_bytes, "right")))]

        scored = state.val_order[cursor - 1 :] if cursor else state.val_order[:0]
        urgent, ahead = [scored[:1]], [within(scored, share_bytes)]
        for stream, window in in_use:
            windows = state.windows[stream]
            order = windows.ids[windows.order(window.lap)[0]]
            urgent.append(order[window.first : window.end])
            later = np.concatenate([order[window.end :], self._next_lap(stream, windows, window.lap)])
            ahead.append(within(later, 2 * share_bytes - int(sizes[urgent[-1]].sum())))
        # A size is needed whether or not there is room for the environment.
        unmeasured = np.array([w.unmeasured for _, w in in_use if w.unmeasured is not None], np.int64)
        listed = np.concatenate(urgent + ahead)
        wanted = within(listed[np.sort(np.unique(listed, return_index=True)[1])], state.budget_bytes)

        self._revision += 1
        self._last_wanted[wanted] = self._revision
        self._urgent = np.concatenate([*urgent, unmeasured])
        pressing = np.isin(wanted, self._urgent)
        queue = np.concatenate([wanted[pressing], unmeasured, wanted[~pressing]])
        self._missing = deque(queue[self._resident[queue] == 0].tolist())

    def _next_lap(self, stream: int, windows: Windows, lap: int) -> np.ndarray:
        assert self._plan is not None
        if self._plan.lap_start(stream, lap + 1) >= self._plan.total_steps:
            return windows.ids[:0]
        return windows.ids[windows.order(lap + 1)[0]]

    def _assign(self) -> None:
        loaders = self.loaders
        while self._missing:
            env = self._missing[0]
            if not self._resident[env] and all(loader.env != env for loader in loaders.values()):
                free = [index for index, loader in loaders.items() if loader.env is None]
                if not free and env in self._urgent and all(loader.holding for loader in loaders.values()):
                    # All hold what has no room yet, and a reader waits for something else.
                    free = [
                        i for i, loader in loaders.items() if self._last_wanted[loader.env] < self._revision
                    ]
                if not free:
                    return
                loaders[free[0]] = Loader(loaders[free[0]].send, env)
                loaders[free[0]].send("load", env=env, known_bytes=int(self._sizes[env]))
            self._missing.popleft()

    def _grant(self, loader: Loader) -> None:
        size_bytes = int(self._sizes[loader.env])
        excess = self._used_bytes + size_bytes - self._state.budget_bytes
        if excess > 0 and self._last_wanted[loader.env] == self._revision:
            spare = np.flatnonzero((self._resident != 0) & (self._last_wanted < self._revision))
            for env in spare[self._last_wanted[spare].argsort()]:
                excess -= self._evict(int(env))
                if excess <= 0:
                    break
        if excess > 0:
            return
        if self._offsets[loader.env] < 0:
            self._offsets[loader.env] = self._file_end
            self._file_end += size_bytes
            if self._file_end > os.fstat(self._state.file.fd).st_size:
                os.ftruncate(self._state.file.fd, 2 * self._file_end)  # Readers map it anew when it grows.
        self._used_bytes += size_bytes
        self._peak_bytes = max(self._peak_bytes, self._used_bytes)
        loader.holding, loader.writing = False, True
        loader.send("write", offset=int(self._offsets[loader.env]))

    def _evict(self, env: int) -> int:
        slots = self._control.slots
        self._resident[env] = 0
        futex.memory_barrier()  # A reader pins and then looks; so either it saw that, or this sees its pin.
        if env + 1 in slots[: self._control.ranks_seen, at.PIN] or slots[at.EVALUATOR, at.PIN] == env + 1:
            self._resident[env] = 1
            return 0
        return self._free(env)

    def _free(self, env: int) -> int:
        offset, size_bytes = int(self._offsets[env]), int(self._sizes[env])
        if _libc.fallocate(
            self._state.file.fd, _PUNCH_HOLE, ctypes.c_long(offset), ctypes.c_long(size_bytes)
        ):
            raise OSError(ctypes.get_errno(), "The env cache could not give memory back to the system")
        self._used_bytes -= size_bytes
        return size_bytes
