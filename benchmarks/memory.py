"""`python -m benchmarks memory`: summed PSS on large tables, against what hogwild promises."""

import time
from pathlib import Path
from typing import Any

import click

from benchmarks.contenders import LABELS, OURS, PEERS, comparison, measures, start
from benchmarks.frame import MB, PeakPss, Report, Row, report_options, table

BYTES_PER_ROW = 2 * 64 * 4  # Two tables of 64 floats.
ALLOWANCE_MB = 150
"""For each process, on top of the arena and one snapshot."""


def peak(contender: str, settings: dict[str, Any], seconds: float) -> Row:
    """The peak from when every rank has stepped, until a snapshot has been scored and `seconds` passed."""
    scored = {"eval.every_steps": 200, "task.val_samples": 2560}
    with start(contender, measures.ENDLESS | scored | settings, cold=True) as started:
        measures.wait_for_records(started, measures.rank_count(contender, settings))
        scores = measures.Log(started.run_dir / "logs" / "eval.jsonl")
        until = time.monotonic() + seconds
        with PeakPss(started.pid) as watch:
            for _ in measures.polling(started):
                if time.monotonic() > until and scores.refresh():
                    break
        return {"pss_mb": watch.bytes / MB, "processes": watch.processes}


def _line(row: Row) -> list[str]:
    weights_mb = row["rows"] * BYTES_PER_ROW / MB
    start = [LABELS[row["contender"]], str(row["workers"]), f"{weights_mb:,.0f}"]
    if "crashed" in row:
        return [*start, "crashed", "-", "-"]
    bound_mb = 3 * weights_mb + ALLOWANCE_MB * row["processes"]  # Weights, Adagrad's sums and the snapshot.
    verdict = f"{bound_mb:,.0f}: {'held' if row['pss_mb'] <= bound_mb else 'MISSED'}"
    return [
        *start,
        f"{row['pss_mb']:,.0f}",
        str(row["processes"]),
        verdict if row["contender"] == OURS else "",
    ]


@click.command()
@click.option("--rows", type=click.IntRange(min=1), default=2_097_152, help="Of each of the two tables.")
@click.option("--workers", type=click.IntRange(min=1), default=8, help="Ranks.")
@comparison.contender_option([OURS, *PEERS], default=[OURS, "stock"])
@click.option("--seconds", type=click.FloatRange(min=0), default=5.0, help="How long to watch.")
@report_options
def main(
    rows: int, workers: int, contenders: tuple[str, ...], seconds: float, out: Path, fresh: bool
) -> None:
    """Measure the peak memory of training and scoring `tables`.

    Take care with ddp and eqa-loop: each of their ranks has its own copy of the tables.
    """
    report = Report("memory", out, fresh)
    case = comparison.Case("tables", workers, None, (f"task.rows={rows}",))
    for contender in filter(case.suits, contenders):
        row = measures.or_crash(peak, contender, case.settings, seconds)
        report.add(case.key | {"rows": rows, "contender": contender}, row)
        comparison.show(contender, row)
    header = ["", "ranks", "tables, MB", "peak PSS, MB", "processes", "bound, MB"]
    report.publish(
        "Memory",
        f"The bound is the arena, one snapshot and {ALLOWANCE_MB} MB a process.",
        table(header, map(_line, report.rows)),
        *comparison.crash_notes(report.rows),
    )
    comparison.fail_if_ours_crashed(report.rows)
