"""What is done about staleness: a stale gradient is applied a little at once, and the rest slowly.

Along a sharp direction of the loss, a late correction overshoots, and the weights swing. Lowering
the rate would stop that, but also slow the flat directions, where lateness does no harm. So the
total effect of a gradient is kept, and only its timing changes: the part applied at once is small
enough to damp the swing, and the rest goes through a momentum too slow to feed it.
"""

import math
from typing import NamedTuple

import numpy as np

WINDOW_STEPS = 100
_AT_ONCE = 0.5
_STEPS_PER_STALENESS = 20.0
_HARMLESS = 1.0  # That of two ranks. There the lag of a longer momentum does more harm than the staleness.
_OUTLIER = 16.0
_NEGLIGIBLE = 1e-3


class Spread(NamedTuple):
    """How one dense update departs from its optimiser's momentum. The default is not at all."""

    at_once: float = 0.0
    """The share of the update that is this gradient itself, in place of the momentum."""
    extra_steps: float = 0.0
    """Added to the steps that the momentum averages over, 1 / (1 - beta)."""


UNCHANGED = Spread()


class Gauge:
    """The usual staleness of late, over all ranks, in two shared floats.

    The momentum is shared, so ranks must agree on its length, or a slow rank's gradients would count
    for less. They write here without a lock: a lost write is one sample fewer in a running mean.
    """

    def __init__(self, cells: np.ndarray) -> None:
        self._cells = cells

    @property
    def usual(self) -> float:
        return float(self._cells.item(0))

    def add(self, staleness: float) -> float:
        """Takes one step's staleness, and returns the usual one."""
        usual: float
        usual, count = self._cells.tolist()
        count = min(count + 1, WINDOW_STEPS)
        # A rank that was stopped for a minute says nothing about the others.
        usual += (min(staleness, _OUTLIER * (1 + usual)) - usual) / count
        if usual < _NEGLIGIBLE:  # A run that has shrunk to one rank gets its optimiser back exactly.
            usual = 0.0
        self._cells[0], self._cells[1] = usual, count
        return usual


def spread(staleness: float, usual: float) -> Spread:
    """For a gradient of that staleness."""
    if (excess := usual - _HARMLESS) <= 0:
        return UNCHANGED
    return Spread(_AT_ONCE * excess / usual / math.sqrt(1 + staleness), _STEPS_PER_STALENESS * excess)


def local_share(usual: float) -> float:
    """How much to push of the change from local steps. Ranks that overlap make much the same one."""
    return 1 / (1 + usual)
