"""A task with its config, model and data, built in the order that the launcher builds them."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import hogwild
from benchmarks.stock.process import seed_all
from hogwild import config
from hogwild.errors import InputError, suggest
from hogwild.task import Task
from hogwild.workloads import DEFAULT_TASK, TASKS


@dataclass
class Problem:
    task: Task
    config: config.Config
    model: torch.nn.Module
    train: Any
    val: Any


def task_class(name: str) -> type[Task]:
    place, colon, member = TASKS.get(name, name).rpartition(":")
    if not colon:
        raise InputError(f"Unknown task {name!r}. {suggest(name, TASKS)} Your own is FILE.py:Class.")
    if place.endswith(".py"):
        path = Path(place).resolve()
        if not path.is_file():
            raise InputError(f"The task file {place} does not exist.")
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(f"task_{path.stem}", path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        try:
            module = importlib.import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):  # Then it is one of the task's own imports.
                raise
            raise InputError(f"There is no module {place!r}. For a file, write FILE.py:Class.") from None
    found = getattr(module, member, None)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"{place} has no subclass of hogwild.Task named {member!r}.")
    return found


def configure(settings: Mapping[str, Any]) -> Task:
    """The task that the settings name, with its resolved config in its context. Builds nothing."""
    options = dict(config.nest(settings).get("task", {}))
    kind = task_class(options.pop("name", DEFAULT_TASK))
    try:
        inspect.signature(kind.__init__).bind(None, **options)
    except TypeError as error:
        raise InputError(f"The options of {kind.__name__} are wrong: {error}.") from None
    task = kind(**options)
    task.context.config = config.resolve(task.defaults, settings)
    return task


def build(settings: Mapping[str, Any]) -> Problem:
    task = configure(settings)
    resolved = task.context.config
    seed_all(resolved.seed)
    task.prepare()
    task.setup(resolved.seed)
    seed_all(resolved.seed)
    model = task.build_model()
    if resolved.init:
        unmatched = model.load_state_dict(hogwild.load_state_dict(resolved.init), strict=False)
        print(f"Starting from {resolved.init}: {unmatched}", file=sys.stderr)
    if resolved.compute.channels_last:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Problem(task, resolved, model, task.train_data(), task.val_data())
