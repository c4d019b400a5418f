"""`python -m benchmarks startup`: seconds from the command until every rank has taken a step."""

from pathlib import Path

import click

from benchmarks.contenders import OURS, PEERS, comparison, measures
from benchmarks.frame import Report, report_options


@click.command()
@click.option("--task", default="mlp", help="ques, mlp, cnn, tables, a built-in task or FILE.py:Class.")
@comparison.contender_option([OURS, *PEERS], default=[OURS, "fused", "one-process"])
@click.option("--workers", multiple=True, type=click.IntRange(min=1), default=[8], help="Ranks.")
@comparison.gpus_option
@comparison.set_option
@comparison.rounds_option
@report_options
def main(
    task: str,
    contenders: tuple[str, ...],
    workers: tuple[int, ...],
    gpus: str | None,
    assignments: tuple[str, ...],
    rounds: int,
    out: Path,
    fresh: bool,
) -> None:
    """Compare the seconds from the command to the first steps.

    Every contender starts in a fresh interpreter. Peers import torch once and fork their ranks, which is
    quicker than torchrun or spawn. Train once beforehand, so that hogwild's kernels are compiled.
    """
    report = Report("startup", out, fresh)
    cases = [comparison.Case(task, count, gpus, assignments) for count in workers]
    comparison.run_rounds(report, cases, contenders, rounds, measures.startup)
    report.publish(
        "Start-up",
        "Seconds from the command until every rank has finished a step: the median and range over rounds.",
        comparison.field_table(report.rows, "startup_s", ".2f"),
        *comparison.crash_notes(report.rows),
    )
    comparison.fail_if_ours_crashed(report.rows)
