"""What has become of a job whose keeper is gone, worked out from what it left on disk."""

import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from hogwild.server import attempts, outputs
from hogwild.server.machine import boot_id
from hogwild.server.store import ENDED, Job, State

MAX_INTERRUPTIONS = 5
_AS_ASKED: dict[State, State] = {"cancelling": "cancelled", "pausing": "paused", "running": "queued"}
_LOG_TAIL_BYTES = 16 << 10


def settled(job: Job, job_dir: Path, keeper_status: int | None) -> Job:
    """The job in its next state. `keeper_status` is known only if this server started the keeper."""
    record = attempts.read_record(job, job_dir)
    if record is None:
        if keeper_status is not None and keeper_status > 0:
            return replace(job, state="failed", note="could not start: see its log", ended_at=time.time())
        job, record = replace(job, state=_AS_ASKED[job.state]), {}  # It never ran, so any job may try again.
    else:
        run = outputs.run_status(job)
        job = replace(job, starts=job.starts + 1, progress=outputs.progress(job, run) or job.progress)
        job = _after_running(job, record)
        if job.state == "failed" and job.note is None:
            job = replace(job, note=_cause(job, job_dir, record["exit_code"], run))
    if job.state not in ENDED:
        return job
    return replace(job, exit_code=record.get("exit_code"), ended_at=record.get("ended_at", time.time()))


def _after_running(job: Job, record: dict[str, Any]) -> Job:
    code, stopped_by = record.get("exit_code"), record.get("stopped_by")
    rebooted = job.boot_id != boot_id()
    if rebooted and code in (128 + signal.SIGTERM, 128 + signal.SIGKILL):
        stopped_by = "signal"  # The shutdown reached the job before its keeper.
    if code is not None and (stopped_by is None or (job.command is None and code < 128)):
        # It came to its own end. Only a launcher's status is sure to say so even after a signal.
        return replace(job, state="failed" if code else "finished", note=record.get("error"))
    if job.state != "running":
        note = "killed, since it did not stop in time" if "forced" in record else None
        return replace(job, state=_AS_ASKED[job.state], note=note)
    cause = "a reboot" if rebooted else "a shutdown or a signal"
    if not job.resumable:
        note = f"interrupted by {cause}; `hogwild resume {job.id}` runs it again"
        return replace(job, state="failed", note=note)
    job = replace(job, interruptions=job.interruptions + (not rebooted))
    if job.interruptions >= MAX_INTERRUPTIONS:
        note = f"killed from outside {MAX_INTERRUPTIONS} times; is memory short?"
        return replace(job, state="failed", note=note)
    return replace(job, state="queued", note=f"resumed after {cause}")


def _cause(job: Job, job_dir: Path, code: int, run: dict[str, Any] | None) -> str | None:
    """Why it failed, in one line. The last of a traceback is the exception."""
    if 128 < code < 193:
        return f"killed by signal {code - 128}"
    text = str(run["error"]) if code == 1 and run and run["error"] else ""
    if not text and job.command is None:  # A launcher that fails before its run begins says why in the log.
        text = outputs.read_log(job_dir / attempts.LOG_FILE, -_LOG_TAIL_BYTES, _LOG_TAIL_BYTES, True)["text"]
        if code == 2:
            text = f"\n{text}".rpartition("\nError: ")[2].partition("\n")[0]
    return text.strip().rpartition("\n")[2][:200] or None
