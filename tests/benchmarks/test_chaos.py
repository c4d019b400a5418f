"""A short, seeded run of the chaos benchmark. How fast a rank is replaced is the benchmark's to judge."""

import json
import struct
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.chaos.command import checks
from benchmarks.frame.launcher import child_environment

SAMPLES, EPOCHS = 320, 20


@pytest.fixture
def data(tmp_path):
    generator = np.random.default_rng(0)
    for split in ("train", "t10k"):
        labels = generator.integers(10, size=SAMPLES, dtype=np.uint8)
        images = generator.integers(60, size=(SAMPLES, 28, 28), dtype=np.uint8)
        images[np.arange(SAMPLES), labels] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (tmp_path / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    return tmp_path


def chaos(data, *options):
    command = [sys.executable, "-m", "benchmarks", "chaos", "--fashion-mnist", data, "--out", data, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=170, env=child_environment())
    assert (data / "chaos.json").exists(), result.stderr
    (row,) = json.loads((data / "chaos.json").read_text())["rows"]
    assert (row["samples"], row["missed"]) == (SAMPLES * EPOCHS, 0)
    assert row["unreadable"] == []
    assert [item for item in row["left"] if not item.startswith("shared memory")] == []  # Others use it too.
    assert row["accuracy"] > 0.95
    return row


def test_killed_and_stopped_children_cost_no_sample(data):
    options = ["--set=task.brake_s=0.7", "--set=hang_timeout_s=3.0", "--workers=2", f"--epochs={EPOCHS}"]
    row = chaos(data, "--part=children", "--kills=5", *options)
    assert row["kills"] == {"rank": 2, "evaluator": 1, "collector": 1, "fork server": 1}
    assert row["hang_s"] and len(row["recovery_s"]) == 2
    assert row["repeated"] <= 3 * 32  # Each of the three ranks held one batch.


def test_killed_launchers_cost_no_sample_and_repeat_none(data):
    options = ["--set=task.brake_s=0.3", "--workers=2", f"--epochs={EPOCHS}"]
    row = chaos(data, "--part=launcher", "--launcher-kills=2", *options)
    assert (row["kills"], row["repeated"]) == ({"launcher": 2}, 0)


GOOD = {"part": "children", "wanted": 2, "kills": {"rank": 2}, "hang_s": 5.1, "recovery_s": [0.1, 0.2]}
GOOD |= {"samples": 9, "missed": 0, "repeated": 1, "unreadable": [], "left": [], "accuracy": 0.9}


@pytest.mark.parametrize(
    "fault",
    [
        {},
        {"kills": {"rank": 1}},
        {"hang_s": None},
        {"recovery_s": [0.6]},
        {"without_successor": 1},
        {"missed": 1},
        {"unreadable": ["torn"]},
        {"left": ["process 1"]},
        {"accuracy": 0.89},
        {"part": "launcher", "kills_in_saves": 0},
    ],
    ids=str,
)
def test_each_broken_promise_fails_one_check(fault):
    assert [held for _, _, held in checks(GOOD | fault, GOOD)].count(False) == bool(fault)
