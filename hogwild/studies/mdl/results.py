"""From each training's scores to description lengths, their spread over seeds, and agreement with rules."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hogwild.studies.mdl.plan import Plan, Training

FIND_KEYS = ("online_cross_entropy", "description_length", "examples_seen")


def _spread(values: Sequence[float]) -> dict[str, float | None]:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "std": deviation, "min": min(values), "max": max(values)}


def _code(sizes: Sequence[int], nats: Sequence[float]) -> dict[str, Any]:
    return {
        "online_cross_entropy": [
            cost / size / math.log(2) for cost, size in zip(nats, sizes[1:], strict=True)
        ],
        "description_length": math.fsum(nats) / math.log(2),
        "examples_seen": list(sizes),
        "nats_per_example": math.fsum(nats) / sum(sizes[1:]),
    }


def summarise(plan: Plan, record_of: Callable[[Training], Mapping[str, Any]]) -> list[dict[str, Any]]:
    """One entry per rule, with one run per seed. Lengths are in bits."""
    records: dict[tuple[str, int, int], Mapping[str, Any]] = {}
    for training in plan.trainings():
        record = record_of(training)
        records |= {(rule, training.seed, training.block): record for rule in training.rules}
    entries = []
    for rule in plan.rules:
        runs: list[dict[str, Any]] = [{"seed": seed} for seed in plan.seeds]
        entry: dict[str, Any] = {"rule": rule or None}
        if not plan.agreement_only:
            for run in runs:
                blocks = range(1, len(plan.sizes))
                run |= _code(
                    plan.sizes, [records[rule, run["seed"], block]["nats"][rule] for block in blocks]
                )
            for key in ("description_length", "nats_per_example"):
                entry[key] = _spread([run[key] for run in runs])
        if rule:
            for run in runs:
                run["agrees"] = records[rule, run["seed"], 1]["agrees"][rule]
            entry["agreement"] = statistics.fmean(run["agrees"] for run in runs)
        entries.append(entry | {"runs": runs})
    return entries


def find_lines(entries: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """FIND's line for each rule and seed. Where there are several, each also says which it is."""
    for entry in entries:
        for run in entry["runs"]:
            line = {key: run[key] for key in FIND_KEYS if key in run}
            if entry["rule"] is not None:
                line |= {"rule": entry["rule"], "agrees": run["agrees"]}
            yield (
                line | {"seed": run["seed"]} if entry["rule"] is not None or len(entry["runs"]) > 1 else line
            )


def summary_table(entries: Sequence[Mapping[str, Any]]) -> str:
    """A row for each rule, with means and standard deviations over the seeds."""

    def shown(spread: Mapping[str, Any]) -> str:
        return f"{spread['mean']:.5g}" + ("" if spread["std"] is None else f" \u00b1 {spread['std']:.3g}")

    rows = []
    for entry in entries:
        row = {"seeds": str(len(entry["runs"]))}
        if "description_length" in entry:
            row["description length (bits)"] = shown(entry["description_length"])
            row["nats per example"] = shown(entry["nats_per_example"])
        if entry["rule"] is not None:
            row = {"rule": entry["rule"], **row, "seeds that agree": f"{entry['agreement']:.0%}"}
        rows.append(row)
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
