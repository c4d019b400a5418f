import json
from collections import defaultdict
from unittest.mock import patch

import numpy as np
import pytest

import hogwild
from hogwild.workloads.eqa import world
from hogwild.workloads.eqa.task import Eqa
from tests.launching import kept_children
from tests.workloads.commands import command

HOUSES = 120
SETTINGS = {"epochs": 2, "lr": 2e-3, "cache": {"size_mb": 0.5}}


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("seeing") / "run"
    with patch("hogwild.launch.fit.Children", kept_children):
        return hogwild.fit(Eqa(houses=HOUSES, num_frames=1), workers=2, run_dir=run_dir, **SETTINGS)


def test_the_world_is_seeded_and_split_by_house():
    questions, frames = world.generate(10, seed=0)
    again = world.generate(10, seed=0)
    assert questions == again[0] != world.generate(10, seed=1)[0]
    np.testing.assert_equal(frames, again[1])
    houses = defaultdict(set)
    for question in questions:
        houses[question.split].add(question.env)
    assert {split: len(names) for split, names in houses.items()} == {"train": 8, "val": 1, "test": 1}
    assert len(set.union(*houses.values())) == 10


def test_the_last_frame_shows_the_answer():
    questions, frames = world.generate(20, seed=0)
    names, colours = list(world.COLOURS), np.array(list(world.COLOURS.values()))
    for question in [question for question in questions if "color" in question.text]:
        middle = frames[question.frames[-1]][3:-3, 3:-3].reshape(-1, 1, 3)
        matches = (np.abs(middle - colours).max(axis=2) < 35).sum(axis=0)
        assert names[matches.argmax()] == question.answer


def test_it_is_built_once_and_labelled_as_generated(caplog):
    folder = world.cached_folder(3, 0)
    built_at = (folder / "frames.h5").stat().st_mtime_ns
    for task in [Eqa(houses=3), Eqa(data=str(folder))]:
        caplog.clear()
        task.prepare()
        assert "generated" in caplog.text
    assert (folder / "frames.h5").stat().st_mtime_ns == built_at


def test_ranks_learn_from_the_frames_while_the_cache_rotates(seeing, tmp_path):
    task = Eqa(houses=HOUSES, input_type="ques")
    blind = hogwild.fit(task, workers=0, epochs=1, batch_size=64, lr=0.01, run_dir=tmp_path / "run")
    assert seeing.samples == SETTINGS["epochs"] * blind.samples
    assert seeing.eval["accuracy"] > blind.eval["accuracy"] + 0.25
    assert seeing.cache["loads"] > HOUSES and seeing.cache["peak_bytes"] <= 2**19


def test_eval_and_predict_agree_with_the_run(seeing):
    def lines(name, *flags):
        return [json.loads(line) for line in command(name, seeing.run_dir, *flags).splitlines()]

    assert lines("eval") == [pytest.approx(seeing.eval, abs=1e-4)]
    questions, _ = world.generate(HOUSES, seed=0)
    for split, flags in [("test", ["--set", "task.eval_split=test"]), ("val", [])]:
        rows = lines("predict", *flags)
        assert [(row["idx"], row["env"], row["answer"]) for row in rows] == [
            (question.id, question.env, question.answer) for question in questions if question.split == split
        ]
        assert all(row["attention"] == [1.0] for row in rows)
    right = [row["prediction"] == row["answer"] for row in rows]
    assert np.mean(right) == pytest.approx(seeing.eval["accuracy"])
