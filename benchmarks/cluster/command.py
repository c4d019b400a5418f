"""The cases of the cluster benchmark, and its tables."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks.cluster import runs
from benchmarks.contenders.comparison import show
from benchmarks.frame import MB, Report, Row, interleave, ratio, report_options, spread, table
from benchmarks.tasks import FASHION, SYNTHETIC
from benchmarks.tasks.options import fashion_option, located

ROUND_TRIP_S = 0.02
TABLE_ROWS = (200_000, 2_000_000)
PARTS = ("speed", "combine", "tables", "partition")
_TRIAL = {"task.name": FASHION, "epochs": 2, "eval.every_epochs": 0}
_TRIAL |= {"schedule.kind": "linear", "schedule.hold": 0.5, "schedule.final_scale": 0.02}


def _cases(part: str, data: str, seed: int) -> dict[str, Callable[[], Row]]:
    trial: dict[str, Any] = _TRIAL | {"task.data": data, "seed": seed}
    if part == "speed":
        return {
            "one host": partial(runs.hogwild, trial, 1),
            "two hosts": partial(runs.hogwild, trial, 2),
            "two hosts, 20 ms": partial(runs.hogwild, trial, 2, ROUND_TRIP_S),
            "DDP": partial(runs.ddp, data, 0.0),
            "DDP, 20 ms": partial(runs.ddp, data, ROUND_TRIP_S),
        }
    if part == "combine":
        rules = ("adaptive", "mean", "sum", "momentum")
        return {rule: partial(runs.hogwild, trial | {"cluster.combine": rule}, 2) for rule in rules}
    if part == "tables":
        tables = {
            "task.name": SYNTHETIC["tables"],
            "task.samples": 256_000,
            "epochs": 1,
            "cluster.interval_s": 0.1,
        }
        return {
            f"{rows:,} rows": partial(runs.hogwild, tables | {"task.rows": rows}, 2) for rows in TABLE_ROWS
        }
    return {"partition": partial(runs.partition, trial)}


def _table(report: Report, part: str, columns: dict[str, Callable[[Row], float | None]], spec: str) -> str:
    def cell(rows: list[Row], read: Callable[[Row], float | None]) -> str:
        values = [value for row in rows if (value := read(row)) is not None]
        return f"{spread(values):{spec}}" if values else ""

    cases = {row["case"]: report.select(part=part, case=row["case"]) for row in report.select(part=part)}
    return table(
        [part, *columns], ([case, *(cell(rows, c) for c in columns.values())] for case, rows in cases.items())
    )


def _publish(report: Report) -> None:
    def speeds(case: str) -> dict[int, float]:
        return {row["round"]: row["samples_per_s"] for row in report.select(part="speed", case=case)}

    quality: dict[str, Callable[[Row], float | None]] = {
        "thousand samples/s": lambda row: row["samples_per_s"] / 1000,
        "accuracy, %": lambda row: row.get("accuracy") and 100 * row["accuracy"],
        "rounds": lambda row: row.get("rounds"),
    }
    traffic: dict[str, Callable[[Row], float | None]] = {
        "thousand rows sent": lambda row: row["rows"] / 1000,
        "MB on the link": lambda row: row["sent_bytes"] / MB,
        "bytes a row": lambda row: row["sent_bytes"] / row["rows"],
    }
    recovery: dict[str, Callable[[Row], float | None]] = {
        "noticed after, s": lambda row: row["noticed_s"],
        "training again after, s": lambda row: row["resumed_s"],
        "thousand samples": lambda row: row["samples"] / 1000,
        "accuracy, %": quality["accuracy, %"],
    }
    columns = {"speed": quality, "combine": quality, "tables": traffic, "partition": recovery}
    blocks = [_table(report, part, columns[part], ".2f") for part in PARTS if report.select(part=part)]
    for above, below in (("two hosts", "one host"), ("two hosts, 20 ms", "two hosts"), ("two hosts", "DDP")):
        if (times := ratio(speeds(above), speeds(below))) is not None:
            blocks.append(f"Samples/s of {above} over {below}: {times:.2f}.")
    report.publish("Two hosts", *blocks)


@click.command()
@click.option("--only", multiple=True, type=click.Choice(PARTS), help="Default: all parts.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="Each has its own seed.")
@click.option("--first-round", type=click.IntRange(min=0), default=0, help="To add to earlier results.")
@fashion_option
@report_options
def main(
    only: tuple[str, ...], rounds: int, first_round: int, fashion_mnist: str, out: Path, fresh: bool
) -> None:
    """Measure two hosts of one core each, in network namespaces. It needs root, and iproute2."""
    report, data = Report("cluster", out, fresh), located(fashion_mnist, "--fashion-mnist")
    for part in only or PARTS:
        for number, case in interleave(list(_cases(part, data, 0)), range(first_round, first_round + rounds)):
            row = _cases(part, data, number)[case]()
            report.add({"part": part, "case": case, "round": number}, row)
            show(case, row)
    _publish(report)
