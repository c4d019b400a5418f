"""`python -m benchmarks throughput`: samples/s of hogwild, its peers and the ceiling."""

from functools import partial
from pathlib import Path

import click

from benchmarks import charts
from benchmarks.contenders import comparison, measures
from benchmarks.contenders.comparison import Case
from benchmarks.frame import Report, report_options
from benchmarks.tasks import SYNTHETIC


@click.command()
@click.option(
    "--workload", "workloads", multiple=True, type=click.Choice(list(SYNTHETIC)), help="Default: all."
)
@click.option("--task", metavar="FILE.py:Class", help="Your own task, or a built-in one, in their place.")
@comparison.contender_option(comparison.CONTENDERS)
@comparison.workers_option
@comparison.gpus_option
@comparison.set_option
@comparison.rounds_option
@comparison.window_options
@report_options
def main(
    workloads: tuple[str, ...],
    task: str | None,
    contenders: tuple[str, ...],
    workers: int,
    gpus: str | None,
    assignments: tuple[str, ...],
    rounds: int,
    warmup: float,
    seconds: float,
    out: Path,
    fresh: bool,
) -> None:
    """Compare samples/s with the peers and the ceiling."""
    report = Report("throughput", out, fresh)
    measure = partial(measures.throughput, warmup_s=warmup, seconds=seconds)
    for workload in [*workloads, *filter(None, [task])] or SYNTHETIC:
        comparison.run_rounds(
            report, [Case(workload, workers, gpus, assignments)], contenders, rounds, measure
        )
    report.publish(
        "Throughput",
        "Samples/s: the median and range over rounds.",
        comparison.field_table(report.rows, "samples_per_s", ",.0f"),
        "hogwild's rate over each rival's, round by round.",
        comparison.ratio_table(report.rows),
        "Summed PSS, in MB.",
        comparison.field_table(report.rows, "pss_mb", ",.0f"),
        *comparison.crash_notes(report.rows),
    )
    charts.draw_if_possible(report.path)
    comparison.fail_if_ours_crashed(report.rows)
