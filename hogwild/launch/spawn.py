"""`hogwild.spawn`: running a loop of the user's own in each rank, on modules and optimisers in the arena."""

import inspect
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hogwild.cluster.hosts import require_alone
from hogwild.config import Config, combine, flatten, validate
from hogwild.data.seeds import random_state_kept
from hogwild.errors import InputError
from hogwild.launch import memory, resume
from hogwild.launch.blueprint import PROCESS_BYTES, Blueprint, fit_to_machine, load_initial, take_snapshot
from hogwild.launch.build import UNPICKLABLE
from hogwild.launch.children import Children
from hogwild.launch.display import messages
from hogwild.launch.shipping import Shipment
from hogwild.launch.signals import pass_on
from hogwild.launch.start import start
from hogwild.optim.shared import SharedOptimizer
from hogwild.rank.script import Script
from hogwild.runs import importer
from hogwild.runs.sources import Sources, loaded_sources
from hogwild.runs.summary import Result
from hogwild.shared import arena
from hogwild.shared.arena import Tensors
from hogwild.shared.control import Control
from hogwild.shared.weights import HALF_TYPES, Weights, share

EVAL_EVERY_STEPS = 1000
_SETTINGS = (
    *("workers", "gpus", "run_dir", "resume", "max_steps", "seed", "init", "allow_change", "compute.threads"),
    *("max_restarts", "restart_window_s", "hang_timeout_s", "log", "checkpoint"),
    *(f"eval.{key}" for key in ("metric", "mode", "every_steps", "patience", "target")),
)

log = logging.getLogger(__name__)


def spawn(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    *,
    workers: int | None = None,
    gpus: Sequence[int] | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    max_steps: int | None = None,
    evaluate: Callable[..., Any] | None = None,
    **settings: Any,
) -> Result:
    """Runs `fn(rank, *args)` in each of `workers` processes, and returns how that went.

    The modules and optimisers in `args` are moved into shared memory, in place, and are checkpointed.
    A step is one `step()` of an optimiser over them. `evaluate` gets a snapshot of each module, in the
    order of `args`, and returns a dict of scores. The other keywords are config keys, as for `fit`.
    """
    importer.stop_if_importing(None)
    require_alone("spawn")
    named = {"workers": workers, "gpus": gpus, "run_dir": run_dir, "resume": resume, "max_steps": max_steps}
    given = combine({key: value for key, value in named.items() if value is not None}, settings)
    _check(fn, args, given)
    with Children() as children, random_state_kept():
        if workers != 0:
            children.fork_server()
        result = _spawn(fn, tuple(args), evaluate, given, children)
    return pass_on(result)


def _check(fn: Callable[..., object], args: Sequence[Any], given: Mapping[str, Any]) -> None:
    if "nprocs" in given:
        raise InputError(f"spawn() has no nprocs. Write workers={given['nprocs']}.")
    validate(given)
    for key in flatten(given):
        if key not in _SETTINGS and key.partition(".")[0] not in _SETTINGS:
            raise InputError(f"{key} has no effect in spawn(), where your own loop decides that. Remove it.")
    if not callable(fn) or not isinstance(args, tuple | list):
        raise InputError("spawn() takes a function and a tuple of its arguments, as in args=(model,).")
    try:
        inspect.signature(fn).bind(0, *args)
    except TypeError as error:
        raise InputError(f"The function cannot be called with the rank and then args: {error}.") from None


def _spawn(
    fn: Callable[..., object],
    args: tuple[Any, ...],
    evaluate: Callable[..., Any] | None,
    given: dict[str, Any],
    children: Children,
) -> Result:
    merged, earlier = resume.find(given | {"task": {"name": "spawn"}})
    config = validate(combine({"eval.every_steps": EVAL_EVERY_STEPS}, merged))
    if evaluate is None and (config.eval.patience or config.eval.target is not None):
        raise InputError("eval.patience and eval.target need evaluations. Give spawn() evaluate=.")
    with messages(config.log.quiet):
        config = fit_to_machine(config)
        parts = [getattr(fn, "func", fn), evaluate, *_found(args, nn.Module)]
        sources = loaded_sources(dict.fromkeys(getattr(part, "__module__", None) or "" for part in parts))
        if earlier is not None:
            earlier.require_same(config, {})
            earlier.require_same_code(sources, config)
        blueprint = _assemble(fn, args, evaluate, config, sources, initial=None if earlier else config.init)
        if earlier is not None:
            earlier.restore(blueprint)  # Also for a finished run: the caller's model becomes the trained one.
            if result := earlier.outcome():
                return result
        return start(blueprint, config, earlier, children)


