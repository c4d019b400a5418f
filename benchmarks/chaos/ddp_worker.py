"""A torchrun worker that restarts as fast as one can: mapped data, a small checkpoint, a file rendezvous.

`ddp_worker FOLDER DATA` converts the data once. `ddp_worker FOLDER` trains, for ten minutes at most.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks.stock.process import join_group, tune
from benchmarks.tasks.fashion import Fashion
from benchmarks.tasks.notes import Notes
from benchmarks.tasks.synthetic import mlp

BATCH_SIZE, SAVE_EVERY_STEPS, LIFETIME_S = 32, 50, 600


def train(folder: Path) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    cores = sorted(os.sched_getaffinity(0))
    tune(1, [cores[rank % len(cores)]])
    join_group(folder / f"store-{os.environ['TORCHELASTIC_RESTART_COUNT']}", rank, ranks)
    images, labels = torch.load(folder / "data.pt", mmap=True)
    model, checkpoint = mlp(), folder / "checkpoint.pt"
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
    notes, deadline = Notes(folder), time.monotonic() + LIFETIME_S
    for step in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
        batch = torch.randint(len(labels), (BATCH_SIZE,))
        torch.nn.functional.cross_entropy(parallel(images[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        notes.finished(rank, step)
        if rank == 0 and step % SAVE_EVERY_STEPS == 0:
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "partial.pt"
            )
            (folder / "partial.pt").replace(checkpoint)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        torch.save(Fashion(sys.argv[2]).train_data().tensors, Path(sys.argv[1]) / "data.pt")
    else:
        train(Path(sys.argv[1]))
