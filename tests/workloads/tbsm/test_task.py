import csv
import json
from functools import partial

import numpy as np
import pytest
import torch

import hogwild
from hogwild.workloads.tbsm import splits
from hogwild.workloads.tbsm.metrics import auc
from hogwild.workloads.tbsm.task import Tbsm
from tests.workloads.commands import command


def prepare(folder, *flags, seed=0):
    rng = np.random.default_rng(seed)
    rows = [f"u{rng.integers(20)},film {int(300 * rng.random() ** 3)},{time}\n" for time in range(600)]
    (events := folder.with_suffix(".csv")).write_text("user,item,time\n" + "".join(rows))
    command("prepare", "tbsm", events, folder, "--history", 4, *flags)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("tbsm")
    task = Tbsm(data=prepare(root / "data"))
    settings = {"epochs": 8, "batch_size": 128, "lr": 0.2, "eval": {"every_steps": 3}, "probe": {"seeds": 2}}
    return hogwild.fit(task, workers=0, run_dir=root / "run", **settings)


def records(run_dir, kind):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record["kind"] == kind]


def test_two_ranks_learn_the_generated_events(tmp_path):
    flags = ["--workers", 2, "--max-steps", 250, "--set", "task.history=8"]
    command("launch", "--task", "tbsm", *flags, "--run-dir", tmp_path)
    scores = json.loads((tmp_path / "summary.json").read_text())["eval"]
    assert set(scores) == {"loss", "accuracy", "auc"} and scores["auc"] > 0.8
    assert set(records(tmp_path, "train")[-1]["values"]) == {"loss", "accuracy", "ms_per_step"}
    assert json.loads(command("eval", tmp_path)) == pytest.approx(scores, abs=1e-5)


def test_the_best_is_kept_over_all_epochs_of_the_probed_seed(run):
    scored = {record["step"]: record["values"]["auc"] for record in records(run.run_dir, "eval")}
    assert set(range(3, run.steps, 3)) <= scored.keys()
    assert run.best["step"] == max(scored, key=scored.get) < run.steps
    assert json.loads(command("eval", run.run_dir, "--which", "best"))["auc"] == max(scored.values())
    assert len(run.probe["scores"]) == 2


def test_predictions_name_their_users_and_items_and_give_the_score_of_eval(run, tmp_path):
    flags = ["--set", "task.eval_split=test"]
    command("predict", run.run_dir, *flags, "--out", tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    last = (run.run_dir.parent / "data.csv").read_text().splitlines()[-60:]
    positives = [f"{row['user']},{row['item']}" for row in rows if row["label"] == "1"]
    assert sorted(positives) == sorted(line.rpartition(",")[0] for line in last)
    probabilities, labels = (np.array([float(row[key]) for row in rows]) for key in ("probability", "label"))
    scores = json.loads(command("eval", run.run_dir, *flags))
    assert auc(probabilities, labels) == pytest.approx(scores["auc"], abs=1e-3)


def test_samples_without_labels_are_predicted_and_not_scored(run, tmp_path):
    with np.load(run.run_dir.parent / "data/val.npz") as stored:
        np.savez(tmp_path / "new.npz", X_cat=stored["X_cat"][:, :3], X_int=stored["X_int"][:, :3])
    flags = ["--set", f"task.eval_data={tmp_path / 'new.npz'}"]
    new, old = (list(map(json.loads, command("predict", run.run_dir, *f).splitlines())) for f in (flags, []))
    assert [row["label"] for row in new] == [None] * 3
    assert [row["probability"] for row in new] == pytest.approx([r["probability"] for r in old[:3]], abs=1e-5)
    with pytest.raises(hogwild.InputError, match=r"new\.npz has no array y"):
        command("eval", run.run_dir, *flags)


@pytest.mark.parametrize("option", ["data={}", "eval_data={}/test.npz"])
def test_ids_of_another_prepared_folder_are_refused(run, tmp_path, option):
    other = prepare(tmp_path / "other", seed=1)
    with pytest.raises(hogwild.InputError, match=r"other training events|outside its table"):
        command("eval", run.run_dir, "--set", f"task.{option.format(other)}")


def test_a_split_that_starts_within_the_training_period_is_refused(tmp_path):
    """Each user and item is common from the start, so the log is numbered alike wherever it is split."""
    rng = np.random.default_rng(0)
    rows = [f"u{time % 50},i{rng.integers(40)},{time}\n" for time in range(1000)]
    (events := tmp_path / "events.csv").write_text("user,item,time\n" + "".join(rows))
    for name, (val, test) in {"all": (0, 0), "long": (0.1, 0.1), "short": (0.3, 0.1)}.items():
        flags = ["--holdout", val, "--test-holdout", test, "--min-count", 1]
        command("prepare", "tbsm", events, tmp_path / name, *flags)

    def opened(kept, **options):
        task = Tbsm(**options)
        task.context.artifacts = dict(kept)
        task.prepare()
        return task.context.artifacts

    long, short = tmp_path / "long", tmp_path / "short"
    kept = opened({}, data=long)
    for earlier, options in [
        ({}, {"data": long, "eval_data": short / "val.npz"}),
        ({}, {"data": tmp_path / "all", "eval_data": long / "test.npz"}),
        (kept, {"data": short}),
        (opened(kept, data=short, eval_split="test"), {"data": short}),
    ]:
        with pytest.raises(hogwild.InputError, match="training events go on to"):
            opened(earlier, **options)
    opened(kept, data=long, eval_split="train")
    opened(opened({}, data=short), data=long)


def test_a_log_prepared_with_a_longer_history_scores_the_same_and_a_shorter_is_refused(run, tmp_path):
    longer, shorter = (prepare(tmp_path / str(length), "--history", length) for length in (7, 3))
    scores = json.loads(command("eval", run.run_dir, "--set", f"task.eval_data={longer}/val.npz"))
    assert scores == pytest.approx(run.eval, abs=1e-6)
    with pytest.raises(hogwild.InputError, match="has histories of 3 events"):
        command("eval", run.run_dir, "--set", f"task.eval_data={shorter}/val.npz")


def test_generated_events_have_a_numbering_too(monkeypatch):
    monkeypatch.setattr(splits, "generate", partial(splits.generate, users=50))
    first, other = Tbsm(rows=[9999] * 3), Tbsm(data_seed=1)
    first.prepare()
    other.context.artifacts = first.context.artifacts
    with pytest.raises(hogwild.InputError, match="other training events"):
        other.prepare()


@pytest.mark.parametrize("data", ["data", "data/train.npz", None])
def test_points_per_user_needs_text_to_train_but_not_to_score(run, monkeypatch, data):
    monkeypatch.setattr(splits, "generate", partial(splits.generate, users=50))
    task = Tbsm(data=data and run.run_dir.parent / data, points_per_user=3)
    task.prepare()
    assert len(task.val_data())
    with pytest.raises(hogwild.InputError, match=r"task\.points_per_user.*--points-per-user"):
        task.train_data()


def test_user_dropout_trains_the_unknown_user_and_spares_evaluation(run):
    task = Tbsm(data=run.run_dir.parent / "data", user_dropout=0.5)
    task.prepare()
    model, batch = task.build_model(), task.train_data().__getitems__(range(200))
    task.step(model, batch)["loss"].backward()
    assert batch[0][0].all() and 60 < (model.dlrm.emb_l[0].weight.grad._indices() == 0).sum() < 140
    assert torch.equal(task.step(model.eval(), batch)["loss"], task.step(model, batch)["loss"])
