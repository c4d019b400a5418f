"""Which charts a run has, and which a comparison of runs. They are plain JSON; charts.js draws them."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hogwild import config
from hogwild.errors import InputError
from hogwild.runs.charts.series import MAX_CURVES, Array, Key, Points, Series, SeriesCache, inside

Chart = dict[str, Any]
Curves = Mapping[Key, Points]

_ENGINE = {
    "samples_per_s": ("Speed of a rank", "samples/s"),
    "staleness": ("Staleness", "updates"),
    "lr": ("Learning rate", ""),
    "grad_norm": ("Gradient norm", ""),
    "skipped_steps": ("Skipped steps", "%"),
    "cache_hits": ("Cache hits so far", "%"),
    "cache_mb": ("Cache in use", "MiB"),
}
_STEP_PARTS = {"data_s": "data", "compute_s": "forward and backward", "update_s": "update"}
_SAME_EXPERIMENT = ("seed", "gpus")


@dataclass(frozen=True)
class Run:
    name: str
    run_dir: Path


def charts_of(runs: Sequence[Run], cache: SeriesCache, *, compare: bool) -> dict[str, Any]:
    """`charts`, and `problems` with the runs' files. One run that is not compared also has `events`."""
    result: dict[str, Any] = {"charts": [], "events": [], "problems": []}
    compared = []
    for run in runs:
        try:
            with cache.current(run.run_dir) as series:
                curves = {
                    key: points for key, curve in series.curves.items() if len((points := curve.points()).x)
                }
                if series.left_out:
                    result["problems"].append(
                        f"{run.name} has over {MAX_CURVES} curves. The rest are left out."
                    )
                if not compare:
                    result |= {"charts": _run_charts(curves, series), "events": list(series.events)}
                elif curves:
                    compared.append((run, curves))
        except InputError as error:
            result["problems"].append(str(error))
    return result | {"charts": _comparison(compared)} if compare else result


def _rounded(values: Array, digits: int = 6) -> list[float]:
    with np.errstate(divide="ignore"):
        scale = 10.0 ** np.clip(digits - 1 - np.floor(np.log10(np.abs(values))), 0, 22)
    rounded: list[float] = np.where(scale < 1e22, np.round(values * scale) / scale, values).tolist()
    return rounded


def _line(
    name: str, colour: int, points: Points, *, band: bool = False, dots: bool = False
) -> dict[str, Any]:
    line = {"name": name, "colour": colour, "dots": dots, "x": np.round(points.x).astype(int).tolist()}
    line["y"] = _rounded(points.y)
    if band and (points.low < points.high).any():
        line |= {"low": _rounded(points.low, 4), "high": _rounded(points.high, 4)}
    return line


def _chart(key: str, title: str, unit: str, lines: list[dict[str, Any]], **more: Any) -> Chart:
    return {"id": key, "title": title, "unit": unit, "lines": lines, "stacked": False, "marks": []} | more


def _value_names(keys: Iterable[Key]) -> list[str]:
    names = dict.fromkeys(key.name for key in keys if key.kind in ("train", "eval"))
    return sorted(names, key=lambda name: name != "loss")


def _run_charts(curves: Curves, series: Series) -> list[Chart]:
    charts = []
    for name in _value_names(curves):
        trained = [key for key in curves if key.kind == "train" and key.name == name]
        lines = [
            _line(f"train {key.stream}".strip(), index + (index > 0), curves[key], band=len(trained) == 1)
            for index, key in enumerate(trained)
        ]
        if Key("eval", name) in curves:
            lines.append(_line("evaluation", 1, curves[Key("eval", name)], dots=True))
        charts.append(_chart(f"value/{name}", name, "", lines, marks=list(series.restarts)))
    if all(Key("engine", part) in curves for part in _STEP_PARTS):
        lines = [
            _line(label, colour, curves[Key("engine", part)])
            for colour, (part, label) in zip((1, 0, 2), _STEP_PARTS.items(), strict=True)
        ]
        charts.append(_chart("step_time", "Where a step's time goes", "ms", lines, stacked=True))
    for name, (title, unit) in _ENGINE.items():
        points = curves.get(Key("engine", name))
        if points is None or (name == "skipped_steps" and not points.y.any()):
            continue
        lines = [_line("mean", 0, points, band=name in ("samples_per_s", "staleness", "grad_norm"))]
        if name == "samples_per_s" and not series.many_ranks:
            ranks = sorted(key for key in curves if key.kind == "rank")
            lines = [_line(f"rank {key.name}", int(key.name), curves[key]) for key in ranks] or lines
        charts.append(_chart(name, title, unit, lines))
    return charts


