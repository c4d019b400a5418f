"""A run that is ready to start, as the launcher sees it, whether it is a Task's or a user's own loop."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from hogwild.config import Config
from hogwild.data.cache import CacheState
from hogwild.data.plan import Plan
from hogwild.errors import InputError, missing_extra
from hogwild.launch.gpus import find_gpus
from hogwild.launch.placement import allowed_cores
from hogwild.launch.shipping import Shipment
from hogwild.rank.roles import Roles
from hogwild.runs.sources import Sources
from hogwild.runs.weights import load_state_dict
from hogwild.shared import arena, cuda
from hogwild.shared.arena import Tensors
from hogwild.shared.weights import Weights

DEFAULT_WORKERS = 8
PROCESS_BYTES = 50 << 20

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Blueprint:
    roles: Roles
    sources: Sources
    optimizer_state: Tensors
    snapshot: arena.Mirror | None
    memory: dict[str, int]
    """The parts of the peak, in bytes."""
    ship: Callable[[], Shipment]
    releases: list[Callable[[], None]] = field(default_factory=list)
    """Free what the launcher needs no longer once the run is shipped."""
    own_loop: bool = False
    builds_optimizers: bool = False
    """Ranks will use one of torch's, and so import torch._dynamo, which takes as long as torch does."""
    plan: Plan | None = None
    cache: CacheState | None = None
    artifacts: Mapping[str, bytes] = field(default_factory=dict)
    position: dict[str, Any] = field(default_factory=dict)
    """What a checkpoint needs, besides the counts, to tell where in the data and the schedule it is."""
    probe: dict[str, Any] | None = None

    @property
    def config(self) -> Config:
        return self.roles.config

    @property
    def saves(self) -> bool:
        return not self.roles.trial

    @property
    def total_steps(self) -> int | None:
        return self.config.max_steps if self.plan is None else self.plan.total_steps


def fit_to_machine(config: Config) -> Config:
    """Refuses what this machine lacks, and settles the number of ranks."""
    if config.gpus:
        find_gpus(config.gpus)
        cuda.require_support()
    if config.log.tensorboard and find_spec("tensorboardX") is None:
        raise missing_extra("log.tensorboard", "tensorboard")
    if config.workers is None:
        cores = len(allowed_cores()) // config.compute.threads
        return config.replace({"workers": max(1, len(config.gpus), min(DEFAULT_WORKERS, cores))})
    if unused := config.gpus[max(1, config.workers) :]:
        log.warning(
            "There are fewer workers than GPUs, so GPU %s will stay idle.", ", ".join(map(str, unused))
        )
    return config


def own_device(config: Config) -> torch.device:
    """For a process that computes by itself: the first of the run's GPUs, made current, or the CPU."""
    return cuda.select(find_gpus(config.gpus)[0].uuid if config.gpus else None)


def take_snapshot(weights: Weights) -> tuple[arena.Mirror, Weights]:
    """Room for the evaluator's copy. It takes memory only once it is filled."""
    mirror = arena.Mirror(weights.tensors, partial(arena.shared_storage, "snapshot"))
    return mirror, weights.over(mirror.tensors)


def load_initial(model: nn.Module, path: str) -> None:
    """Loads the weights that match by key and shape, and lists the rest."""
    own, given = model.state_dict(), load_state_dict(path)
    reshaped = [key for key, tensor in given.items() if key in own and own[key].shape != tensor.shape]
    fitting = {key: tensor for key, tensor in given.items() if key not in reshaped}
    missing, unused = model.load_state_dict(fitting, strict=False)
    if all(key in missing or key.endswith("num_batches_tracked") for key in own):  # torch fills that one in.
        raise InputError(
            f"Nothing in {path} fits the model: it has {_listed(list(given))}, and the model has "
            f"{_listed(list(own))}. Check the task and its options."
        )
    log.info("Loaded %d of %d tensors from %s.", len(own) - len(missing), len(own), path)
    absent = [key for key in missing if key not in reshaped]
    for keys, what in (
        (absent, "Not in it"),
        (reshaped, "Of another shape in it"),
        (unused, "Not in the model"),
    ):
        if keys:
            log.warning("init %s: %s: %s.", path, what, ", ".join(keys))


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (" and more" if len(keys) > 3 else "")
