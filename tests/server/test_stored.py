"""tests/fixtures/server-1 is the state folder of the first release, its database as SQL, and some of its
server's answers. A power cut has left job 4 running. Every later version must take it over."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

FIXTURE = Path(__file__).parents[1] / "fixtures" / "server-1"


def as_far_as(stored, answer):
    """The answer without the fields that later versions have added."""
    if isinstance(stored, dict) and isinstance(answer, dict):
        return {key: as_far_as(stored[key], value) for key, value in answer.items() if key in stored}
    if isinstance(stored, list) and isinstance(answer, list) and len(stored) == len(answer):
        return list(map(as_far_as, stored, answer))
    return answer


def test_a_state_folder_of_schema_1_keeps_its_history_and_runs_its_queue(new_lab):
    lab = new_lab()

    def moved_here(name):
        parts = (FIXTURE / name).read_text().split("/lab/venv/bin/python")
        return sys.executable.join(part.replace('"/lab', f'"{lab.folder}') for part in parts)

    shutil.copytree(FIXTURE / "jobs", lab.state.path / "jobs")
    with closing(sqlite3.connect(lab.state.database)) as database:
        database.executescript(moved_here("queue.sql"))
    lab.start()
    for path, stored in json.loads(moved_here("answers.json")).items():
        assert as_far_as(stored, lab.client.get(path)) == stored, path
    assert (lab.job(4)["state"], lab.job(4)["note"]) == ("running", "resumed after a reboot")
    (lab.folder / "go").touch()
    lab.cli("resume", 5)
    lab.cli("wait", 4, 5, 6, "--timeout-s=150")
    assert (lab.job(5)["progress"]["steps"], lab.log(6), lab.submit("true")) == (8, "hello\n", 7)
