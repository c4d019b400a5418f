"""The command, and the verdict on each part."""

import statistics
from collections.abc import Callable
from pathlib import Path

import click

from benchmarks.frame import Report, Row, report_options, spread, table
from benchmarks.soak import history, kills, leaks, watching
from benchmarks.soak.server import Server

MAX_GROWTH_MB = 2.0
MAX_REQUEST_MS, MAX_COMMAND_MS = 200, 500
MAX_SLOWDOWN = 0.03
Line = tuple[str, str, bool | None]
"""What was measured, the figure, and whether it is within its bound if it has one."""


def _kills(row: Row) -> list[Line]:
    faults = ("lost", "doubled", "misreported", "clashes")
    return [
        (
            f"{row['jobs']} jobs, {row['kills']} SIGKILLs of the server",
            ", ".join(f"{row[fault]} {fault}" for fault in faults),
            not any(row[fault] for fault in faults),
        ),
        ("Jobs running at a kill; submissions cut off by one", f"{row['outlived']}; {row['resent']}", None),
    ]


def _leaks(row: Row) -> list[Line]:
    jobs, sizes, fds = ([sample[key] for sample in row["samples"]] for key in ("jobs", "rss_mb", "fds"))
    flat = sizes[-1] - sizes[len(sizes) // 2 - 1] <= MAX_GROWTH_MB
    return [
        (f"RSS in MB after {', '.join(map(str, jobs))} jobs", ", ".join(f"{mb:.1f}" for mb in sizes), flat),
        ("Open descriptors then", ", ".join(map(str, fds)), max(fds) <= fds[0]),
    ]


def _history(row: Row) -> list[Line]:
    first = f"First chart of {row['records']:,} records, beside {row['jobs']:,} jobs"
    lines: list[Line] = [(first, f"{row['cold_ms'] / 1000:.1f} s", None)]
    for prefix, part, bound_ms in (
        ("GET", "requests", MAX_REQUEST_MS),
        ("hogwild", "commands", MAX_COMMAND_MS),
    ):
        lines += [
            (f"{prefix} {name}", f"{spread(times):.0f} ms", statistics.median(times) < bound_ms)
            for name, times in row[part].items()
        ]
    return lines


def _watching(row: Row) -> list[Line]:
    losses = [1 - watched / alone for watched, alone in zip(row["watched"], row["alone"], strict=True)]
    loss = 1 - sum(row["watched"]) / sum(row["alone"])
    error = statistics.stdev(losses) / len(losses) ** 0.5
    return [
        (
            f"Slowdown of {row['ranks']} ranks while watched, ± standard error of {len(losses)} rounds",
            f"{loss:.1%} ± {error:.1%}",
            loss <= MAX_SLOWDOWN,
        ),
        ("The server's share of the cores meanwhile", f"{row['cpu_share']:.1%}", None),
    ]


PARTS: dict[str, Callable[[Row], list[Line]]] = {
    "kills": _kills,
    "leaks": _leaks,
    "history": _history,
    "watching": _watching,
}


@click.command()
@click.option("--only", multiple=True, type=click.Choice(list(PARTS)), help="Measure just this part.")
@click.option("--jobs", type=click.IntRange(6, 5000), default=300, help="Short jobs, for `kills`.")
@click.option("--kills", "kill_count", type=click.IntRange(1), default=20, help="SIGKILLs of the server.")
@click.option("--leak-jobs", type=click.IntRange(6), default=2400, help="Jobs, for `leaks`.")
@click.option("--finished", type=click.IntRange(2), default=5000, help="Finished jobs, for `history`.")
@click.option("--records", type=click.IntRange(1), default=1_000_000, help="The long run's, for `history`.")
@click.option("--rounds", type=click.IntRange(2), default=25, help="Pairs of windows, for `watching`.")
@click.option("--seed", type=int, default=0)
@report_options
def main(
    only: tuple[str, ...],
    jobs: int,
    kill_count: int,
    leak_jobs: int,
    finished: int,
    records: int,
    rounds: int,
    seed: int,
    out: Path,
    fresh: bool,
) -> None:
    """Kill the lab server, fill it and watch a run through it. Exits with 1 if a bound is missed."""
    if kill_count > jobs:
        raise click.UsageError("Each kill is set off by a job, so --kills cannot be above --jobs.")
    report = Report("soak", out, fresh)
    measures: dict[str, Callable[[Server], Row]] = {
        "kills": lambda server: kills.measure(server, jobs, kill_count, seed),
        "leaks": lambda server: leaks.measure(server, leak_jobs),
        "history": lambda server: history.measure(server, finished, records),
        "watching": lambda server: watching.measure(server, rounds),
    }
    for part in only or PARTS:
        click.echo(f"Measuring {part}.", err=True)
        with Server() as server:
            report.add({"part": part}, measures[part](server))
    lines = [line for part, judge in PARTS.items() for row in report.select(part=part) for line in judge(row)]
    verdicts = {True: "held", False: "MISSED", None: ""}
    report.publish(
        "The lab server",
        f"Bounds: no fault; at most {MAX_GROWTH_MB:g} MB of growth over the last half of the jobs; a median "
        f"under {MAX_REQUEST_MS} ms a request and {MAX_COMMAND_MS} ms a command; {MAX_SLOWDOWN:.0%} slower.",
        table(["", "measured", "bound"], [(what, figure, verdicts[held]) for what, figure, held in lines]),
    )
    if any(held is False for *_, held in lines):
        raise SystemExit(1)
