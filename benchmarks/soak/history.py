"""How fast the server and its commands answer with a long history, and a very long run."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

from benchmarks.frame import Row
from benchmarks.soak.records import append_records, write_run
from benchmarks.soak.server import Server
from hogwild.errors import RunFailed
from hogwild.server.store import Store

REQUESTS, COMMANDS, GROUP = 20, 3, 50


def _fill(server: Server, jobs: int) -> None:
    """Copies the one job that has really run, into sweeps."""
    with closing(Store(server.state.database)) as store:
        first, origin = store.newest(), store.origin(1)
        assert first is not None
        for start in range(2, jobs + 1, GROUP):
            group = f"sweep-{start}"
            copies = [
                replace(
                    first, id=n, name=f"lr={n}", group=group, varied={"lr": n}, run_dir=f"{first.run_dir}-{n}"
                )
                for n in range(start, min(start + GROUP, jobs + 1))
            ]
            store.add(group, origin, [(job, None) for job in copies])


def _ms(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def _hogwild(server: Server, *arguments: str) -> None:
    command = [sys.executable, "-m", "hogwild", *arguments]
    done = subprocess.run(command, env=server.environment, cwd=server.folder, capture_output=True, text=True)
    if done.returncode:
        raise RunFailed(f"hogwild {' '.join(arguments)} failed: {done.stderr}")


def measure(server: Server, jobs: int, records: int) -> Row:
    run_dir = write_run(server.folder / "run", records)
    server.start()
    server.submit(command=["true"], run_dir=str(run_dir))
    server.drain()
    server.kill()
    _fill(server, jobs)
    server.start()
    cold_ms = _ms(partial(server.fetch, "/api/v1/charts?jobs=1"))

    routes = [
        "jobs",
        f"jobs?offset={max(jobs - 100, 0)}",
        "jobs?search=lr%3D49",
        f"jobs?limit={min(jobs, 10_000)}",
    ]
    routes += ["jobs/1", "groups", "groups/sweep-2", "charts?jobs=1"]
    requests: dict[str, list[float]] = {path: [] for path in [*(f"/api/v1/{r}" for r in routes), "/metrics"]}
    server.fetch("/metrics")
    for turn in range(REQUESTS):
        append_records(run_dir, range(records + 16 * turn, records + 16 * (turn + 1)))  # The run goes on.
        for path, times in requests.items():
            times.append(_ms(partial(server.fetch, path)))

    server.submit(command=["sleep", "600"], workers=512)  # It keeps the next jobs in the queue.
    commands: dict[str, list[float]] = {}
    for _ in range(COMMANDS):
        job = server.submit(config="")
        reading = ["ls", "status 1", "status run", "logs 1", "wait 1", "gpus"]
        for line in [*reading, f"scale {job} 2", f"pause {job}", f"resume {job}", f"cancel {job}"]:
            name = "status RUN_DIR" if line == "status run" else line.split()[0]
            commands.setdefault(name, []).append(_ms(partial(_hogwild, server, *line.split())))
    return {"jobs": jobs, "records": records, "cold_ms": cold_ms, "requests": requests, "commands": commands}