def _found(value: Any, kind: type, depth: int = 4) -> Iterator[Any]:
    """Also within lists, dicts, and the attributes of plain objects such as an agent."""
    if isinstance(value, kind):
        yield value
    elif depth and not isinstance(value, nn.Module | Optimizer | Tensor | type | ModuleType):
        inner = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for item in inner.values() if isinstance(inner, dict) else inner:
            yield from _found(item, kind, depth - 1)


def _assemble(
    fn: Callable[..., object],
    args: tuple[Any, ...],
    evaluate: Callable[..., Any] | None,
    config: Config,
    sources: Sources,
    initial: str | None,
) -> Blueprint:
    modules, optimizers = (list(dict.fromkeys(_found(args, kind))) for kind in (nn.Module, Optimizer))
    if not modules and (optimizers or evaluate or config.max_steps):
        raise InputError("args has no nn.Module, so there would be no shared model. Pass the model in args.")
    model = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
    for name, parameter in model.named_parameters():
        if not parameter.is_cpu or (parameter.requires_grad and parameter.dtype in HALF_TYPES):
            raise InputError(
                f"{name} is {parameter.dtype} on {parameter.device}. The shared model stays float32 on the "
                "CPU; make a replica of any type, on any device, in each rank."
            )
    if initial is not None:
        load_initial(model, initial)
    size = arena.size_of([*model.parameters(), *model.buffers()])
    state_size = arena.size_of(t for o in optimizers for s in o.state.values() for t in _found(s, Tensor))
    parts = {"weights": size, "optimiser": state_size, "snapshot": size if evaluate else 0}
    parts |= {
        "checkpoint copy": size + state_size,
        "ranks before their own copies": PROCESS_BYTES * (config.workers or 0),
    }
    memory.require(parts, held_bytes=size)

    weights = share(model)
    state: Tensors = {}
    for index, optimizer in enumerate(optimizers):
        state |= {f"{index}/{key}": tensor for key, tensor in _share_optimizer(optimizer, weights).items()}
    # As with torch.multiprocessing, what one rank writes to a tensor argument the others see.
    loose = {
        str(i): arg for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.layout == torch.strided
    }
    arena.move_in("arguments", {key: t for key, t in loose.items() if t.is_cpu and not t.is_shared()})
    mirror, snapshot = take_snapshot(weights) if evaluate else (None, None)
    script = Script(
        config=config,
        control=Control(),
        weights=weights,
        snapshot=snapshot,
        function=fn,
        args=args,
        modules=modules,
        model=model,
        evaluate=evaluate,
        loose=[tensor for key, tensor in state.items() if key.endswith("/parameter")],
    )
    ship = partial(_ship, script, sources)
    return Blueprint(
        roles=script,
        sources=sources,
        optimizer_state=state,
        snapshot=mirror,
        memory=parts,
        ship=ship,
        own_loop=True,
        # With none in args, the function makes its own.
        builds_optimizers=not optimizers or not all(isinstance(o, SharedOptimizer) for o in optimizers),
    )


def _share_optimizer(optimizer: Optimizer, weights: Weights) -> Tensors:
    """Its state in shared memory, with any parameter that belongs to none of the modules."""
    in_arena = {tensor.data_ptr() for tensor in weights.parameters.values()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    loose = {f"{i}/parameter": p for i, p in enumerate(parameters) if p.data_ptr() not in in_arena}
    state = {
        f"{index}/{key}": value
        for index, parameter in enumerate(parameters)
        for key, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, Tensor)
    }
    if isinstance(optimizer, SharedOptimizer):
        rates = {f"lr{index}": group.rate for index, group in enumerate(optimizer.param_groups)}  # type: ignore[attr-defined]
        return arena.move_in("optimizer", loose) | state | rates
    log.warning(
        "%s takes the slow path%s. hogwild.optim has shared optimisers with the same arguments.",
        type(optimizer).__name__,
        "" if state else ": each rank has its own state, which no checkpoint holds",
    )
    return arena.move_in("optimizer", loose | state)


def _ship(script: Script, sources: Sources) -> Shipment:
    try:
        return Shipment(script, sources)
    except UNPICKLABLE as error:
        raise InputError(
            f"The function or its args cannot be sent to the ranks: {error}. Open files and environments in "
            "the function. In place of mp.Value, mp.Lock and mp.Queue, which a dead rank would leave locked, "
            "use hogwild.counter() and hogwild.log()."
        ) from error
