"""`python -m benchmarks mdl`: how much faster several workers finish one study than one does."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from benchmarks.frame import Report, interleave, ratio, report_options, spread, table
from benchmarks.frame.launcher import ROOT
from hogwild.errors import RunFailed
from hogwild.studies.mdl.find import write_tasks

TIMEOUT_S = 3600


def run_study(workers: int, seeds: int, updates: int) -> tuple[float, str]:
    """The seconds that the whole command takes, start-up and chart included, and what it prints."""
    with tempfile.TemporaryDirectory(prefix="hogwild-benchmark-") as scratch:
        (folder,) = write_tasks(Path(scratch), ["hierar-or-linear"], [4])
        command = [sys.executable, "-m", "hogwild", "mdl", ROOT / "configs/mdl-transformer.toml"]
        command += ["--rules", folder / "hierar", "--block-size", 4, "--run-dir", Path(scratch, "study")]
        command += ["--workers", workers, "--seeds", seeds, "--max-steps", updates]
        started = time.perf_counter()
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=TIMEOUT_S)
        seconds = time.perf_counter() - started
    if done.returncode:
        raise RunFailed(f"hogwild mdl ended with status {done.returncode}:\n{done.stderr[-4000:]}")
    return seconds, done.stdout


@click.command(context_settings={"show_default": True})
@click.option("--workers", type=click.IntRange(min=2), default=2, help="To compare with one.")
@click.option("--seeds", type=click.IntRange(min=1), default=2, help="Each is four trainings.")
@click.option("--updates", type=click.IntRange(min=1), default=3000, help="Per training.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
@click.option("--first-round", type=click.IntRange(min=0), default=0, help="To add to earlier rounds.")
@report_options
def main(
    workers: int, seeds: int, updates: int, rounds: int, first_round: int, out: Path, fresh: bool
) -> None:
    """Time hogwild mdl with one worker and with several, on FIND's Transformer and hierar-or-linear."""
    report, study = Report("mdl", out, fresh), {"seeds": seeds, "updates": updates}
    for number, count in interleave([1, workers], range(first_round, first_round + rounds)):
        seconds, printed = run_study(count, seeds, updates)
        report.add({**study, "workers": count, "round": number}, {"seconds": seconds, "printed": printed})
    times = {
        n: {row["round"]: row["seconds"] for row in report.select(**study, workers=n)} for n in (1, workers)
    }
    rows = [[n, f"{spread(each.values()):.1f}", f"{ratio(times[1], each):.2f}"] for n, each in times.items()]
    if len({row["printed"] for row in report.select(**study)}) > 1:
        raise RunFailed(f"The runs of one study printed different results. See {report.path}.")
    report.publish(
        "Description length: workers side by side",
        table(["workers", "seconds", "speed-up"], rows),
        f"{4 * seeds} trainings of {updates} updates. Every run printed the same lengths, to the last digit.",
    )
