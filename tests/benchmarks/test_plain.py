"""The plain loop shares no training code with the engine, so each checks the other."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, Subset, TensorDataset

import hogwild
from benchmarks import plain
from benchmarks.stock.feed import Feed
from benchmarks.stock.problem import Problem, configure
from hogwild import config


class Toy(hogwild.Task):
    def build_model(self):
        torch.manual_seed(1)
        return nn.Sequential(nn.Embedding(30, 4, sparse=True), nn.Tanh(), nn.Linear(4, 3))

    def train_data(self):
        ids = torch.arange(100) * 7 % 30
        return TensorDataset(ids, ids % 3)

    val_data = train_data

    def step(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def configured(task, settings):
    task.context.config = config.resolve({}, settings)
    return task


def train_plainly(settings):
    task = configured(Toy(), settings)
    model = task.build_model()
    problem = Problem(task, task.context.config, model, task.train_data(), task.val_data())
    return model, plain.Loop(problem, lambda record: None).run()


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    "settings",
    [
        {
            "optimizer": "adam",
            "schedule": {"kind": "cosine", "warmup_steps": 4, "hold": 0.3, "final_scale": 0.1},
        },
        {"optimizer": "adamw", "optim.weight_decay": 0.1, "schedule.kind": "linear", "optim.accumulate": 2},
        {"optimizer": "adagrad", "optim.weight_decay": 0.1, "optim.clip_norm": 0.1, "schedule.kind": "step"},
        {
            "optimizer": "rmsprop",
            "sparse": {"optimizer": "sgd", "lr": 0.5},
            "schedule": {"kind": "inverse_sqrt", "warmup_steps": 3},
        },
    ],
    ids=lambda settings: settings["optimizer"],
)
def test_it_reaches_the_weights_of_one_rank(settings, tmp_path):
    settings = settings | {
        "lr": 0.02,
        "epochs": 3,
        "batch_size": 16,
        "data.shuffle": False,
        "log.quiet": True,
    }
    model, result = train_plainly(settings)
    ours = hogwild.fit(Toy(), workers=0, run_dir=tmp_path, **config.nest(settings))
    assert (result["steps"], result["samples"]) == (ours.steps, ours.samples)
    assert result["eval"]["loss"] == pytest.approx(ours.eval["loss"], abs=1e-5)
    torch.testing.assert_close(
        model.state_dict(), hogwild.load_state_dict(tmp_path, "last"), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "reason", "steps"),
    [
        ({"max_steps": 9}, "max_steps", 9),
        ({"lr": 0.0, "optimizer": "sgd", "eval.patience": 2}, "patience", 12),
        ({"eval.target": 10.0, "eval.every_steps": 3}, "target", 3),
    ],
)
def test_it_stops_where_the_config_says(settings, reason, steps):
    _, result = train_plainly(settings)
    assert (result["stop_reason"], result["steps"]) == (reason, steps)


class Counting(IterableDataset):
    def __iter__(self):
        return ([number] for number in range(50))


class Measured(list):
    lengths = np.arange(50) % 7


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (TensorDataset(torch.arange(50)), {}),
        (Subset(TensorDataset(torch.arange(-10, 60)), range(10, 60)), {}),
        (Measured([number] for number in range(50)), {"data.group_by_length": True}),
        (Counting(), {}),
        (hogwild.EnvDataset(np.arange(50) % 5, lambda env: {"env": env}, lambda index, _: [index]), {}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_parts_of_a_feed_cover_each_sample_once(data, settings):
    task = configured(Toy(), settings | {"batch_size": 8})
    seen = [batch[0] for part in range(3) for batch in Feed(task, data, part, 3).epoch(0)]
    assert sorted(torch.cat(seen).tolist()) == list(range(50))


def test_streams_take_turns_by_weight_and_the_first_ends_the_epoch():
    task = configured(Toy(), {"batch_size": 1, "data.streams": {"a": 2, "b": 3}})
    feed = Feed(task, {"a": TensorDataset(torch.arange(5)), "b": TensorDataset(torch.arange(2))})
    assert "".join(task.context.stream for _ in feed.epoch(0)) == "aabbbaabbba"
    assert feed.batches == 11


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"name": "imags"}, "images"),
        ({"name": "absent.py:Toy"}, "absent.py"),
        ({"name": "absent.module:Toy"}, "absent"),
        ({"name": "benchmarks.tasks.synthetic:Absent"}, "Absent"),
        ({"name": "benchmarks.tasks.synthetic:Tables", "row": 5}, "row"),
    ],
)
def test_a_bad_task_is_named(task, message):
    with pytest.raises(hogwild.InputError, match=message):
        configure({"task": task})
