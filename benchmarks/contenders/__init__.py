"""Who is compared. Each contender is a process that writes its ranks' logs as a run folder has them, so
that one piece of code measures them all."""

from collections.abc import Mapping
from typing import Any

from benchmarks.contenders.peer import Peer
from benchmarks.frame import Launch

OURS = "hogwild"
CEILING = "ceiling"
LABELS = {
    OURS: "hogwild",
    "eqa-loop": "EmbodiedQA's loop",
    "stock": "mnist_hogwild",
    "fused": "mnist_hogwild, fused",
    "ddp": "DDP",
    "one-process": "one process",
    CEILING: "ceiling",
    "surprise": "scikit-surprise",
}
PEERS = ["eqa-loop", "stock", "fused", "ddp", "one-process"]
"""Those that train any task with PyTorch."""

Started = Launch | Peer


def start(
    contender: str,
    settings: Mapping[str, Any],
    cold: bool = False,
    environment: Mapping[str, str] | None = None,
) -> Started:
    """A peer is forked from a process that has imported torch, unless it is to start `cold`.
    `environment` is for the launcher alone."""
    return Launch(settings, None, environment) if contender == OURS else Peer(contender, settings, cold)
