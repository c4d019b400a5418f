"""A real `hogwild serve` in a scratch folder, with leases of its own."""

import http.client
import json
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import psutil

from benchmarks.frame.launcher import child_environment, die_with_parent
from hogwild.errors import RunFailed
from hogwild.server.client import Client
from hogwild.server.state import TOKEN, StateDir
from hogwild.server.store import ENDED

T = TypeVar("T")


def until(condition: Callable[[], T | None], what: str, timeout_s: float = 120) -> T:
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise RunFailed(f"Waited {timeout_s:g} s for {what}.")
        time.sleep(0.02)
    return result


class Server:
    """Leaving the block kills the server and its jobs, and removes the folder."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="hogwild-soak-", ignore_cleanup_errors=True)
        self.folder = Path(self._scratch.name)
        self.state = StateDir(self.folder / "state")
        self.client = Client(self.state.path)
        inherited = {key: value for key, value in child_environment().items() if "HOGWILD" not in key}
        self.environment = inherited | {
            "HOGWILD_STATE_DIR": str(self.state.path),
            "HOGWILD_LEASE_DIR": str(self.folder / "leases"),
        }
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        for record in self.records():
            with suppress(psutil.Error):
                keeper = psutil.Process(record["pid"])
                if "ended_at" not in record and keeper.create_time() < record["started_at"] + 1:
                    keeper.kill()  # Its job goes with it.
        self._scratch.cleanup()

    def start(self) -> None:
        with (self.folder / "server.log").open("ab") as log:
            started = self._process = subprocess.Popen(
                [sys.executable, "-m", "hogwild", "serve", "--port=0"],
                env=self.environment,
                stdout=log,
                stderr=log,
                preexec_fn=die_with_parent,
            )
        until(lambda: started.poll() is not None or self.state.address(), "the server to start")
        if started.poll() is not None:
            raise RunFailed(f"The server did not start:\n{(self.folder / 'server.log').read_text()[-4000:]}")
        self.client.get("/jobs", limit=0)

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    @property
    def process(self) -> psutil.Process:
        assert self._process is not None
        return psutil.Process(self._process.pid)

    def records(self) -> list[dict[str, Any]]:
        """What each keeper that there has been has written down."""
        return [json.loads(path.read_bytes()) for path in self.state.path.glob("jobs/*/attempt-*.json")]

    def submission(self, job: Mapping[str, Any]) -> dict[str, Any]:
        shell = {"key": secrets.token_hex(16), "folder": str(self.folder), "environment": self.environment}
        return shell | {"jobs": [{"name": "soak", **job}]}

    def submit(self, **job: Any) -> int:
        return int(self.client.post("/jobs", self.submission(job))["jobs"][0]["id"])

    def counts(self) -> dict[str, int]:
        return dict(self.client.get("/jobs", limit=0)["counts"])

    def drain(self) -> None:
        until(
            lambda: not any(n for state, n in self.counts().items() if state not in ENDED), "the jobs to end"
        )

    def fetch(self, path: str) -> bytes:
        """Any route's answer, unparsed, so that timing it times the server."""
        address = self.state.address()
        assert address is not None
        with closing(http.client.HTTPConnection(urlsplit(address["url"]).netloc, timeout=300)) as connection:
            connection.request(
                "GET", path, headers={"Authorization": f"Bearer {self.state.read_token(TOKEN)}"}
            )
            response = connection.getresponse()
            content = response.read()
        if response.status != 200:
            raise RunFailed(f"{path} got status {response.status}: {content[:500]!r}")
        return content

    def look_at(self, job_id: int) -> None:
        """One refresh of the list of jobs, one of a job's page, and one scrape."""
        job = f"jobs/{job_id}"
        for path in ("machine", "jobs?limit=50", "machine", job, f"charts?jobs={job_id}", f"{job}/log"):
            self.fetch(f"/api/v1/{path}")
        self.fetch("/metrics")