@dataclass
class _Experiment:
    """Runs of the same code and config, with different seeds."""

    settings: dict[str, Any]
    code: str
    seeds: list[Any]
    runs: list[tuple[Run, Curves]]


def _code_digest(run_dir: Path) -> str:
    names = sorted(str(path.relative_to(run_dir)) for path in (run_dir / "code").rglob("*.py"))
    return hashlib.sha256(b"\0".join(inside(run_dir, name).read_bytes() for name in names)).hexdigest()


def _experiments(runs: Sequence[tuple[Run, Curves]]) -> list[_Experiment]:
    experiments: list[_Experiment] = []
    for run, curves in runs:
        settings, code = {}, ""
        with suppress(InputError):
            settings = config.flatten(config.read_file(inside(run.run_dir, "config.toml")))
        with suppress(InputError, OSError):
            code = _code_digest(run.run_dir)
        seed = settings.get("seed")
        settings = {key: value for key, value in settings.items() if key not in _SAME_EXPERIMENT}
        # Without a task's name, as from `spawn`, the config does not say what was trained.
        alike = [
            e for e in experiments if (e.settings, e.code) == (settings, code) and "task.name" in settings
        ]
        experiment = next((e for e in alike if seed not in e.seeds), None)
        if experiment is None:
            experiments.append(experiment := _Experiment(settings, code, [], []))
        experiment.seeds.append(seed)
        experiment.runs.append((run, curves))
    return experiments


def _labels(experiments: Sequence[_Experiment]) -> list[str]:
    """What sets each apart from the others if that is brief, and else the name of its first run."""
    keys = dict.fromkeys(key for experiment in experiments for key in experiment.settings)
    differing = [key for key in keys if len({repr(e.settings.get(key)) for e in experiments}) > 1]
    labels = [
        " ".join(f"{key}={e.settings[key]}" for key in differing if key in e.settings) for e in experiments
    ]
    if not all(0 < len(label) <= 60 for label in labels) or len(set(labels)) < len(labels):
        labels = [experiment.runs[0][0].name for experiment in experiments]
    return [
        f"{label} ({len(experiment.runs)} seeds)" if len(experiment.runs) > 1 else label
        for label, experiment in zip(labels, experiments, strict=True)
    ]


def across_seeds(seeds: Sequence[Points]) -> Points:
    """The mean, and one standard deviation either way, at each step of the seed that went furthest.

    A seed counts only between its own first and last step, give or take a little, since no two seeds
    record at quite the same steps.
    """
    x = max(seeds, key=lambda points: points.x[-1]).x
    slack = x[-1] / 100
    covers = np.array([(x >= points.x[0] - slack) & (x <= points.x[-1] + slack) for points in seeds])
    values = np.array([np.interp(x, points.x, points.y) for points in seeds])
    counts = covers.sum(axis=0)
    mean = (values * covers).sum(axis=0) / counts
    deviations = np.clip(values - mean, -1e150, 1e150) * covers
    spread = np.sqrt((deviations**2).sum(axis=0) / np.maximum(counts - 1, 1))
    return Points(x, mean, mean - spread, mean + spread)


def _comparison(runs: Sequence[tuple[Run, Curves]]) -> list[Chart]:
    experiments = _experiments(runs)
    labels = _labels(experiments)
    keys = list(dict.fromkeys(key for _, curves in runs for key in curves))
    titles = {
        key: (key.name, " ".join(["evaluation" if kind == "eval" else "train", key.stream]).strip())
        for kind in ("eval", "train")
        for name in _value_names(keys)
        for key in keys
        if (key.kind, key.name) == (kind, name)
    }
    titles |= {Key("engine", name): _ENGINE[name] for name in ("samples_per_s", "staleness", "lr")}
    charts = []
    for key, (title, unit) in titles.items():
        lines = [
            _line(label, colour, across_seeds(seeds), band=True, dots=key.kind == "eval")
            for colour, (label, experiment) in enumerate(zip(labels, experiments, strict=True))
            if (seeds := [curves[key] for _, curves in experiment.runs if key in curves])
        ]
        if lines:
            charts.append(_chart("/".join(key), title, unit, lines))
    return charts
