"""The Slurm script, with a stand-in for scontrol."""

import os
import signal
import subprocess
import sys

from hogwild.runs.live import read_status
from tests.launching import ROOT, wait_for


def test_the_signal_checkpoints_and_requeues_and_the_same_line_finishes(tmp_path):
    programs = {
        "scontrol": f'echo "$@" >> {tmp_path}/asked',
        "hogwild-launch": f'exec {sys.executable} -m hogwild launch "$@"',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "2"}
    (slow := tmp_path / "slow").touch()
    flags = f"--task tests/server/tasks.py:Line --workers 0 --max-steps 600 --set task.slow={slow}"
    flags += f" --run-dir {tmp_path}/run"
    line = ["bash", ROOT / "launch/slurm.sbatch", *flags.split()]
    with subprocess.Popen(line, env=os.environ | slurm, cwd=ROOT) as job:
        wait_for(lambda: (tmp_path / "run/live.json").exists())
        job.send_signal(signal.SIGUSR1)
    assert (job.returncode, read_status(tmp_path / "run")["status"]) == (138, "stopped")
    slow.unlink()
    assert subprocess.run(line, env=os.environ | slurm, cwd=ROOT).returncode == 0
    assert read_status(tmp_path / "run")["steps"] == 600
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
