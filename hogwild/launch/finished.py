"""A run's task and weights, opened again to be scored or asked for predictions."""

import os
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hogwild.config import combine, flatten
from hogwild.data.seeds import derive_seed, seed_everything
from hogwild.errors import InputError
from hogwild.launch import build
from hogwild.launch.blueprint import own_device
from hogwild.launch.gpus import find_gpus
from hogwild.launch.loading import current_sources, load_task, task_name
from hogwild.rank.scoring import Batches, evaluating, score_batches, with_autocast
from hogwild.rank.training import tie
from hogwild.runs import folder
from hogwild.runs.sources import Sources, split_task_name
from hogwild.runs.weights import find_checkpoint
from hogwild.shared import cuda
from hogwild.shared.weights import share
from hogwild.task import Task


@dataclass
class Reopened:
    task: Task
    model: nn.Module
    batches: Batches

    def score(self) -> dict[str, float]:
        return score_batches(self.task, self.model, self.batches)

    def predictions(self) -> Iterator[dict[str, Any]]:
        """One row per sample, in the order of the data."""
        context = self.task.context
        predict = with_autocast(self.task.predict, context.config, context.device)
        early: dict[int, dict[str, Any]] = {}  # The env cache serves samples by environment.
        stream, given = None, 0
        with evaluating(self.model):
            for batch in self.batches:
                if context.stream != stream:
                    stream, given = context.stream, 0
                rows = _rows(predict(self.model, batch), len(self.batches.indices))
                early |= zip(self.batches.indices.tolist(), rows, strict=True)
                while given in early:
                    yield ({} if stream is None else {"stream": stream}) | early.pop(given)
                    given += 1


@contextmanager
def reopen(
    run_dir: Path, which: str, given: Mapping[str, Any], tasks: Mapping[str, str]
) -> Iterator[Reopened]:
    """Within the context, the working folder is the one that the run was started in."""
    run_dir = run_dir.expanduser().absolute()
    stored = folder.read_config(run_dir)
    checkpoint, sources = find_checkpoint(run_dir, which), Sources.load(run_dir / "code")
    if stored["task"]["name"] == "spawn":
        raise InputError(f"The run in {run_dir} was made by spawn(), and has no task. Use hogwild export.")
    home = sources.cwd if os.path.isdir(sources.cwd) else os.getcwd()
    own = flatten(combine(given))
    table = combine(own).get("task", {}) if home != os.getcwd() else {}
    paths = {key: os.path.abspath(v) for key, v in table.items() if isinstance(v, str) and os.path.exists(v)}
    if "task.name" in own:
        own["task.name"] = task_name(combine(own), tasks, "")
        sources = current_sources(own["task.name"])
        if split_task_name(own["task.name"])[2] != split_task_name(stored["task"]["name"])[2].split(".")[-1]:
            stored["task"] = {}  # Another class has other options.
    seed = (checkpoint.state.get("probe") or {}).get("seed", stored["seed"])
    with chdir(home):
        task, config = load_task(combine(stored, {"gpus": None}, own), tasks, "", sources, paths)
        if config.gpus:
            find_gpus(config.gpus)
            cuda.require_support()
        torch.set_num_threads(config.compute.threads)  # A thread per core crawls on a machine that is in use.
        build.begin(task, config, folder.read_artifacts(run_dir))
        if not (data := build.load_data(task, "val_data")):
            raise InputError(f"{type(task).__name__} has no val_data() to run on. Add it, and give --task.")
        model = build.build_model(task, seed)
        try:
            model.load_state_dict(checkpoint.state_dict())
        except RuntimeError as error:
            raise InputError(f"The model does not fit {checkpoint.path}. {error}") from None
        context = task.context
        context.step, context.final = checkpoint.step, True
        context.device = own_device(config)
        with tie(model, share(model, channels_last=config.compute.channels_last), config, context.device):
            task.setup(derive_seed(seed, "setup", "evaluator"))
            seed_everything(derive_seed(seed, "eval"), cuda.generator(context.device))
            yield Reopened(task, model, Batches(task, data, config.eval.batch_size or config.batch_size))


def _rows(output: Any, samples: int) -> list[dict[str, Any]]:
    if isinstance(output, Mapping):
        columns = {name: _column(column, samples) for name, column in output.items()}
        return [{name: column[index] for name, column in columns.items()} for index in range(samples)]
    return [row if isinstance(row, dict) else {"prediction": row} for row in _column(output, samples)]


def _column(output: Any, samples: int) -> list[Any]:
    column = _plain(output)
    if not isinstance(column, list) or len(column) != samples:
        found = f"{len(column)} outputs" if isinstance(column, list) else f"a {type(column).__name__}"
        raise InputError(
            f"predict() returned {found} for a batch of {samples}. Return one output per sample."
        )
    return column


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
