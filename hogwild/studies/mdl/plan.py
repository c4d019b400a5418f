"""The online code's plan: its settings, its blocks, and the independent trainings that they call for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import ValidationError

from hogwild.config import Count, Natural, Table
from hogwild.errors import InputError, suggest


class Mdl(Table):
    """The [mdl] table of a study's config."""

    given: Natural | None = None
    """The first examples, which cost nothing. Default: as many as the `fpa` folder of `rules` has."""
    block_size: Count | None = None
    """Held-out examples per block. Default: 1, or `given` with `doubling`."""
    doubling: bool = False
    """Make each block twice as long as the one before."""
    seeds: Count = 1
    """How many, counting up from `seed`."""
    rules: str | None = None
    """A folder of FIND's: each rule in it takes a turn as `task.data`."""
    ranks_per_block: Count = 1
    """More than one changes the learner, and its result differs from run to run."""
    keep_checkpoints: bool = False
    """Keep the run folder of each training."""

    @classmethod
    def of(cls, values: Any) -> Self:
        if not isinstance(values, Mapping):
            raise InputError(f"mdl = {values!r} should be a table: set its keys, as in mdl.given=4.")
        for key in values.keys() - cls.model_fields.keys():
            raise InputError(f"Unknown config key 'mdl.{key}'. {suggest(key, cls.model_fields)}")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            expected = problem["msg"].removeprefix("Input ")
            raise InputError(f"mdl.{problem['loc'][0]} = {problem['input']!r} {expected}.") from None


@dataclass(frozen=True)
class Training:
    """One model, trained on all the blocks before `block`, and scored on that one."""

    seed: int
    block: int
    """From 1: block 0 is the given examples."""
    rules: tuple[str, ...]
    """Rules agree on the given examples, so the training for block 1 serves them all."""

    @property
    def name(self) -> str:
        rule = f"-{self.rules[0]}" if self.block > 1 and self.rules[0] else ""
        return f"seed{self.seed}-block{self.block}{rule}"


def block_sizes(examples: int, given: int, block_size: int | None, doubling: bool) -> list[int]:
    """The given examples and then each held-out block, of which the last may be short."""
    if examples <= given:
        raise InputError(
            f"The training data has {examples} examples and {given} are given, so none is held out and there "
            "is nothing to measure. Lower --given, or add examples."
        )
    sizes, left = [given], examples - given
    size = block_size or (max(given, 1) if doubling else 1)
    while left:
        sizes.append(min(size, left))
        left -= sizes[-1]
        size *= 2 if doubling else 1
    return sizes


@dataclass(frozen=True)
class Plan:
    sizes: Sequence[int]
    seeds: range
    rules: tuple[str, ...]
    """Just "" in a study without rules."""
    shuffle: bool
    agreement_only: bool

    def trainings(self) -> Iterator[Training]:
        """Seed by seed, and the longest first, so that the workers finish together."""
        for seed in self.seeds:
            for block in range(1 if self.agreement_only else len(self.sizes) - 1, 1, -1):
                yield from (Training(seed, block, (rule,)) for rule in self.rules)
            yield Training(seed, 1, self.rules)

    def examples(self, training: Training) -> tuple[np.ndarray, np.ndarray]:
        """The examples to train on, and those to score."""
        order = np.arange(sum(self.sizes))
        if self.shuffle:
            # RandomState gives the same numbers under every numpy, as a resumed study needs.
            np.random.RandomState(training.seed).shuffle(order[self.sizes[0] :])
        seen = sum(self.sizes[: training.block])
        return order[:seen], order[seen : seen + self.sizes[training.block]]
