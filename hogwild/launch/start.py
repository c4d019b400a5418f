"""Starting a run that has been built: its folder, its place on the machine, and its crew."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hogwild.config import Config
from hogwild.errors import InputError
from hogwild.launch import memory
from hogwild.launch.blueprint import Blueprint
from hogwild.launch.children import Children
from hogwild.launch.inline import Inline
from hogwild.launch.placement import Placement
from hogwild.launch.resume import Earlier
from hogwild.launch.run import Run
from hogwild.launch.shipping import Shipment
from hogwild.launch.signals import StopSignals
from hogwild.launch.supervisor import Supervisor
from hogwild.runs import folder, live
from hogwild.runs.summary import Result, write_summary

log = logging.getLogger(__name__)


def ship(blueprint: Blueprint) -> Shipment | None:
    """Checks that the run can be sent to its processes, and that it fits in memory with its data."""
    if not blueprint.config.workers:
        return None
    shipment, parts = blueprint.ship(), blueprint.memory
    parts["data"] = shipment.data_bytes + shipment.pickled_bytes * (blueprint.config.workers + 1)
    memory.require(parts, held_bytes=parts["weights"])
    return shipment


def start(
    blueprint: Blueprint,
    stored: Config,
    earlier: Earlier | None,
    children: Children,
    make_run: Callable[..., Run] = Run,
    make_crew: type[Supervisor] = Supervisor,
) -> Result:
    """`stored` is what config.toml is to hold. `earlier` has been restored into the blueprint."""
    config = blueprint.config
    with ExitStack() as stack:
        if shipment := ship(blueprint):
            stack.callback(shipment.close)
            if blueprint.builds_optimizers:
                children.preload("torch._dynamo")
            fds = shipment.fds
            for release in blueprint.releases:
                release()
            placement = stack.enter_context(Placement(config.gpus, config.compute.threads))
        signals = stack.enter_context(StopSignals())
        run_dir = stack.enter_context(_folder(blueprint, stored, earlier))
        run = stack.enter_context(make_run(blueprint, run_dir, signals, earlier.state if earlier else None))
        crew: Supervisor | Inline = make_crew(run, children, placement, fds) if shipment else Inline(run)
        stack.enter_context(crew)
        return run.conduct(crew, _opening(blueprint, run_dir, earlier))


@contextmanager
def _folder(blueprint: Blueprint, stored: Config, earlier: Earlier | None) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            if stored.run_dir is None:
                run_dir = folder.new_run_dir(stored.task.get("name", "spawn"))
            else:
                (run_dir := Path(stored.run_dir).expanduser()).mkdir(parents=True, exist_ok=True)
            run_dir = run_dir.absolute()
            stack.enter_context(live.hold(run_dir))
            folder.require_free(run_dir, resume=stored.resume)
            if earlier is not None:
                earlier.rewind()
            elif folder.has_checkpoint(run_dir):  # Another launcher has come and gone meanwhile.
                raise live.in_use(run_dir)
            elif aside := folder.set_aside_attempt(run_dir):
                log.info(
                    "There is no checkpoint yet, so the run starts afresh. Its logs so far are in %s", aside
                )
            if earlier is None:
                write_summary(Result(run_dir))  # First, since it is what marks the folder as a run.
            (run_dir / "logs").mkdir(exist_ok=True)
            if earlier is None or "code" in stored.allow_change:
                blueprint.sources.save(run_dir / "code")
            folder.write_artifacts(run_dir, blueprint.artifacts)
            folder.write_config(run_dir, stored)
        except OSError as error:
            where = stored.run_dir or "runs"
            raise InputError(
                f"Cannot write to {where}: {error.strerror}. Choose another --run-dir."
            ) from None
        yield run_dir


def describe(blueprint: Blueprint) -> str:
    config = blueprint.config
    who = f"{config.workers} rank{'s' * (config.workers != 1)}" if config.workers else "this process"
    where = f"GPU {', '.join(map(str, config.gpus))}" if config.gpus else "the CPU (no gpus were given)"
    count = sum(tensor.numel() for tensor in blueprint.roles.weights.parameters.values())
    length = f" for {blueprint.total_steps:,} steps" if blueprint.total_steps else ""
    direction = "lowest" if config.eval.mode == "min" else "highest"
    best = f" Best is the {direction} {config.eval.metric} (eval.mode)." if blueprint.snapshot else ""
    return (
        f"{count:,} parameters{length} with {who} on {where}.{best}\n"
        f"Expected peak memory: {memory.describe(blueprint.memory)}."
    )


def _opening(blueprint: Blueprint, run_dir: Path, earlier: Earlier | None) -> str:
    resumed = f"Resuming at step {earlier.checkpoint.step:,}. " if earlier else ""
    return f"{resumed}Training {describe(blueprint)}\nRun folder: {run_dir}"
