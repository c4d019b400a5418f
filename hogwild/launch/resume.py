"""Carrying on an earlier run: which changes that allows, and putting its checkpoint back."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hogwild.config import Config, combine, flatten, validate, without_replaced_limits
from hogwild.errors import InputError
from hogwild.launch.blueprint import Blueprint
from hogwild.launch.keeper import ENV_SIZES
from hogwild.metrics import logs
from hogwild.rank.training import Training
from hogwild.runs import checkpoints, folder, live
from hogwild.runs.checkpoints import Checkpoint
from hogwild.runs.sources import Sources, task_identity
from hogwild.runs.summary import Result
from hogwild.shared.arena import Tensors

_LIMITS = ("epochs", "max_steps", "eval.patience", "eval.target")
_FREE = (
    *_LIMITS,
    *("workers", "gpus", "compute.threads", "cache.loaders"),
    *("log", "checkpoint", "cluster", "max_restarts", "restart_window_s", "hang_timeout_s"),
)

log = logging.getLogger(__name__)


def _covers(names: tuple[str, ...] | list[str], key: str) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


@dataclass
class Earlier:
    """A run folder with a checkpoint to resume from."""

    run_dir: Path
    stored: dict[str, Any]
    summary: Result | None
    checkpoint: Checkpoint
    damaged: list[tuple[Path, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.state = self.checkpoint.state
        """On one host of several, its own part of the checkpoint's."""
        self._changed: set[str]
        """The keys in which the new config differs. `require_same` comes first, and finds them."""

    def sources(self) -> Sources:
        return Sources.load(self.run_dir / "code")

    def _changes(self, config: Config, task_defaults: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        # Keys that a later version has added, to the config or to the task, were at their defaults.
        old = flatten(combine({"task": task_defaults}, validate(self.stored).stored()))
        new = flatten(combine({"task": task_defaults}, config.stored()))
        for values in (old, new):  # A task's file may have moved.
            values["task.name"] = task_identity(values.get("task.name", ""))
        return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}

    def require_same(self, config: Config, task_defaults: Mapping[str, Any]) -> None:
        changes = self._changes(config, task_defaults)
        self._changed = set(changes)
        if refused := [key for key in changes if not _covers([*_FREE, *config.allow_change], key)]:
            listed = "".join(f"\n  {key}: {changes[key][0]!r} -> {changes[key][1]!r}" for key in refused)
            flags = " ".join(f"--allow-change {key}" for key in refused)
            raise InputError(
                f"This differs from the run in {self.run_dir}:{listed}\nUndo that, or add {flags}"
            )

    def require_same_code(self, sources: Sources, config: Config) -> None:
        if "code" not in config.allow_change and (files := self.sources().differences(sources)):
            raise InputError(
                f"The code has changed since the run in {self.run_dir} began: {', '.join(files)}. "
                "Undo that, or give allow_change=['code']."
            )

    def outcome(self) -> Result | None:
        """How the run ended, if it has finished and nothing gives it more to do."""
        if self.summary is None or self.summary.status != "finished" or self.damaged:
            return None
        if self._changed.intersection(_LIMITS):
            return None
        log.info("The run in %s has finished already. Raise its limits to train it further.", self.run_dir)
        return self.summary

    def restore(self, blueprint: Blueprint) -> None:
        """Fills the arena and the control block. It changes nothing on disk."""
        state, config = self.state, blueprint.config
        if state["own_loop"] != blueprint.own_loop:
            raise InputError(
                f"The run in {self.run_dir} was made by {'spawn' if state['own_loop'] else 'a Task'}."
            )
        if state["sizes"] != blueprint.position.get("sizes") and "data" not in config.allow_change:
            raise InputError(
                f"The training data had {state['sizes']} samples, and now has {blueprint.position['sizes']}. "
                "Undo that, or add --allow-change data, which starts the current epoch again."
            )
        self._load("weights", blueprint.roles.weights.tensors, exactly=True)
        if self._changed & {"optimizer", "sparse.optimizer"}:
            log.warning("The optimiser is another one, so its state starts afresh.")
        else:
            self._load("optimizer", blueprint.optimizer_state, exactly=False)
        if isinstance(blueprint.roles, Training):
            state = self._restore_position(blueprint, blueprint.roles)
        blueprint.roles.control.restore(state, max(1, config.workers or 0))

    def _load(self, part: str, tensors: Tensors, *, exactly: bool) -> None:
        with self.checkpoint.open(part) as file:
            saved = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            odd = [name for name, tensor in tensors.items() if saved.get(name) != tensor.shape]
            if exactly and (odd := odd or sorted(saved.keys() - tensors.keys())):
                raise InputError(
                    f"The model does not fit the checkpoint {self.checkpoint.path}: they differ in {odd[0]}. "
                    f"To take over the weights that do fit, start a new run with --init {self.run_dir}."
                )
            if odd:
                log.warning(
                    "The checkpoint lacks the optimiser's %s, which starts afresh.", ", ".join(odd[:5])
                )
            for name in tensors.keys() - set(odd):
                tensors[name].copy_(file.get_tensor(name))

    def _restore_position(self, blueprint: Blueprint, training: Training) -> dict[str, Any]:
        state, config, plan = self.state, blueprint.config, blueprint.plan
        horizon = {
            key: state["schedule"][key]
            for key in ("total_steps", "step_size")
            if getattr(config.schedule, key) is None and state["schedule"][key] is not None
        }
        training.schedule = training.schedule.model_copy(update=horizon)
        blueprint.position["schedule"] = training.schedule.model_dump()
        horizon_steps, ends_at = training.schedule.total_steps, training.schedule.final_scale
        if config.schedule.kind in ("linear", "cosine") and (blueprint.total_steps or 0) > (
            horizon_steps or 0
        ):
            log.warning(
                "The schedule keeps its horizon, so past step %d the rate is %g times lr. "
                "To stretch it, set schedule.total_steps, and allow that change.",
                horizon_steps,
                ends_at,
            )
        if plan is None:
            return state
        envs_may_differ = blueprint.cache is not None and "data" in config.allow_change
        if state["order"] == blueprint.position["order"] and not envs_may_differ:
            plan.shift = state["shift"]
            if blueprint.cache is not None and "hosts" not in self.checkpoint.state:
                with self.checkpoint.open("optimizer") as file:
                    saved, sizes = file.get_tensor(ENV_SIZES).numpy(), blueprint.cache.columns()[0]
                sizes[:] = saved if len(saved) == len(sizes) else 0
            return state
        log.warning("The order of the data has changed, so epoch %d starts again.", state["epoch"])
        plan.shift = plan.epoch_start(state["epoch"]) - state["steps"]
        return state | {"next_step": state["steps"], "unfinished_steps": []}

    def rewind(self) -> None:
        """Takes the folder, which the caller now holds, back to the checkpoint."""
        expected = [path for path, _ in self.damaged] or [self.checkpoint.path]
        if checkpoints.listed(self.run_dir, "last")[:1] != expected[:1]:
            raise live.in_use(self.run_dir)
        for path, problem in self.damaged:
            log.warning("A checkpoint is damaged: %s", problem)
            checkpoints.set_aside(path)
        state = self.checkpoint.state
        hosts = state.get("hosts", [state])

        def keep(record: logs.Record) -> bool:
            step = record["step"]
            if record["time"] < state["launched_at"]:  # That launch has rewound these already.
                return True
            if record["kind"] != "train":
                return record["kind"] != "eval" or step <= state["steps"]
            if state["own_loop"]:
                return bool(step <= state["updates_begun"])
            ticket, index = divmod(step - 1, len(hosts))
            return ticket < hosts[index]["next_step"] and ticket not in hosts[index]["unfinished_steps"]

        logs.rewind(self.run_dir, keep)


def find(given: Mapping[str, Any]) -> tuple[dict[str, Any], Earlier | None]:
    """The settings on top of those stored in the folder that they resume, and the run that it holds."""
    settings = combine(given)
    where = validate({key: settings.get(key) for key in ("run_dir", "resume")})
    if where.run_dir is None:
        return settings, None
    run_dir = Path(where.run_dir).expanduser()
    folder.require_idle(run_dir)
    folder.require_free(run_dir, resume=where.resume)
    names_task = "task.name" in flatten(settings)
    if not folder.has_checkpoint(run_dir) and (names_task or not (run_dir / "config.toml").exists()):
        return settings, None
    stored, damaged = folder.read_config(run_dir), []
    kept = {key: value for key, value in stored.items() if key != "gpus"}
    settings = combine(without_replaced_limits(kept, settings), settings)
    checkpoint = checkpoints.newest(run_dir, "last", lambda path, problem: damaged.append((path, problem)))
    if checkpoint is None:
        return settings, None
    return settings, Earlier(run_dir, stored, folder.readable_summary(run_dir), checkpoint, damaged)
