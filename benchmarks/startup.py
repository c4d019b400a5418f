"""`python -m benchmarks startup`: seconds until every rank has taken a step, and the memory by then."""

from pathlib import Path

import click

from benchmarks import charts
from benchmarks.contenders import OURS, PEERS, comparison, measures
from benchmarks.frame import Report, report_options


@click.command()
@click.option("--task", default="mlp", help="ques, mlp, cnn, tables, a built-in task or FILE.py:Class.")
@comparison.contender_option([OURS, *PEERS], default=[OURS, "fused", "one-process"])
@click.option("--workers", multiple=True, type=click.IntRange(min=1), default=[8], help="Ranks.")
@comparison.at_option
@comparison.gpus_option
@comparison.set_option
@comparison.rounds_option(5)
@report_options
def main(
    task: str,
    contenders: tuple[str, ...],
    workers: tuple[int, ...],
    points: tuple[str, ...],
    gpus: str | None,
    assignments: tuple[str, ...],
    rounds: int,
    out: Path,
    fresh: bool,
) -> None:
    """Compare the seconds from the command to the first steps, and summed PSS.

    Every contender starts in a fresh interpreter. Peers import torch once and fork their ranks, which is
    quicker than torchrun or spawn. Train once beforehand, so that hogwild's kernels are compiled.
    """
    report = Report("startup", out, fresh)
    cases = [
        comparison.Case(task, count, gpus, (*assignments, *point.split()))
        for count in workers
        for point in points or [""]
    ]
    comparison.run_rounds(report, cases, contenders, rounds, measures.startup)
    report.publish(
        "Start-up",
        "Seconds from the command until every rank has finished a step: the median and range over rounds.",
        comparison.field_table(report.rows, "startup_s", ".2f"),
        "Summed PSS, in MB.",
        comparison.field_table(report.rows, "pss_mb", ",.0f"),
        *comparison.crash_notes(report.rows),
    )
    charts.draw_if_possible(report.path)
    comparison.fail_if_ours_crashed(report.rows)
