"""`python -m benchmarks parity`: do several ranks reach the scores of a plain loop, and how much sooner?"""

import json
from pathlib import Path
from typing import Any

import click

from benchmarks import plain
from benchmarks.contenders import OURS
from benchmarks.frame import Report, Row, interleave, launch, machine, ratio, report_options, spread, table
from hogwild import config
from hogwild.cli.launch import launch_options, settings_from

PLAIN = "plain loop"


def _train(contender: str, settings: dict[str, Any], threads: int) -> Row:
    if contender == PLAIN:
        result = plain.train(settings, threads)
        return {"train_seconds": result["train_seconds"], "eval": result["eval"]}
    summary = launch(settings).summary
    return {"train_seconds": summary.train_seconds, "eval": summary.eval}


def _line(contender: str, rows: list[Row], metrics: list[str]) -> list[str]:
    own = [row for row in rows if row["contender"] == contender]
    ours, theirs = (
        {row["seed"]: row["train_seconds"] for row in rows if row["contender"] == name}
        for name in (contender, PLAIN)
    )
    scores = [f"{spread(row['eval'][name] for row in own):.3f}" for name in metrics]
    return [contender, *scores, f"{spread(ours.values()):.1f}", f"{ratio(theirs, ours):.2f}"]


@click.command()
@launch_options
@click.option("--seeds", type=click.IntRange(min=1), default=3, help="How many, counting up from --seed.")
@click.option(
    "--threads", type=click.IntRange(min=1), default=len(machine.cores()), help="The plain loop's threads."
)
@report_options
def main(seeds: int, threads: int, out: Path, fresh: bool, **arguments: Any) -> None:
    """Train with each seed twice, in turn: by hogwild-launch, and in a plain one-process loop.

    Takes the flags of hogwild-launch. The scores are those of the final weights. Seeds of earlier
    commands with the same settings are counted in.
    """
    settings = config.flatten(config.nest(settings_from(**arguments)))
    first, report = settings.pop("seed", None) or 0, Report("parity", out, fresh)
    case = {"settings": json.dumps(settings, sort_keys=True), "threads": threads}
    for seed, contender in interleave([OURS, PLAIN], range(first, first + seeds)):
        row = _train(contender, settings | {"seed": seed}, threads)
        report.add(case | {"contender": contender, "seed": seed}, row)
        click.echo(f"seed {seed}: {contender}: {json.dumps(row)}", err=True)
    metrics = [name for name, value in row["eval"].items() if value is not None]
    lines = [_line(contender, report.select(**case), metrics) for contender in (PLAIN, OURS)]
    report.publish(
        "Ranks beside a plain loop",
        f"`{case['settings']}`. Medians and ranges over the seeds. The plain loop has {threads} threads.",
        table(["", *metrics, "training, s", "speed-up"], lines),
    )
