"""From a Task to a run that is ready to start: its data checked, and its model in the arena."""

import logging
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from hogwild.config import Config, Schedule
from hogwild.data.cache import plan_cache
from hogwild.data.envs import EnvDataset
from hogwild.data.plan import Plan, turn_order
from hogwild.data.seeds import derive_seed, seed_everything
from hogwild.data.streams import Streams, as_streams, is_iterable, lengths_of
from hogwild.errors import InputError
from hogwild.launch import advice, memory
from hogwild.launch.blueprint import PROCESS_BYTES, Blueprint, load_initial, take_snapshot
from hogwild.launch.shipping import Shipment
from hogwild.optim.groups import plan_groups
from hogwild.optim.schedule import with_horizon
from hogwild.optim.state import Group, allocate_state, state_templates
from hogwild.rank.local import outer_group
from hogwild.rank.training import Training, uses_replica
from hogwild.runs.folder import check_artifacts
from hogwild.runs.sources import Sources
from hogwild.shared import arena
from hogwild.shared.control import Control
from hogwild.shared.weights import HALF_TYPES, require_shareable, share, sparse_modules
from hogwild.task import Context, Task, overrides

UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError, NotImplementedError)
Planned = list[tuple[Group, dict[str, Tensor]]]

log = logging.getLogger(__name__)


@dataclass
class Prepared:
    task: Task
    sources: Sources
    train: Streams
    val: Streams


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """A file that is not there, or more than fits in memory, is bad input and not a crash."""
    try:
        with memory.allocations_limited(what):
            yield
    except FileNotFoundError as error:
        raise InputError(f"{what} did not find a file: {error}. Check the task's paths.") from error


def begin(task: Task, config: Config, artifacts: Mapping[str, bytes]) -> None:
    if not isinstance(task.context, Context):
        raise InputError(f"{type(task).__name__} has a 'context' of its own, which Task needs. Rename yours.")
    task.context = Context(config=config, artifacts=dict(artifacts))
    seed_everything(derive_seed(config.seed, "prepare"))
    with users_code("prepare()"):
        task.prepare()


def load_data(task: Task, method: str) -> Streams:
    seed_everything(derive_seed(task.context.config.seed, method))
    with users_code(f"{method}()"):
        data = getattr(task, method)()
    return {} if data is None and method == "val_data" else as_streams(data, method)


def build_model(task: Task, seed: int) -> nn.Module:
    seed_everything(seed)
    with users_code("build_model()"):
        model = task.build_model()
    if not isinstance(model, nn.Module):
        raise InputError(f"build_model() returned a {type(model).__name__}. Return an nn.Module.")
    require_shareable(model)
    return model


def prepare(task: Task, config: Config, sources: Sources, artifacts: Mapping[str, bytes]) -> Prepared:
    if not overrides(task, "step"):
        task.step(None, None)  # Says what is missing.
    advice.on_task(task)
    advice.on_schedule(task, config.schedule)
    begin(task, config, artifacts)
    advice.on_init(task, artifacts)
    prepared = Prepared(task, sources, load_data(task, "train_data"), load_data(task, "val_data"))
    needs = {"eval.patience": config.eval.patience, "eval.target": config.eval.target}
    needs["schedule.kind = 'plateau'"] = config.schedule.kind == "plateau" or None
    for key, value in needs.items():
        if value is not None and not prepared.val:
            raise InputError(
                f"{key} needs evaluations, and the task has no val_data(). Add it, or drop the key."
            )
    return prepared


def plan_work(train: Streams, config: Config) -> Plan | None:
    if not any(map(is_iterable, train.values())):
        for data in train.values() if config.data.group_by_length else ():
            lengths_of(data)
        return Plan(list(train), [len(data) for data in train.values()], config)
    turn_order(list(train), config)
    if config.data.group_by_length or any(isinstance(data, EnvDataset) for data in train.values()):
        raise InputError("Iterable data cannot be grouped by length, or take turns with an EnvDataset.")
    return None


def schedule_for(config: Config, plan: Plan | None) -> Schedule:
    if plan is None:
        return with_horizon(config.schedule, config.max_steps, None)
    return with_horizon(config.schedule, plan.total_steps, plan.epoch_start(1))


