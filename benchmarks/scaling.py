"""`python -m benchmarks scaling`: how speed follows ranks, rows, data and options."""

from pathlib import Path

import click

from benchmarks import charts
from benchmarks.contenders import OURS, comparison
from benchmarks.contenders.comparison import Case
from benchmarks.frame import Report, Row, ratio, report_options, table

AXES = {"workers": "mlp", "rows": "tables", "data": "mlp", "options": "cnn"}
"""Each with the workload that it is measured on by default."""
RANKS = (1, 2, 4, 8, 16, 32)
VALUES = {
    "rows": ("task.rows=200000", "task.rows=2000000"),
    "data": ("task.samples=16000", "task.samples=160000"),
    "options": (
        "",
        "compute.channels_last=true",
        "compute.autocast=bf16",
        "compute.autocast=bf16 compute.channels_last=true",
        "compute.compile=true",
    ),
}


def _against_first(rows: list[Row]) -> str:
    cases = comparison.by_case(rows)
    first = comparison.figures(next(iter(cases.values())), OURS)
    lines = []
    for name, case in cases.items():
        change = ratio(comparison.figures(case, OURS), first)
        lines.append([name, f"{change:.2f}" if change else "-"])
    return table(["hogwild", "times the first line's rate"], lines)


@click.command()
@click.argument("axis", type=click.Choice(list(AXES)))
@click.option("--task", help="ques, mlp, cnn, tables, a built-in task or FILE.py:Class. Default: by axis.")
@click.option(
    "--at",
    "points",
    multiple=True,
    help="The points, in place of the usual ones: a number of ranks, or 'KEY=VALUE KEY=VALUE'.",
)
@comparison.contender_option(comparison.CONTENDERS, default=[OURS, "stock", "fused"])
@comparison.workers_option
@comparison.gpus_option
@comparison.set_option
@comparison.rounds_option(9)
@comparison.window_options
@report_options
def main(
    axis: str,
    task: str | None,
    points: tuple[str, ...],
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
    """Vary the ranks, the table rows, the data or the compute options.

    Every contender gets the same options, and all points share the same interleaved rounds.
    `startup` has the memory and the start-up at such points.
    """
    task = task or AXES[axis]
    if axis == "workers":
        counts = [click.IntRange(min=1)(point) for point in points] or RANKS
        cases = [Case(task, count, gpus, assignments) for count in counts]
    else:
        cases = [
            Case(task, workers, gpus, (*assignments, *point.split())) for point in points or VALUES[axis]
        ]
    report = Report(f"scaling-{axis}", out, fresh)
    report.drop(workload=task, gpus=gpus)  # Its first line is what the others are compared with.
    comparison.take_turns(report, cases, contenders, rounds, (warmup, seconds))
    series = dict.fromkeys((row["workload"], row["gpus"]) for row in report.rows)
    report.publish(
        f"Scaling: {axis}",
        "Samples/s: the median and range over rounds.",
        comparison.field_table(report.rows, "samples_per_s", ",.0f"),
        "hogwild's rate over each rival's, round by round.",
        comparison.ratio_table(report.rows),
        *(_against_first(report.select(workload=workload, gpus=devices)) for workload, devices in series),
        *comparison.disturbance_notes(report.rows),
        *comparison.crash_notes(report.rows),
    )
    charts.draw_if_possible(report.path)
    comparison.fail_if_ours_crashed(report.rows)
