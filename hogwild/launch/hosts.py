"""Starting one host of several: agreeing with the others on the run, and taking a share of it.

Each host is then an ordinary run over its share, with steps of its own. `rounds` ties them together.
"""

import dataclasses
import logging
import os
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hogwild.cluster import group as groups
from hogwild.cluster.exchange import Link
from hogwild.cluster.hosts import TORCHRUN, Host
from hogwild.cluster.newest import folder_of, spread_newest
from hogwild.cluster.shares import share_out
from hogwild.config import Config, combine, flatten, validate
from hogwild.errors import InputError
from hogwild.launch import build, memory, start, tasks
from hogwild.launch.blueprint import Blueprint
from hogwild.launch.children import Children
from hogwild.launch.resume import Earlier
from hogwild.launch.rounds import HostRun, HostSupervisor, own_state
from hogwild.optim.schedule import with_horizon
from hogwild.rank.training import Training
from hogwild.runs.sources import Sources, task_identity
from hogwild.runs.summary import Result
from hogwild.shared import arena
from hogwild.task import Task, overrides

_OWN_KEYS = ("workers", "gpus", "compute.threads", "cache.loaders", "log.")
Load = Callable[[Mapping[str, Any]], tuple[Task, Config, Sources, Earlier | None]]

log = logging.getLogger(__name__)


def train(host: Host, settings: Mapping[str, Any], load: Load, children: Children) -> Result:
    del os.environ[TORCHRUN]  # The task's code is not under torchrun, and may call fit.
    settings = combine(settings)
    where = validate({key: settings.get(key) for key in ("run_dir", "resume")})
    if where.run_dir is None:
        raise InputError("Under torchrun, give --run-dir and --resume, so that a restart finds the run.")
    root = Path(where.run_dir).expanduser()
    with groups.meet(host) as meeting:
        with groups.connect(meeting, host, "start", groups.JOIN_S) as group:
            _require_alike(group, {"resume": where.resume})
            if where.resume:
                spread_newest(root, group)
            task, config, sources, earlier = load(settings | {"run_dir": str(folder_of(root, host.index))})
            if host.count > 1:
                config = tasks.settle(task, config, earlier)
                outcome = earlier and earlier.outcome()
                if all(group.share(outcome is not None)) and outcome:
                    return outcome
                blueprint, whole = _assemble(group, meeting, task, config, sources, earlier)
        if host.count == 1:
            return tasks.train(task, config, sources, earlier, children, owned=True)
        return start.start(
            blueprint, config, earlier, children, partial(HostRun, whole=whole), HostSupervisor
        )


def _require_alike(group: groups.Group, facts: Mapping[str, Any]) -> None:
    first, *others = group.share(facts)
    for index, other in enumerate(others, 1):
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            listed = "".join(f"\n  {key}: {first.get(key)!r} and {other.get(key)!r}" for key in keys[:10])
            raise InputError(f"Hosts 0 and {index} differ:{listed}\nGive all the same config, task and data.")


def _assemble(
    group: groups.Group,
    meeting: groups.Meeting,
    task: Task,
    config: Config,
    sources: Sources,
    earlier: Earlier | None,
) -> tuple[Blueprint, dict[str, Any]]:
    """This host's part of the run, and the facts of the whole."""
    keys = {key: value for key, value in flatten(config.stored()).items() if not key.startswith(_OWN_KEYS)}
    keys["task.name"] = task_identity(keys["task.name"])
    code = {f"the code of {name}": source.digest()[:12] for name, source in sources.modules.items()}
    _require_alike(group, keys | code)
    if not config.workers or config.probe.seeds > 1:
        raise InputError("workers = 0 and probe.seeds work on one host only. Remove them, or run on one.")
    if config.max_steps is not None and config.max_steps < group.host.count:
        raise InputError(f"max_steps = {config.max_steps} is fewer than there are hosts. Raise it.")
    workers = group.share(config.workers)
    host = dataclasses.replace(group.host, first_rank=sum(workers[: group.host.index]))

    prepared = tasks.prepare(task, config, sources, earlier)
    plan = build.plan_work(prepared.train, config)
    whole: dict[str, Any] = {
        "sizes": plan and plan.sizes,
        "ranks": sum(workers),
        "max_steps": config.max_steps,
    }
    prepared.train, prepared.val = share_out(prepared.train, host, config), {} if host.index else prepared.val
    blueprint = build.assemble(prepared, _own_config(config, host), initial=None if earlier else config.init)
    training = blueprint.roles
    assert isinstance(training, Training)
    shapes = {name: f"{list(t.shape)} {t.dtype}" for name, t in training.weights.tensors.items()}
    _require_alike(group, {"training samples": whole["sizes"]} | shapes)

    lengths = group.share([blueprint.total_steps, blueprint.plan and blueprint.plan.epoch_start(1)])
    totals, epochs = zip(*lengths, strict=True)
    whole["total_steps"] = None if None in totals else sum(totals)
    # Shares of whole environments may differ, and the longest must not run past the schedule's end.
    horizon, epoch_steps = (
        None
        if None in each
        else max((steps - 1) * host.count + index + 1 for index, steps in enumerate(each))
        for each in (totals, epochs)
    )
    training.host, training.schedule = host, with_horizon(config.schedule, horizon, epoch_steps)
    blueprint.position["schedule"] = training.schedule.model_dump()
    if earlier is not None:
        earlier.state = own_state(earlier.state, host, whole["sizes"], blueprint.position["sizes"])
        earlier.restore(blueprint)
    training.link = _link(group, meeting, blueprint, overrides(task, "after_update"))
    blueprint.releases.append(vars(task).clear)
    log.info("This is host %d of %d. Together they have %d ranks.", host.index, host.count, sum(workers))
    return blueprint, whole


def _own_config(config: Config, host: Host) -> Config:
    """Counts of steps become counts of this host's steps. Only the first host calls for checkpoints."""
    changes: dict[str, Any] = {"max_steps": config.max_steps and host.share_of(config.max_steps)}
    for table in ("eval", "checkpoint"):
        every = getattr(config, table).every_steps
        changes[f"{table}.every_steps"] = host.share_of(every) if every and not host.index else None
    if host.index:
        changes |= {"checkpoint.every_s": 1e12, "eval.patience": None, "eval.target": None}
    return config.replace(changes)


def _link(
    group: groups.Group, meeting: groups.Meeting, blueprint: Blueprint, frozen_may_change: bool
) -> Link:
    """Gives every host the first one's weights, and a copy of them to measure its changes from."""
    weights = blueprint.roles.weights
    blueprint.memory["agreed weights"] = blueprint.memory["weights"]
    memory.require(blueprint.memory, held_bytes=blueprint.memory["weights"])
    for block in arena.blocks_of(weights.tensors.values()).values():
        if len(set(group.share(zlib.crc32(block.numpy().data)))) > 1:
            group.broadcast(block, 0)
    agreed = arena.Mirror(weights.tensors, partial(arena.shared_storage, "agreed"))
    agreed.refresh()
    flags = {name: arena.template(table[:, 0], torch.bool) for name, table in weights.tables.items()}
    return Link(meeting, agreed.tensors, arena.shared_zeros("touched", flags), frozen_may_change)
