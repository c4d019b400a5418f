"""Training a Task, or only checking it: the steps that `fit` and `hogwild-launch` have in common."""

import logging
from pathlib import Path

from hogwild.config import Config
from hogwild.launch import build, options, probe, start
from hogwild.launch.blueprint import Blueprint, fit_to_machine
from hogwild.launch.children import Children
from hogwild.launch.resume import Earlier
from hogwild.runs import folder
from hogwild.runs.sources import Sources
from hogwild.runs.summary import Result
from hogwild.task import Task

log = logging.getLogger(__name__)


def train(
    task: Task, config: Config, sources: Sources, earlier: Earlier | None, children: Children, *, owned: bool
) -> Result:
    """An `owned` task is emptied once it has been shipped, so that the launcher keeps no copy of its data."""
    config = settle(task, config, earlier)
    if earlier is not None and (result := earlier.outcome()):
        return result
    prepared, chosen = prepare(task, config, sources, earlier), None
    if earlier is not None:
        chosen = earlier.checkpoint.state["probe"]
    elif config.probe.seeds > 1:
        try:
            chosen = probe.choose_seed(prepared, config, children)
        except probe.ProbeStopped as stopped:
            return Result(Path(config.run_dir or "runs"), "stopped", stopped.signal_name)
    blueprint = _assemble(prepared, config.replace({"seed": chosen["seed"]}) if chosen else config, earlier)
    blueprint.probe = chosen
    del prepared
    if owned:
        blueprint.releases.append(vars(task).clear)
    return start.start(blueprint, config, earlier, children)


def check(task: Task, config: Config, sources: Sources, earlier: Earlier | None, *, ranked: bool) -> Config:
    """Does all that comes before the first step, and writes nothing."""
    settled = settle(task, config, earlier)
    prepared = prepare(task, settled, sources, earlier)
    if ranked and not prepared.val:
        log.warning("The task has no val_data(), so these runs will have no scores to be ranked by.")
    if config.probe.seeds > 1:
        probe.trial_config(prepared, settled)
    blueprint = _assemble(prepared, settled, earlier)
    start.ship(blueprint)
    log.info("The check passed. This would train %s", start.describe(blueprint))
    return config


def settle(task: Task, config: Config, earlier: Earlier | None) -> Config:
    config = fit_to_machine(config)
    if earlier is not None:
        earlier.require_same(config, options.defaults(type(task)))
    return config


def prepare(task: Task, config: Config, sources: Sources, earlier: Earlier | None) -> build.Prepared:
    before = earlier.run_dir if earlier else config.init and Path(config.init).expanduser()
    return build.prepare(task, config, sources, folder.read_artifacts(before) if before else {})


def _assemble(prepared: build.Prepared, config: Config, earlier: Earlier | None) -> Blueprint:
    blueprint = build.assemble(prepared, config, initial=None if earlier else config.init)
    if earlier is not None:
        earlier.restore(blueprint)
    return blueprint
