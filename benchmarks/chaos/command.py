"""The parts of the chaos benchmark, and its verdicts."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.chaos import offspring, torchrun
from benchmarks.chaos.faults import Ordeal
from benchmarks.contenders.comparison import set_option, show
from benchmarks.frame import Report, Row, report_options, spread, table
from benchmarks.tasks.options import fashion_option, located
from hogwild import config
from hogwild.errors import RunFailed

PARTS = ["children", "children-undisturbed", "launcher", "launcher-undisturbed", "torchrun"]
EPOCHS = {"children": 16, "launcher": 4}
"""Long enough on 2 cores for all the faults. A faster machine needs more."""
MAX_ACCURACY_GAP, MAX_RECOVERY_S = 0.005, 0.5

Check = tuple[str, str, bool | None]
"""What was looked at, what was found, and whether that is as promised."""


def checks(row: Row, undisturbed: Row | None) -> Iterator[Check]:
    kills = ", ".join(f"{role} {count}" for role, count in row["kills"].items())
    dealt = sum(row["kills"].values())
    late = "" if dealt == row["wanted"] else f". The run ended before all {row['wanted']}: raise --epochs"
    yield "SIGKILLs", f"{dealt} ({kills}){late}", not late
    if row["part"] == "launcher":
        yield "of them, during a save", str(row["kills_in_saves"]), row["kills_in_saves"] > 0
    if row["part"] == "children":
        hang_s = row["hang_s"]
        yield "a SIGSTOPped rank", f"replaced after {hang_s:.1f} s" if hang_s else "not dealt", bool(hang_s)
    if recovery_s := row["recovery_s"]:
        quick = statistics.median(recovery_s) < MAX_RECOVERY_S and not row.get("without_successor")
        lost = f"; {count} had no successor" if (count := row.get("without_successor")) else ""
        found = f"{spread(recovery_s):.3f}{lost}"
        yield (
            "seconds from a rank's death to its successor's step",
            found,
            None if row["part"] == "torchrun" else quick,
        )
    if row["part"] == "torchrun":
        return
    yield "samples missed", f"{row['missed']:,} of {row['samples']:,}", not row["missed"]
    yield "samples applied twice", f"{row['repeated']:,}", None
    yield "unreadable run folders", "; ".join(row["unreadable"]) or "none", not row["unreadable"]
    yield "processes, sockets or shared memory left", "; ".join(row["left"]) or "none", not row["left"]
    if undisturbed:
        close = abs(row["accuracy"] - undisturbed["accuracy"]) <= MAX_ACCURACY_GAP
        yield "accuracy", f"{row['accuracy']:.2%}; undisturbed, {undisturbed['accuracy']:.2%}", close
    else:
        yield "accuracy", f"{row['accuracy']:.2%}; no undisturbed run like it yet", None


@click.command()
@click.option("--part", "parts", multiple=True, type=click.Choice(PARTS), default=PARTS)
@fashion_option
@click.option("--workers", type=click.IntRange(min=1), default=4, help="Ranks.")
@click.option("--kills", type=click.IntRange(min=1), default=200, help="SIGKILLs of the launcher's children.")
@click.option("--launcher-kills", type=click.IntRange(min=1), default=20)
@click.option("--torchrun-kills", type=click.IntRange(min=1), default=5)
@click.option("--epochs", type=click.IntRange(min=1), help=f"Default: {EPOCHS}.")
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="Of the run, the victims and their steps."
)
@set_option
@report_options
def main(
    parts: tuple[str, ...],
    fashion_mnist: str,
    workers: int,
    kills: int,
    launcher_kills: int,
    torchrun_kills: int,
    epochs: int | None,
    seed: int,
    assignments: tuple[str, ...],
    out: Path,
    fresh: bool,
) -> None:
    """Kill a run's processes at random, and audit the result.

    Trains the mlp on Fashion-MNIST. Only processes that this command started are signalled. Exits with
    status 1 if a promise is broken.
    """
    data = located(fashion_mnist, "--fashion-mnist")
    report = Report("chaos", out, fresh)
    offspring.adopt_orphans()
    for part in parts:
        kind = part.removesuffix("-undisturbed")
        given = {"workers": workers, "epochs": epochs or EPOCHS.get(kind), "seed": seed}
        given |= config.parse_assignments(assignments)
        wanted = {"children": kills, "launcher": launcher_kills, "torchrun": torchrun_kills}.get(part, 0)
        with tempfile.TemporaryDirectory(prefix="hogwild-chaos-") as folder:
            if part == "torchrun":
                row = torchrun.kill_workers(Path(folder), data, workers, wanted, seed)
            else:
                often = {"checkpoint.every_s": 0.3} if kind == "launcher" else {}
                ordeal = Ordeal(Path(folder), {"task.data": data} | often | given, seed)
                deal = {"children": ordeal.kill_children, "launcher": ordeal.kill_launchers}.get(part)
                row = deal(wanted) if deal else ordeal.undisturbed()
        report.add({"part": part}, {"settings": given, "wanted": wanted} | row)
        show(part, row)
    blocks, broken = [], []
    for row in (row for row in report.rows if row["wanted"]):
        undisturbed = report.select(part=f"{row['part']}-undisturbed", settings=row["settings"])
        results = list(checks(row, undisturbed[0] if undisturbed else None))
        verdicts = {True: "held", False: "BROKEN", None: ""}
        blocks.append(table([row["part"], "", ""], [(*found, verdicts[held]) for *found, held in results]))
        broken += [f"{row['part']}: {what}" for what, _, held in results if held is False]
    report.publish("Chaos", *blocks)
    if broken:
        raise RunFailed(f"Not as promised: {'; '.join(broken)}.")
