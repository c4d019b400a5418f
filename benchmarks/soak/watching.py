"""What being watched costs a run that has every core, so that the server has none of its own."""

import json
from pathlib import Path

import tomli_w

from benchmarks.frame import Row, interleave
from benchmarks.soak.server import Server, until
from benchmarks.tasks import SYNTHETIC

UPDATES_PER_WINDOW = 2
"""live.json is written once a second, and the dashboard refreshes every two."""


def _next_update(run_dir: Path, after: float) -> tuple[float, int]:
    """The time and the ranks' steps, from the first live.json that is newer than `after`."""

    def read() -> tuple[float, int] | None:
        live = json.loads((run_dir / "live.json").read_bytes())
        steps = sum(process.get("steps", 0) for process in live["processes"])
        return (live["time"], steps) if live["time"] > after else None

    return until(read, "the run to report")


def measure(server: Server, rounds: int) -> Row:
    """One run is timed in alternating windows: watched, and with the server stopped by SIGSTOP."""
    server.start()
    run_dir, process = server.folder / "run", server.process
    settings = {"task": {"name": SYNTHETIC["mlp"]}, "max_steps": 10**7, "checkpoint": {"every_s": 1e6}}
    cores = len(server.client.get("/machine")["cores"])
    job_id = server.submit(config=tomli_w.dumps(settings), run_dir=str(run_dir), workers=cores)
    until(lambda: (server.client.get(f"/jobs/{job_id}")["progress"] or {}).get("steps", 0) > 200, "training")
    server.look_at(job_id)
    speeds: dict[str, list[float]] = {"watched": [], "alone": []}
    cpu_before_s, watched_s = sum(process.cpu_times()[:2]), 0.0
    end = _next_update(run_dir, _next_update(run_dir, 0)[0])
    for _, kind in interleave(list(speeds), rounds):
        start = end
        if kind == "watched":
            process.resume()
            server.look_at(job_id)
        else:
            process.suspend()
        for _ in range(UPDATES_PER_WINDOW):
            end = _next_update(run_dir, end[0])
        speeds[kind].append((end[1] - start[1]) / (end[0] - start[0]))
        watched_s += (end[0] - start[0]) * (kind == "watched")
    cpu_s = sum(process.cpu_times()[:2]) - cpu_before_s
    return {"ranks": cores, "cpu_share": cpu_s / watched_s / cores, **speeds}
