"""`python -m benchmarks staleness`: the quality that many ranks reach on the samples that one rank gets."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from benchmarks import charts
from benchmarks.contenders.comparison import gpus_option, show
from benchmarks.frame import Report, Row, launch, report_options, table
from benchmarks.tasks import FASHION, RATINGS
from benchmarks.tasks.options import fashion_option, located, ratings_option
from hogwild import config
from hogwild.errors import RunFailed

_FALLING = {"schedule.kind": "linear", "schedule.hold": 0.5, "schedule.final_scale": 0.02}
TRIALS: dict[str, dict[str, Any]] = {
    "mlp": {"task.name": FASHION, "epochs": 2, "optimizer": "adam", "lr": 1e-3, **_FALLING},
    "cnn": {
        "task.name": FASHION,
        "task.model": "cnn",
        "epochs": 1,
        "optimizer": "sgd",
        "optim.momentum": 0.9,
        "lr": 0.02,
        **_FALLING,
    },
    "ratings": {"task.name": RATINGS, "epochs": 4, "optimizer": "adagrad", "lr": 0.05},
    "eqa": {"task.name": "eqa"},
}
METRICS = {"mlp": "accuracy", "cnn": "accuracy", "ratings": "rmse", "eqa": "accuracy"}


def measure(settings: dict[str, Any], metric: str) -> Row:
    try:
        summary = launch({"eval.every_epochs": 0} | settings).summary
    except RunFailed as failure:  # Staleness can make a run diverge, and that is a result.
        return {"crashed": str(failure)}
    return {
        "score": summary.eval[metric],
        "staleness": summary.staleness["mean"],
        "staleness_p99": summary.staleness["p99"],
        "remedy": summary.staleness_remedy,
        "samples": summary.samples,
        "samples_per_s": summary.samples_per_s,
        "skipped_steps": summary.skipped_steps,
    }


def _scores(rows: Sequence[Row]) -> list[float]:
    return [row["score"] for row in rows if row.get("score") is not None]


def _line(report: Report, key: Row) -> list[str]:
    rows = report.select(**key)
    start = [key["variant"] or "default", str(key["workers"]), f"{len(_scores(rows))} of {len(rows)}"]
    if not (scores := _scores(rows)):
        return [*start, "failed", "-", "-", "-", "-"]
    scale, digits = (100, 2) if METRICS[key["workload"]] == "accuracy" else (1, 4)
    mean = scale * statistics.mean(scores)
    error = (
        f" ± {scale * statistics.stdev(scores) / len(scores) ** 0.5:.{digits}f}" if len(scores) > 1 else ""
    )
    alone = key | {"workers": 1}
    base = _scores(report.select(**alone) or report.select(**alone | {"variant": ""}))
    change = f"{mean - scale * statistics.mean(base):+.{digits}f}" if base else "-"
    typical = [
        format(statistics.median(row[field] for row in rows if field in row), spec)
        for field, spec in (("staleness", ".1f"), ("staleness_p99", ".0f"), ("samples_per_s", ",.0f"))
    ]
    return [*start, f"{mean:.{digits}f}{error}", change, *typical]


def _tables(report: Report) -> list[str]:
    blocks = []
    for workload, gpus in dict.fromkeys((row["workload"], row["gpus"]) for row in report.rows):
        case = {"workload": workload, "gpus": gpus}
        points = sorted({(row["workers"], row["variant"]) for row in report.select(**case)})
        lines = [
            _line(report, case | {"workers": workers, "variant": variant}) for workers, variant in points
        ]
        header = ["", "ranks", "seeds", METRICS[workload], "against 1 rank", "staleness", "p99", "samples/s"]
        title = (
            f"`{workload}`{f' on GPU {gpus}' if gpus else ''}: the mean over seeds, and its standard error."
        )
        blocks += [title, table(header, lines)]
    return blocks


@click.command()
@click.option("--workload", "workloads", multiple=True, type=click.Choice(list(TRIALS)), default=["mlp"])
@click.option("--workers", multiple=True, type=click.IntRange(min=1), default=[1, 8, 32], help="Ranks.")
@click.option("--seed", "seeds", multiple=True, type=click.IntRange(min=0), default=range(5))
@click.option(
    "--variant",
    "variants",
    multiple=True,
    metavar="'KEY=VALUE ...'",
    help="Settings to compare; '' is the defaults. Default: only those.",
)
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Added to every variant.")
@click.option("--missing", is_flag=True, help="Skip the runs that the report already has.")
@gpus_option
@fashion_option
@ratings_option
@report_options
def main(
    workloads: tuple[str, ...],
    workers: tuple[int, ...],
    seeds: tuple[int, ...],
    variants: tuple[str, ...],
    assignments: tuple[str, ...],
    missing: bool,
    gpus: str | None,
    fashion_mnist: str,
    ratings: str | None,
    out: Path,
    fresh: bool,
) -> None:
    """Measure what staleness costs, and what a remedy wins back.

    mlp: Fashion-MNIST, 2 epochs of Adam. cnn: the same data, 1 epoch of SGD with momentum. In both the rate
    falls to 2% over the second half. ratings: sparse factorisation, 4 epochs of Adagrad.
    eqa: the run that the built-in task makes with its defaults.
    """
    flags = {FASHION: (fashion_mnist, "--fashion-mnist"), RATINGS: (ratings, "--ratings")}
    tasks = {name: TRIALS[name]["task.name"] for name in workloads}
    data = {name: located(*flags[task]) for name, task in tasks.items() if task in flags}
    report = Report("staleness", out, fresh)
    for seed, workload, count, variant in itertools.product(seeds, workloads, workers, variants or [""]):
        words = [*assignments, *variant.split()]
        key = {"workload": workload, "gpus": gpus, "workers": count, "variant": " ".join(words), "seed": seed}
        if missing and report.select(**key):
            continue
        given = config.parse_assignments(words) | {"workers": count, "seed": seed, "gpus": gpus}
        row = measure(TRIALS[workload] | {"task.data": data.get(workload)} | given, METRICS[workload])
        report.add(key, row)
        show(f"{workload}, {count} ranks, seed {seed}, {key['variant'] or 'default'}", row)
    report.publish("Staleness", *_tables(report))
    charts.draw_if_possible(report.path)
