"""Jobs, and the SQLite file that keeps them. A method that has returned has its change on disk."""

import json
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from hogwild.errors import InputError
from hogwild.runs.files import NewerFormat

State = Literal["queued", "running", "pausing", "cancelling", "paused", "finished", "failed", "cancelled"]
STATES: tuple[State, ...] = get_args(State)
ON_THE_MACHINE: tuple[State, ...] = ("running", "pausing", "cancelling")
ENDED: tuple[State, ...] = ("finished", "failed", "cancelled")

_MIGRATIONS = [
    # The schema's version is the number of these that have been applied. Add one; never edit one.
    """
    CREATE TABLE submissions (key TEXT PRIMARY KEY, origin TEXT NOT NULL);
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY, submission TEXT NOT NULL REFERENCES submissions, state TEXT NOT NULL,
        name TEXT NOT NULL, group_name TEXT, priority INTEGER NOT NULL, job TEXT NOT NULL, config TEXT
    );
    CREATE INDEX jobs_by_state ON jobs (state, priority, name, group_name);
    CREATE INDEX jobs_by_group ON jobs (group_name, state);
    CREATE INDEX jobs_by_submission ON jobs (submission);
    """,
]
_ORDER = """
    CASE WHEN state IN ('running', 'pausing', 'cancelling') THEN 0
         WHEN state = 'queued' THEN 1 WHEN state = 'paused' THEN 2 ELSE 3 END,
    CASE WHEN state = 'queued' THEN -priority ELSE 0 END,
    CASE WHEN state = 'queued' THEN id ELSE -id END
"""


@dataclass(frozen=True, kw_only=True)
class Job:
    """What was asked for (see `JobRequest`), and from `state` on, what has become of it.

    It is stored as JSON under these names: never rename a field, and give a new one a plain default.
    """

    id: int
    name: str
    group: str | None
    priority: int
    submitted_at: float
    ticket: int
    """The time of submission in milliseconds, made unique. See `hogwild.server.allocation`."""
    folder: str
    command: list[str] | None
    run_dir: str | None
    resumable: bool
    workers: int
    threads: int
    gpu_count: int
    gpu_uuids: list[str]
    memory_mb: int
    metric: str
    mode: str
    varied: dict[str, Any]

    state: State = "queued"
    note: str | None = None
    """Why it ended as it did, or came back to the queue."""
    attempt: int = 0
    """Keepers that have been started for it, or were about to be."""
    starts: int = 0
    """Ended attempts in which it really ran."""
    interruptions: int = 0
    """Times that it was killed from outside without a reboot, since it was last submitted or resumed."""
    boot_id: str | None = None
    cores: list[int] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    progress: dict[str, Any] | None = None
    """As it was when the last attempt ended."""


def _restored(fields: dict[str, Any]) -> Job:
    """As pickle does it, which is many times as fast as matching thirty keywords."""
    job = object.__new__(Job)
    object.__setattr__(job, "__dict__", fields)
    return job


@dataclass(frozen=True)
class Origin:
    """What a job takes from the shell that submitted it. None of it but `config` is ever shown."""

    python: str
    environment: dict[str, str]
    umask: int
    sources: dict[str, str]
    config: str | None = None


