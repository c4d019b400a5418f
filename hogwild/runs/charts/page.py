"""The report: the dashboard's charts and all that draws them, in one HTML file that needs nothing else."""

import base64
import hashlib
import json
import os
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hogwild import __version__, config
from hogwild.errors import InputError
from hogwild.runs.charts.figures import Run, charts_of
from hogwild.runs.charts.series import MAX_RUNS, SeriesCache, inside
from hogwild.runs.files import strict
from hogwild.runs.live import LOCK_FILE, read_status

_TITLE = "<title>hogwild report</title>"
_HERE = Path(__file__).parent


def assets() -> list[Path]:
    """The style sheet and the scripts that the dashboard and the report share, in the order of loading."""
    plotly = find_spec("plotly")  # Only its script is used, and importing it is slow.
    if plotly is None or plotly.origin is None:
        raise InputError("Charts need plotly. Run: pip install plotly")
    script = Path(plotly.origin).parent / "package_data" / "plotly.min.js"
    return [_HERE / "theme.css", script, _HERE / "parts.js", _HERE / "charts.js"]


def status_inside(run_dir: Path) -> dict[str, Any]:
    """The run's status, from files that are really its own."""
    for name in ("summary.json", "live.json", LOCK_FILE):
        inside(run_dir, name)
    return read_status(run_dir)


def config_as_text(values: dict[str, Any]) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else json.dumps(value, default=str)
        for key, value in config.flatten(values).items()
    }


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _TITLE.encode() in file.read(4096)


def report(run_dirs: Sequence[Path]) -> str:
    folders = list(dict.fromkeys(Path(os.path.abspath(run_dir)) for run_dir in run_dirs))
    if len(folders) > MAX_RUNS:
        raise InputError(f"A report holds at most {MAX_RUNS} runs, and these are {len(folders)}.")
    common = os.path.commonpath([folder.parent for folder in folders])
    runs = [Run(os.path.relpath(folder, common), folder) for folder in folders]
    cache = SeriesCache()
    data = {
        "version": __version__,
        "time": time.time(),
        "runs": [_section(run, cache) for run in runs],
        "comparison": charts_of(runs, cache, compare=True) if len(runs) > 1 else None,
    }
    style, *scripts = (path.read_text(encoding="utf-8") for path in (*assets(), _HERE / "report.js"))
    hashes = " ".join(
        f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in scripts
    )
    policy = f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data: blob:"
    embedded = json.dumps(strict(data), separators=(",", ":")).replace("<", "\\u003c")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"{_TITLE}<style>{style}</style></head><body>",
            f'<script type="application/json" id="data">{embedded}</script>',
            *(f"<script>{script}</script>" for script in scripts),
            "</body></html>\n",
        ]
    )


def _section(run: Run, cache: SeriesCache) -> dict[str, Any]:
    status = status_inside(run.run_dir)
    settings = config_as_text(config.read_file(inside(run.run_dir, "config.toml")))
    charts = charts_of([run], cache, compare=False)
    return {"name": run.name, "run": status | {"live": None}, "config": settings} | charts
