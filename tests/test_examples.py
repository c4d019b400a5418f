"""The examples run as their docstrings say, and learn."""

from pathlib import Path

import pytest

import hogwild
from hogwild.runs.summary import read_summary
from tests.launching import ROOT, run_here, run_script

FACTORISATION = ["launch", "--task", f"{ROOT}/examples/factorisation.py:Factorisation"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def result():
    (run_dir,) = Path("runs").iterdir()
    return read_summary(run_dir)


def test_spirals():
    run_script(ROOT / "examples/spirals.py")
    assert result().eval["accuracy"] > 0.97


def test_factorisation():
    assert run_here(*FACTORISATION, "--workers", 2, "--epochs", 2) == 0
    assert result().eval["rmse"] < 0.5  # Always guessing the mean gives 1.


@pytest.mark.parametrize(
    ("header", "row"), [("userId,movieId,rating\n", "u{},{},4\n"), ("", "{}::{}::4::0\n")]
)
def test_factorisation_reads_each_row(header, row):
    Path("ratings").write_text(header + "".join(row.format(i, i % 3) for i in range(20)))
    assert run_here(*FACTORISATION, "--workers", 0, "--epochs", 1, "--set", "task.ratings=ratings") == 0
    assert len(hogwild.load_state_dict(result().run_dir)["users.weight"]) == 20


def test_a3c(monkeypatch):
    def sooner(*args, eval, spawn=hogwild.spawn, **settings):
        return spawn(*args, eval=eval | {"target": 150}, **settings)

    monkeypatch.setattr(hogwild, "spawn", sooner)
    run_script(ROOT / "examples/a3c.py")
    assert result().best["eval"]["reward"] >= 150  # A random policy gets about 22.
    assert result().counters["episodes"] > 10