def assemble(prepared: Prepared, config: Config, *, initial: str | None) -> Blueprint:
    task, train, val = prepared.task, dict(prepared.train), dict(prepared.val)
    task.context.config = config
    plan = plan_work(train, config)
    schedule = schedule_for(config, plan)
    model = build_model(task, config.seed)
    if initial is not None:
        load_initial(model, initial)
    check_artifacts(task.context.artifacts)
    planned = plan_groups(config, model, task.param_groups(model))
    advice.on_model(model, [group for group, _ in planned], plan, config)
    local_groups: list[Group] = []
    if config.sync.local_steps > 1:
        local_groups, planned = _with_local_steps(model, planned)
    cache = plan_cache(train, val, config)
    parts = _peak_memory(model, planned, config, evaluates=bool(val), cached=cache is not None)
    memory.require(parts, held_bytes=parts["weights"])

    weights = share(model, channels_last=config.compute.channels_last)
    if name := arena.first_not_finite(weights.dense | weights.tables):
        raise InputError(f"{name} holds NaN or infinity before any training. Check how it is initialised.")
    for group, parameters in planned:
        allocate_state(group, parameters)
    groups = [group for group, _ in planned]
    mirror, snapshot = take_snapshot(weights) if val else (None, None)
    training = Training(
        config=config,
        control=Control(),
        weights=weights,
        snapshot=snapshot,
        task=task,
        model=model,
        groups=groups,
        local_groups=local_groups,
        train=train,
        val=val,
        plan=plan,
        schedule=schedule,
        cache=cache,
    )
    states = {name: state for group in groups for name, state in group.state.items()}
    return Blueprint(
        roles=training,
        sources=prepared.sources,
        optimizer_state={f"{name}/{key}": t for name, state in states.items() for key, t in state.items()},
        snapshot=mirror,
        memory=parts,
        ship=partial(_ship, training, prepared.sources),
        releases=[training.drop_data],
        builds_optimizers=bool(local_groups or config.compute.compile or any(g.stock for g in groups)),
        plan=plan,
        cache=cache[1] if cache else None,
        artifacts=dict(task.context.artifacts),
        position={"schedule": schedule.model_dump(), "sizes": plan and plan.sizes, "order": _order(training)},
    )


def _order(training: Training) -> list[Any] | None:
    """Equal for two runs in which each ticket stands for the same samples."""
    config, plan = training.config, training.plan
    if plan is None:
        return None
    limits = [windows.limit_bytes for windows in training.cache[1].windows.values()] if training.cache else []
    grouping = config.batch_size if config.data.group_by_length else 0
    return [*plan.shape, limits, config.seed, config.data.shuffle, grouping]


def _with_local_steps(model: nn.Module, planned: Planned) -> tuple[list[Group], Planned]:
    trained = {name: parameter for _, parameters in planned for name, parameter in parameters.items()}
    tables = [name for name, module in sparse_modules(model).items() if module.weight.requires_grad]
    narrow = [name for name, parameter in trained.items() if parameter.dtype in HALF_TYPES]
    if tables or narrow:
        raise InputError(
            f"sync.local_steps needs a private float32 copy of all that is trained, and "
            f"{(tables or narrow)[0]} is {'a sparse table' if tables else '16-bit'}. "
            "Use optim.accumulate to push less often."
        )
    for group, parameters in planned:
        group.state = {name: {} for name in parameters}
    return [group for group, _ in planned], [(outer_group(), trained)]


def _peak_memory(
    model: nn.Module, planned: Planned, config: Config, *, evaluates: bool, cached: bool
) -> dict[str, int]:
    def master_bytes(tensor: Tensor) -> int:
        return tensor.nbytes * (2 if tensor.requires_grad and tensor.dtype in HALF_TYPES else 1)

    tables = {id(module.weight) for module in sparse_modules(model).values()}
    dense = [parameter for parameter in model.parameters() if id(parameter) not in tables]
    weights = sum(map(master_bytes, [*model.parameters(), *model.buffers()]))
    state = sum(arena.size_of(state_templates(group, members).values()) for group, members in planned)
    trained = sum(master_bytes(parameter) for parameter in dense if parameter.requires_grad)
    per_rank = PROCESS_BYTES + trained
    if not config.gpus and uses_replica(config, any(p.dtype in HALF_TYPES for p in dense if p.requires_grad)):
        per_rank += trained + arena.size_of(dense)
    return {
        "weights": weights,
        "optimiser": state,
        "snapshot": weights if evaluates else 0,
        "checkpoint copy": weights + state,
        "env cache": config.cache.size_bytes if cached else 0,
        "ranks before activations": per_rank * max(1, config.workers or 0),
    }


def _ship(training: Training, sources: Sources) -> Shipment:
    task = training.task
    arguments, task._arguments = task._arguments, ((), {})  # What the task has not kept, no rank needs.
    try:
        return _pickle(training, sources)
    finally:
        task._arguments = arguments


def _pickle(training: Training, sources: Sources) -> Shipment:
    try:
        return Shipment(training, sources)
    except UNPICKLABLE as whole:
        parts = {"train_data()'s result": training.train, "val_data()'s result": training.val}
        for what, part in (parts | {f"The task {type(training.task).__name__}": training.task}).items():
            try:
                Shipment(part, sources)
            except UNPICKLABLE as error:
                raise InputError(
                    f"{what} cannot be sent to the ranks: {error}. Keep paths in it, and open files and "
                    "connections in setup(), which runs in each process."
                ) from error
        log.warning(
            "The model cannot be pickled (%s), so each process will call build_model() itself.", whole
        )
    training.model = None
    return Shipment(training, sources)
