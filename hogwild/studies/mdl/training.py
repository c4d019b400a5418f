"""One training of a study: a run of the engine on the blocks so far, and then the score of the next."""

import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

import hogwild
from hogwild.config import combine
from hogwild.errors import RunFailed
from hogwild.studies.mdl.plan import Training
from hogwild.studies.mdl.study import Study, Subject, seed_everything
from hogwild.task import Context, Task, scalar


class Interrupted(Exception):
    """The study was told to stop. A training that was cut short counts for nothing."""


class BlocksSoFar(Task):
    """A prepared task, with some of its examples to train on and none to validate on."""

    def __init__(self, subject: Subject, examples: list[int]) -> None:
        self._task, self._examples = subject.task, Subset(subject.data, examples)
        for method in ("setup", "build_model", "collate", "step", "param_groups", "after_update"):
            setattr(self, method, getattr(subject.task, method))

    @property
    def context(self) -> Context:
        return self._task.context

    @context.setter
    def context(self, context: Context) -> None:
        self._task.context = context

    def train_data(self) -> Subset[Any]:
        return self._examples


def train_and_score(study: Study, training: Training, run_dir: Path, gpus: list[int]) -> dict[str, Any]:
    """By rule: the next block's `nats`; and after the given examples alone, the `outputs` and if each `agrees`."""
    seen, block = study.plan.examples(training)
    model = _train(study, training, seen, run_dir, gpus).eval()
    batch_size, record = study.config.batch_size, {"nats": {}, "agrees": {}, "outputs": []}
    for rule in training.rules:
        subject = study.subjects[rule]
        task, nats = subject.task, 0.0
        task.context = Context(
            step=study.config.max_steps or 0, config=study.config, artifacts=task.context.artifacts
        )
        seed_everything(training.seed)
        task.setup(training.seed)
        with torch.no_grad():
            for batch in subject.batches(block, batch_size):
                nats += scalar("nll_sum", task.step(model, batch)["nll_sum"])
            if not 0 <= nats < math.inf:
                raise RunFailed(f"{training.name}: nll_sum is {nats}, which is not the length of a code.")
            record["nats"][rule] = nats
            if rule and training.block == 1:
                held_out = subject.batches(range(len(seen), len(subject.data)), batch_size)
                rows = [row for batch in held_out for row in task.predict(model, batch)]
                record["agrees"][rule] = all(row["prediction"] == row["target"] for row in rows)
                record["outputs"] = [{"src": row.get("source"), "pred": row["prediction"]} for row in rows]
    return record


def _train(
    study: Study, training: Training, seen: np.ndarray, run_dir: Path, gpus: list[int]
) -> torch.nn.Module:
    subject, config = study.subjects[training.rules[0]], study.config
    if len(seen):
        assert config.max_steps is not None
        batch_size = -(-len(seen) // config.optim.accumulate)
        if study.sampled:
            batch_size = config.batch_size
            draws = config.max_steps * config.optim.accumulate * batch_size
            seen = np.random.RandomState([training.seed, training.block]).choice(seen, draws)
        ranks = study.mdl.ranks_per_block
        own = {"mdl": None, "task": None, "seed": training.seed, "batch_size": batch_size, "gpus": gpus}
        own |= {"workers": ranks if ranks > 1 else 0, "data.shuffle": False, "log.quiet": True}
        settings = {key: value for key, value in combine(study.stored(), own).items() if value is not None}
        shutil.rmtree(run_dir, ignore_errors=True)
        result = hogwild.fit(BlocksSoFar(subject, seen.tolist()), run_dir=run_dir, **settings)
        if result.status != "finished":
            raise Interrupted
    seed_everything(training.seed)
    subject.task.setup(training.seed)
    model = subject.task.build_model()
    if len(seen):
        model.load_state_dict(hogwild.load_state_dict(run_dir))
    return model
