"""scikit-surprise's SVD, the native-code peer: one thread of compiled SGD, a rating at a time."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders.team import append
from benchmarks.stock.problem import configure
from benchmarks.stock.process import tune
from benchmarks.tasks.ratings import INITIAL_DEVIATION, Ratings
from hogwild.errors import missing_extra


def train(settings: Mapping[str, Any], run_dir: Path) -> None:
    """It cannot be scored on the way, so it is fitted afresh, from one seed, for 1, 2, 3... epochs. Each
    record has the time of that fit alone."""
    try:
        import surprise
    except ImportError:
        raise missing_extra("The contender 'surprise'", "benchmarks") from None
    tune(1)
    task = configure(settings)
    assert isinstance(task, Ratings)
    task.prepare()
    config, count = task.context.config, len(task.train)
    by_user, by_item = defaultdict(list), defaultdict(list)
    for user, item, score in zip(*(column.tolist() for column in task.train.tensors), strict=True):
        by_user[user].append((item, score))
        by_item[item].append((user, score))
    ids = [{number: number for number in range(size)} for size in task.sizes]
    trainset = surprise.Trainset(by_user, by_item, *task.sizes, count, task.scale, *ids)
    mean = trainset.global_mean
    users, items, scores = (column.numpy() for column in task.val.tensors)
    epoch_steps = math.ceil(count / config.batch_size)
    assert config.max_steps is not None
    for epochs in range(1, config.max_steps // epoch_steps + 1):
        svd = surprise.SVD(
            n_factors=task.factors,
            n_epochs=epochs,
            init_std_dev=INITIAL_DEVIATION,
            lr_all=config.lr,
            reg_all=task.decay,
            random_state=config.seed,
        )
        started = time.perf_counter()
        svd.fit(trainset)
        seconds = time.perf_counter() - started
        predicted = mean + svd.bu[users] + svd.bi[items] + (svd.pu[users] * svd.qi[items]).sum(1)
        rmse = float(np.sqrt(np.mean((predicted.clip(*task.scale) - scores) ** 2)))
        record = {"step": epochs * epoch_steps, "train_seconds": seconds, "values": {"rmse": rmse}}
        append(run_dir / "logs" / "eval.jsonl", record)