class Store:
    def __init__(self, path: Path) -> None:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # SQLite's side files take this mode too.
        path.chmod(0o600)
        self._lock = threading.RLock()
        self._db = sqlite3.connect(path, check_same_thread=False)
        try:
            self._migrate(path)
        except sqlite3.DatabaseError as error:
            raise InputError(f"Cannot open {path}: {error}. Restore it, or move its folder away.") from None

    def _migrate(self, path: Path) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > len(_MIGRATIONS):
            raise NewerFormat(
                f"{path} has schema {version}, and this version of hogwild reads up to {len(_MIGRATIONS)}. "
                "Upgrade it."
            )
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        for number, script in enumerate(_MIGRATIONS[version:], version + 1):
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _transaction(self) -> Iterator[Callable[..., sqlite3.Cursor]]:
        with self._lock, self._db:
            yield self._db.execute

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._db.execute(query, values).fetchall()

    def _jobs(self, clauses: str, *values: Any) -> list[Job]:
        texts = ",".join(text for (text,) in self._rows(f"SELECT job FROM jobs {clauses}", *values))
        return [_restored(fields) for fields in json.loads(f"[{texts}]")]

    def add(self, key: str, origin: Origin, jobs: Sequence[tuple[Job, str | None]]) -> None:
        """Keeps a submission: its jobs, each with the text of its config."""
        with self._transaction() as execute:
            execute("INSERT INTO submissions VALUES (?, ?)", (key, json.dumps(vars(origin))))
            for job, config in jobs:
                row = (
                    job.id,
                    key,
                    job.state,
                    job.name,
                    job.group,
                    job.priority,
                    json.dumps(vars(job)),
                    config,
                )
                execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def save(self, job: Job) -> None:
        with self._transaction() as execute:
            execute(
                "UPDATE jobs SET state = ?, job = ? WHERE id = ?", (job.state, json.dumps(vars(job)), job.id)
            )

    def job(self, job_id: int) -> Job | None:
        return next(iter(self._jobs("WHERE id = ?", job_id)), None)

    def newest(self) -> Job | None:
        return next(iter(self._jobs("ORDER BY id DESC LIMIT 1")), None)

    def submitted(self, key: str) -> list[Job]:
        return self._jobs("WHERE submission = ? ORDER BY id", key)

    def in_group(self, name: str) -> list[Job]:
        return self._jobs("WHERE group_name = ? ORDER BY id", name)

    def config(self, job_id: int) -> str | None:
        config: str | None = self._rows("SELECT config FROM jobs WHERE id = ?", job_id)[0][0]
        return config

    def origin(self, job_id: int) -> Origin:
        query = "SELECT origin, config FROM jobs JOIN submissions ON key = submission WHERE id = ?"
        ((origin, config),) = self._rows(query, job_id)
        return Origin(**json.loads(origin) | {"config": config})

    def select(
        self,
        states: Sequence[str],
        *,
        ids: Sequence[int] = (),
        group: str | None = None,
        search: str = "",
        limit: int = -1,
        offset: int = 0,
    ) -> tuple[list[Job], int]:
        """A page of jobs and how many there are in all: those on the machine, the queue in its order,
        the paused, then the rest from the newest."""
        where, values = f"WHERE state IN ({', '.join('?' * len(states))})", [*states]
        if ids:
            where += f" AND id IN ({', '.join(f'{job_id:d}' for job_id in ids)})"
        if group is not None:
            where += " AND group_name = ?"
            values.append(group)
        if search:
            where += " AND (instr(lower(name || ' ' || coalesce(group_name, '')), lower(?)) OR id = ?)"
            values += [search, search]
        page = (
            f"WHERE id IN (SELECT id FROM jobs {where} ORDER BY {_ORDER} LIMIT ? OFFSET ?) ORDER BY {_ORDER}"
        )
        total = self._rows(f"SELECT count(*) FROM jobs {where}", *values)[0][0]
        return self._jobs(page, *values, limit, offset), total

    def counts(self) -> dict[str, int]:
        return dict.fromkeys(STATES, 0) | dict(self._rows("SELECT state, count(*) FROM jobs GROUP BY state"))

    def groups(self, limit: int) -> dict[str, dict[str, int]]:
        """The newest groups, each with the number of its jobs in each state."""
        query = "SELECT group_name, state, count(*) FROM jobs WHERE group_name NOT NULL GROUP BY 1, 2"
        groups: dict[str, dict[str, int]] = {}
        for name, state, count in self._rows(f"{query} ORDER BY max(id) DESC"):
            groups.setdefault(name, {})[state] = count
        return dict(list(groups.items())[:limit])
