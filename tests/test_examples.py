"""The examples run as their docstrings say, and learn."""

from hogwild.runs.summary import read_summary
from tests.launching import ROOT, command


def run(folder, *arguments):
    with command(arguments, folder) as example:
        assert example.wait() == 0, example.output
    (run_dir,) = (folder / "runs").iterdir()
    return read_summary(run_dir)


def test_spirals(tmp_path):
    assert run(tmp_path, ROOT / "examples/spirals.py").eval["accuracy"] > 0.97


def test_factorisation(tmp_path):
    task = f"{ROOT}/examples/factorisation.py:Factorisation"
    result = run(tmp_path, "-m", "hogwild", "launch", "--task", task, "--workers", "2")
    assert result.eval["rmse"] < 0.5  # Always guessing the mean gives 1.


def test_a3c(tmp_path):
    result = run(tmp_path, ROOT / "examples/a3c.py")
    assert result.best["eval"]["reward"] >= 475  # A random policy gets about 22.
    assert result.counters["episodes"] > 10
