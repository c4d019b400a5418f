"""Tuning a peer's process as the launcher tunes a rank, so that neither side wins by settings."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from threadpoolctl import threadpool_limits

from hogwild.data.seeds import seed_everything
from hogwild.errors import InputError
from hogwild.shared import pages


def tune(threads: int, cores: Sequence[int] | None = None) -> None:
    """Caps the thread pools, flushes denormals, and keeps freed memory from going back to the kernel."""
    if cores is not None:
        os.sched_setaffinity(0, cores)
    torch.set_flush_denormal(True)  # First, since the pool's threads inherit it.
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    pages.keep_freed_memory()


def seed_all(seed: int) -> None:
    seed_everything(seed)
    torch.cuda.manual_seed_all(seed)  # It takes effect when CUDA starts, so a fork may still follow.


def choose_device(gpus: Sequence[int], rank: int = 0) -> torch.device:
    if not gpus:
        return torch.device("cpu")
    gpu = gpus[rank % len(gpus)]
    if gpu >= torch.cuda.device_count():
        raise InputError(f"There is no GPU {gpu}: torch sees {torch.cuda.device_count()}. Change --gpus.")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def join_group(store: Path, rank: int, ranks: int, nccl: bool = False) -> None:
    """Meets the other ranks through a file, and talks to them on loopback only."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl" if nccl else "gloo", store.as_uri(), rank=rank, world_size=ranks)
