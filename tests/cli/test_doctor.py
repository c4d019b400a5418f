import json
import os
import shlex
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import pytest

from hogwild.errors import missing_extra


def doctor(*limits, **environment):
    command = [*limits, sys.executable, "-m", "hogwild", "doctor", "--json"]
    fake = {"PYTHONPATH": str(Path(__file__).parents[1] / "fake_nvml")}
    done = subprocess.run(command, env=os.environ | fake | environment, capture_output=True, timeout=60)
    return done.returncode, json.loads(done.stdout)


def test_doctor_reports_what_this_process_may_use_and_warns_of_low_limits():
    core = max(os.sched_getaffinity(0))
    status, findings = doctor("taskset", "-c", str(core), "prlimit", "--nofile=200")
    texts = {finding["text"]: finding["level"] for finding in findings}
    assert status == 0
    assert {f["topic"] for f in findings} >= {
        "versions",
        "cores",
        "gpus",
        "memory",
        "shared memory",
        "limits",
    }
    assert texts[f"1 of {os.cpu_count()} usable ({core}), 1 physical"] == "ok"
    assert texts["open files: 200, which a run may exceed. Raise `ulimit -n`."] == "warning"


def test_doctor_goes_on_after_an_error_and_exits_with_1(tmp_path):
    (tmp_path / "file").touch()
    status, findings = doctor(HOGWILD_LEASE_DIR=str(tmp_path / "file"))
    assert (status, [f["topic"] for f in findings if f["level"] == "error"]) == (1, ["cores"])
    assert findings[-1]["topic"] == "limits"


@pytest.mark.parametrize("extra", ["server", "tensorboard", "huggingface"])
def test_a_missing_extra_names_a_command_that_needs_no_index_to_have_hogwild(extra):
    setup = ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    command = shlex.split(str(missing_extra("This", extra)).partition("Run: ")[2])
    assert command == [
        sys.executable,
        "-m",
        "pip",
        "install",
        *setup["options.extras_require"][extra].split(),
    ]
