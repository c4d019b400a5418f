"""At which steps evaluations and checkpoints fall due, and which epoch a step is in."""

from hogwild.launch.blueprint import Blueprint
from hogwild.shared import layout as at


class Timetable:
    """Each `next_*` is the first count of finished steps, after the one given, at which it is due."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._config, self._plan, self._control = blueprint.config, blueprint.plan, blueprint.roles.control
        self._evaluates = blueprint.snapshot is not None
        self._total = blueprint.total_steps or at.NEVER

    def _eval_after(self, steps: int) -> int:
        every = self._config.eval
        if self._evaluates and every.every_steps:
            return (steps // every.every_steps + 1) * every.every_steps
        if self._evaluates and every.every_epochs and self._plan is not None:
            return self._plan.epoch_start(
                (self._plan.epoch_of(steps) // every.every_epochs + 1) * every.every_epochs
            )
        return at.NEVER

    def eval_due_at(self, steps: int) -> bool:
        return self._eval_after(steps - 1) == steps

    def next_eval(self, steps: int) -> int:
        return self._before_the_end(self._eval_after(steps))

    def next_checkpoint(self, steps: int) -> int:
        every = self._config.checkpoint.every_steps
        return self._before_the_end((steps // every + 1) * every) if every else at.NEVER

    def _before_the_end(self, steps: int) -> int:
        return steps if steps < self._total else at.NEVER  # The end has its own of both.

    def epoch_of(self, steps: int) -> int:
        """Of the last of these steps. For iterable data: the epoch of the slowest rank, now."""
        if self._plan is not None:
            return max(0, self._plan.epoch_of(steps - 1))
        tallies = [self._control.tally(rank) for rank in range(self._control.ranks_seen)]
        return min((int(tally[at.EPOCH]) for tally in tallies if tally[at.TURNS]), default=0)

    def iterable_round(self) -> int:
        """Rises when an evaluation by epochs is due in data that does not tell how long they are."""
        every = self._config.eval
        if self._plan is None and self._evaluates and every.every_epochs and not every.every_steps:
            return self.epoch_of(0) // every.every_epochs
        return 0
