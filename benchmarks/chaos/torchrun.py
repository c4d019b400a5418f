"""The same model under torchrun and DDP, where one death restarts every worker."""

import random
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.chaos import offspring
from benchmarks.frame import Row
from benchmarks.frame.launcher import child_environment, die_with_parent
from benchmarks.tasks.notes import Notes
from hogwild.errors import RunFailed


def kill_workers(folder: Path, data: str, workers: int, count: int, seed: int) -> Row:
    environment = child_environment() | {"OMP_NUM_THREADS": "1"}
    worker = ["-m", "benchmarks.chaos.ddp_worker", str(folder)]
    subprocess.run([sys.executable, *worker, data], env=environment, check=True, timeout=120)
    flags = [
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={workers}",
        f"--max-restarts={count}",
    ]
    notes, generator, recovery_s = Notes(folder), random.Random(seed), []
    with (folder / "output.txt").open("wb") as output:
        command = [sys.executable, "-m", "torch.distributed.run", *flags, *worker]
        agent = subprocess.Popen(
            command, stdout=output, stderr=subprocess.STDOUT, env=environment, preexec_fn=die_with_parent
        )

    def all_stepped_after(moment: float) -> bool:
        if agent.poll() is not None:
            raise RunFailed(f"torchrun gave up:\n{(folder / 'output.txt').read_text()[-4000:]}")
        return all(notes.first_step_after(moment, rank) for rank in range(workers))

    try:
        offspring.wait_for("torchrun's first step", lambda: all_stepped_after(0), every_s=0.1)
        for _ in range(count):
            time.sleep(generator.uniform(0.2, 1.0))
            rank, died = generator.randrange(workers), time.time()
            offspring.living()[notes.newest_pids()[rank]].kill()
            offspring.wait_for("torchrun's restart", partial(all_stepped_after, died), every_s=0.1)
            recovery_s.append(
                offspring.wait_for("its note", partial(notes.first_step_after, died, rank)) - died
            )
    finally:
        agent.kill()
        agent.wait()
        offspring.sweep(grace_s=0)
    return {"kills": {"rank": count}, "recovery_s": recovery_s}
