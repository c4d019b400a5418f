"""A run's records in the layout of EmbodiedQA's `train_<rank>.json` and `eval_0.json`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

METRICS = ["loss", "accuracy", "mean_rank", "mean_reciprocal_rank"]
_EMA_KEEPS = 0.95

Values = Mapping[str, float | None]


def layout(updates: Iterable[tuple[Values, int]]) -> bytes:
    """For each update, given with its samples, and each metric: the mean so far, the EMA and the value."""
    stats = []
    sums, samples_so_far = dict.fromkeys(METRICS, 0.0), dict.fromkeys(METRICS, 0)
    emas: dict[str, float] = {}
    for values, samples in updates:
        triples = []
        for name in METRICS:
            if (value := values.get(name)) is not None:  # A value that was not finite is recorded as null.
                sums[name] += value * samples
                samples_so_far[name] += samples
                emas[name] = _EMA_KEEPS * emas.get(name, value) + (1 - _EMA_KEEPS) * value
            mean = sums[name] / samples_so_far[name] if samples_so_far[name] else None
            triples.append([mean, emas.get(name), value])
        stats.append(triples)
    return json.dumps({"metric_names": METRICS, "stats": stats}).encode()


def convert(run_dir: Path) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content. Upstream's rank 0 is its evaluator, which logs only its best pass."""
    for path in sorted(run_dir.glob("logs/train_*.jsonl")):
        updates = ((record["values"], record["samples"]) for record in _records(path, "train"))
        yield f"train_{int(path.stem.removeprefix('train_')) + 1}.json", layout(updates)
    for path in run_dir.glob("logs/eval.jsonl"):
        if best := [record["values"] for record in _records(path, "eval") if record["best"]]:
            yield "eval_0.json", layout([(best[-1], 1)])


def _records(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        records = (json.loads(line) for line in file if line.endswith(b"\n"))
        yield from (record for record in records if record["kind"] == kind)
