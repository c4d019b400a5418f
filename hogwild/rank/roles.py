"""What the launcher ships to its processes, whether the run is a Task's or a user's own loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch

from hogwild.cluster.exchange import Link
from hogwild.cluster.hosts import Host
from hogwild.config import Config
from hogwild.metrics.logs import Record, RecordLog
from hogwild.rank.channel import Channel
from hogwild.shared import layout as at
from hogwild.shared.control import Control
from hogwild.shared.slot import Slot
from hogwild.shared.weights import Weights


@dataclass
class Post:
    """Where a process that computes stands in the run."""

    slot: Slot
    device: torch.device
    run_dir: Path
    send: Callable[[Record], object]
    inline: bool = False
    """It is the launcher, the only rank and the evaluator in one."""
    first_rank: int = 0

    @property
    def rank(self) -> int | None:
        """Numbered across all hosts."""
        return None if self.slot.rank == at.EVALUATOR else self.first_rank + self.slot.rank

    def open_log(self) -> RecordLog:
        return RecordLog(self.run_dir, f"train_{self.rank}", self.send)


class Worker(Protocol):
    def train(self) -> None: ...

    def score(self, step: int, epoch: int, final: bool) -> dict[str, float]: ...


@dataclass(kw_only=True)
class Roles(ABC):
    config: Config
    control: Control
    weights: Weights
    snapshot: Weights | None = None
    """The copy that the evaluator scores; None in a run without evaluation."""
    trial: bool = False
    """Only the run's score is wanted: it writes no checkpoint, and the user hears none of its records."""
    host: Host = field(default_factory=Host)
    link: Link | None = None
    """To the other hosts, if there are any."""

    @abstractmethod
    def attach(self, post: Post) -> AbstractContextManager[Worker]:
        """Ties this process's model to the shared weights, or in the evaluator to the snapshot."""

    def weights_for(self, post: Post) -> Weights:
        weights = self.snapshot if post.rank is None else self.weights
        assert weights is not None
        return weights

    def serve_cache(self, index: int, channel: Channel) -> None:
        raise NotImplementedError

    @property
    def listens(self) -> bool:
        """Whether the user wants each merged record."""
        return False

    def listener(self, inline: bool) -> Callable[[Record], object]:
        raise NotImplementedError
