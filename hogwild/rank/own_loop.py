"""What a loop of the user's own can ask of its run: `should_stop`, `log`, `global_step` and `counter`."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hogwild.errors import InputError
from hogwild.shared import atomic
from hogwild.shared import layout as at
from hogwild.shared.control import counter_line
from hogwild.shared.slot import Slot


@dataclass
class Member:
    """This process, as a part of a run."""

    slot: Slot
    log: Callable[[Mapping[str, Any]], None] | None
    asked_to_stop: bool = False
    """Whether the loop has ever called `should_stop`."""


_joined: list[Member] = []  # A rank of `spawn` may itself call `fit`.


@contextmanager
def joined(slot: Slot, log: Callable[[Mapping[str, Any]], None] | None = None) -> Iterator[Member]:
    _joined.append(Member(slot, log))
    try:
        yield _joined[-1]
    finally:
        _joined.pop()


def _member(name: str) -> Member:
    if not _joined:
        raise InputError(f"hogwild.{name} works only in a run. Call it from the function given to spawn().")
    return _joined[-1]


def should_stop() -> bool:
    """True once the run has reached its limit or been told to stop. It also shows that this rank is alive."""
    member = _member("should_stop()")
    member.asked_to_stop, slot = True, member.slot
    slot.beat()
    return slot.should_stop() or bool(slot.words[at.ENTERED] >= slot.words[at.LIMIT])


def global_step() -> int:
    """The updates that all ranks have made, across resumes."""
    return _member("global_step()").slot.control.entered


def log(**values: Any) -> None:
    """Reports numbers or one-element tensors, which are averaged into this rank's records.

    `samples=n` is not averaged: it adds to the run's count of samples.
    """
    member = _member("log()")
    if member.log is None:
        raise InputError("hogwild.log() is for the ranks of spawn(). Return these values in a dict instead.")
    member.log(values)


class Counter:
    """An integer that all ranks share, and that checkpoints keep."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not 0 < len(name.encode()) <= at.COUNTER_NAME_BYTES or "\0" in name:
            raise InputError(
                f"{name!r} cannot name a counter. Use 1 to {at.COUNTER_NAME_BYTES} bytes of text."
            )
        self.name, self._line = name, counter_line(name)

    def add(self, amount: int = 1) -> int:
        """Adds atomically, and returns the new value."""
        words = _member("counter()").slot.words
        index = atomic.find_counter(words, self._line[0])
        if index == at.NONE_LEFT:
            raise InputError(f"{self.name!r} is one counter too many. A run has at most {at.COUNTER_COUNT}.")
        if not words[index + 2]:
            words[index + 2 : index + at.LINE] = self._line[2:]  # Every rank would write the same name.
        return atomic.add(words, index + 1, operator.index(amount))

    @property
    def value(self) -> int:
        return self.add(0)

    def __int__(self) -> int:
        return self.value

    def __repr__(self) -> str:
        return f"hogwild.counter({self.name!r})"


def counter(name: str) -> Counter:
    """The run's counter of that name, which starts at 0."""
    return Counter(name)
