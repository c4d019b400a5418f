"""Interleaved rounds, and the medians and spreads that sum them up."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


def interleave(contenders: Sequence[T], rounds: int | Iterable[int]) -> Iterator[tuple[int, T]]:
    """Each contender once a round. Who starts moves on each round, so that drift favours nobody."""
    for number in range(rounds) if isinstance(rounds, int) else rounds:
        for turn in range(len(contenders)):
            yield number, contenders[(number + turn) % len(contenders)]


class Spread(NamedTuple):
    """A median and its range. `f"{spread:.2f}"` gives "1.20 (1.10 to 1.35)"."""

    median: float
    low: float
    high: float
    size: int

    def __format__(self, spec: str) -> str:
        if self.size == 1:
            return f"{self.median:{spec}}"
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def spread(values: Iterable[float]) -> Spread:
    ordered = sorted(values)
    return Spread(statistics.median(ordered), ordered[0], ordered[-1], len(ordered))


def ratio(above: Mapping[int, float], below: Mapping[int, float]) -> Spread | None:
    """The ratios of two contenders' figures, by round, over the rounds that both finished."""
    shared = above.keys() & below.keys()
    return spread(above[number] / below[number] for number in shared) if shared else None
