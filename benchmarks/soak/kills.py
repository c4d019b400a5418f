"""Short jobs through a server that is killed again and again. The jobs themselves keep the score."""

import random
import threading
from collections import Counter
from typing import Any

from benchmarks.frame import Row
from benchmarks.soak.server import Server, until
from hogwild.server.client import NoServer

BACKLOG = 4
CLASH = 99
# A job notes its start and its end. In between it owns a folder named for its core, which it cannot
# make while another job is on that core.
_SCRIPT = f"""
echo $0 >> started
core=$(sed -n 's/^Cpus_allowed_list:\\s*//p' /proc/self/status)
mkdir core-$core || exit {CLASH}
sleep $1
rmdir core-$core
echo $0 >> ended
exit $2
"""


def _status(number: int) -> int:
    return number % 3


def measure(server: Server, jobs: int, kills: int, seed: int) -> Row:
    """Each kill is set off by a submission and lands within 50 ms of it, while jobs start and end."""
    generator = random.Random(seed)
    triggers = {
        generator.randrange(turn * jobs // kills, (turn + 1) * jobs // kills) for turn in range(kills)
    }
    timer: threading.Timer | None = None
    row = {"kills": 0, "resent": 0, "outlived": 0}

    def recover() -> None:
        nonlocal timer
        assert timer is not None, "the server went away by itself"
        timer.join()
        timer = None
        row["kills"] += 1
        row["outlived"] += sum("ended_at" not in record for record in server.records())
        server.start()

    def send(submission: dict[str, Any]) -> int:
        while True:
            sent = False
            try:
                until(lambda: server.counts()["queued"] < BACKLOG, "the queue to move")
                sent = True
                return int(server.client.post("/jobs", submission)["jobs"][0]["id"])
            except NoServer:
                row["resent"] += sent
                recover()

    server.start()
    accepted = {}
    for number in range(jobs):
        if number in triggers:
            if timer is not None:
                recover()
            until(lambda: server.counts()["queued"] < BACKLOG, "the queue to move")
            timer = threading.Timer(generator.uniform(0, 0.05), server.kill)
            timer.start()
        # Some last through the restart, and so have to be adopted.
        length_s = 2.0 if number in triggers and number % 2 else generator.uniform(0, 0.2)
        command = ["sh", "-c", _SCRIPT, str(number), f"{length_s:.3f}", str(_status(number))]
        accepted[number] = send(server.submission({"command": command}))
    if timer is not None:
        recover()
    server.drain()
    return row | tally(server, accepted)


def tally(server: Server, accepted: dict[int, int]) -> Row:
    """`accepted` has the id that the server gave each job."""
    started, ended = (
        Counter(map(int, (server.folder / n).read_text().split())) for n in ("started", "ended")
    )
    listed = {job["id"]: job for job in server.client.get("/jobs", limit=10_000)["jobs"]}
    statuses = {number: listed.get(job_id, {}).get("exit_code") for number, job_id in accepted.items()}
    return {
        "jobs": len(accepted),
        "lost": sum(not ended[number] or job_id not in listed for number, job_id in accepted.items()),
        "doubled": sum(count > 1 for count in started.values()) + len(listed.keys() - accepted.values()),
        "misreported": sum(status != _status(number) for number, status in statuses.items()),
        "clashes": list(statuses.values()).count(CLASH),
    }
