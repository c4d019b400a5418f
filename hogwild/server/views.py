"""Jobs, groups and the machine as the API shows them. What is not named here is never shown."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hogwild import __version__
from hogwild.launch.leases import core
from hogwild.runs.charts.figures import Run, charts_of
from hogwild.runs.charts.series import SeriesCache
from hogwild.server import outputs
from hogwild.server.attempts import LOG_FILE
from hogwild.server.machine import Machine
from hogwild.server.scheduler import NoSuchJob, Scheduler
from hogwild.server.state import StateDir
from hogwild.server.store import ENDED, ON_THE_MACHINE, Job, Store
from hogwild.studies import sweep

_SHOWN = (
    *("id", "name", "group", "state", "note", "priority", "command", "folder", "run_dir", "resumable"),
    *("workers", "threads", "gpu_count", "memory_mb", "metric", "mode", "varied"),
    *("submitted_at", "started_at", "ended_at", "exit_code"),
)
MAX_GROUPS = 1000


class Views:
    def __init__(self, state: StateDir, store: Store, machine: Machine, scheduler: Scheduler) -> None:
        self._state, self._store, self._machine, self._scheduler = state, store, machine, scheduler
        self._series = SeriesCache()

    def jobs(self, jobs: Sequence[Job]) -> list[dict[str, Any]]:
        numbers = self._machine.capacity().gpus
        return [self._job(job, numbers) for job in jobs]

    def _job(self, job: Job, gpu_numbers: Mapping[str, int]) -> dict[str, Any]:
        placed = job.state in ON_THE_MACHINE
        reason = self._scheduler.reasons.get(job.id) or self._scheduler.problem or "about to be scheduled"
        return {name: getattr(job, name) for name in _SHOWN} | {
            "reason": reason if job.state == "queued" else None,
            "cores": job.cores if placed else [],
            "gpus": [gpu_numbers.get(uuid) for uuid in job.gpus] if placed else [],
            "starts": job.starts + placed,
            "progress": outputs.progress(job, outputs.run_status(job)) if placed else job.progress,
        }

    def page(self, states: Sequence[str], **filters: Any) -> dict[str, Any]:
        jobs, total = self._store.select(states, **filters)
        return {"jobs": self.jobs(jobs), "total": total, "counts": self.counts()}

    def counts(self) -> dict[str, int]:
        return self._store.counts()

    def runs(self, states: Sequence[str]) -> list[tuple[Job, dict[str, Any]]]:
        return [(job, run) for job in self._store.select(states)[0] if (run := outputs.run_status(job))]

    def detail(self, job: Job) -> dict[str, Any]:
        config = outputs.job_config(job, self._store.config(job.id))
        return self.jobs([job])[0] | {"run": outputs.run_status(job), "config": config}

    def log(self, job: Job, offset: int, limit: int) -> dict[str, Any]:
        """`job` was read before the log is, so if it has ended, the log is whole."""
        path = self._state.job_dir(job.id) / LOG_FILE
        return outputs.read_log(path, offset, limit, complete=job.state in ENDED) | {"state": job.state}

    def charts(self, jobs: Sequence[Job]) -> dict[str, Any]:
        started = [job for job in jobs if job.run_dir is not None and job.attempt]
        runs = [Run(f"{job.id} {job.name}", Path(str(job.run_dir))) for job in started]
        return charts_of(runs, self._series, compare=len(jobs) > 1)

    def groups(self) -> list[dict[str, Any]]:
        return [{"name": name, "counts": counts} for name, counts in self._store.groups(MAX_GROUPS).items()]

    def group(self, name: str) -> dict[str, Any]:
        jobs = self._store.in_group(name)
        if not jobs:
            raise NoSuchJob(f"There is no group {name!r}. `hogwild ls` shows each job's.")
        outcomes = [
            sweep.Outcome(job.id, job.varied, job.state, (job.progress or {}).get("score")) for job in jobs
        ]
        heading = {"name": name, "metric": jobs[0].metric, "mode": jobs[0].mode}
        return (
            heading | {"ended": all(job.state in ENDED for job in jobs)} | sweep.rank(outcomes, jobs[0].mode)
        )

    def machine(self) -> dict[str, Any]:
        capacity, busy = self._machine.capacity(), self._machine.core_busy_percent()
        leases, outsiders = self._scheduler.usage()
        placed = self._store.select(ON_THE_MACHINE)[0]

        def holders(resource: str, jobs: list[int]) -> dict[str, Any]:
            return {"jobs": jobs, "other_leases": max(leases.get(resource, 0) - len(jobs), 0)}

        cores = [
            {"number": number, "busy_percent": busy.get(number)}
            | holders(core(number), [job.id for job in placed if number in job.cores])
            for number in capacity.cores
        ]
        gpus = [
            asdict(view.gpu)
            | asdict(view.use)
            | {"slots": capacity.slots_per_gpu, "avoided": outsiders.gpus.get(view.gpu.uuid)}
            | holders(view.gpu.uuid, [job.id for job in placed if view.gpu.uuid in job.gpus])
            for view in self._machine.gpus()
        ]
        reserved_mb = sum(job.memory_mb for job in placed)
        return {
            "host": socket.gethostname(),
            "version": __version__,
            "problem": self._scheduler.problem,
            "cores": cores,
            "gpus": gpus,
            "memory": {
                "total_mb": capacity.memory_mb,
                "used_mb": outsiders.memory_mb,
                "reserved_mb": reserved_mb,
            },
        }
