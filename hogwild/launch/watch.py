"""Telling which processes have hung."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from hogwild.config import Config
from hogwild.launch.children import FORK_SERVER, Child

DEFAULT_TIMEOUT_S = 600.0
_START_S = 60.0
"""The least that a process gets for its first sign of life, however short the timeout."""
_FORK_S = 300.0  # A first start compiles the kernels.
_EXIT_S = 60.0


@dataclass
class _Sighting:
    progress: object
    began: bool = False
    silent_s: float = 0.0


class Watch:
    def __init__(self, config: Config, own_loop: bool) -> None:
        given = config.hang_timeout_s
        helpers = DEFAULT_TIMEOUT_S if given is None else given
        workers = 0.0 if given is None and own_loop else helpers
        self._timeouts = {"rank": workers, "evaluator": workers} | dict.fromkeys(
            ("loader", "collector", "exchanger"), helpers
        )
        self._seen: WeakKeyDictionary[Child, _Sighting] = WeakKeyDictionary()
        self._looked_at, self._hurried = time.monotonic(), False

    def hurry(self, timeout_s: float) -> None:
        """For the end of the run, when only an answer is awaited."""
        self._timeouts, self._hurried = dict.fromkeys(self._timeouts, timeout_s), True
        for sighting in self._seen.values():
            sighting.silent_s = 0.0

    def expect(self, child: Child, progress: int | None) -> None:
        self._seen[child] = _Sighting(progress)

    def began(self, child: Child) -> bool:
        return child in self._seen and self._seen[child].began

    def overdue(
        self, children: Sequence[Child], progress_of: Callable[[Child], int | None]
    ) -> Iterator[tuple[Child, str]]:
        now = time.monotonic()
        # Time for which the launcher itself stood still, suspended with its job say, counts against no one.
        passed_s, self._looked_at = min(1.0, now - self._looked_at), now
        unborn = sum(child.pid is None for child in children)
        for child in children:
            if child.role == FORK_SERVER:
                progress, timeout_s = unborn or None, _FORK_S
            else:
                progress, timeout_s = progress_of(child), self._timeouts[child.role]
            seen = self._seen.setdefault(child, _Sighting(progress))
            if progress != seen.progress:
                seen.began |= None not in (progress, seen.progress)
                seen.progress, seen.silent_s = progress, 0.0
            elif child.pid is not None and (
                progress is not None or (self._hurried and child.role != FORK_SERVER)
            ):
                seen.silent_s += passed_s
            if child.done:
                timeout_s = _EXIT_S
            elif timeout_s and not seen.began and not self._hurried:
                timeout_s = max(timeout_s, _START_S)
            if timeout_s and seen.silent_s > timeout_s and not child.killed_for:
                yield child, f"making no progress in {timeout_s:g} s (hang_timeout_s)"
