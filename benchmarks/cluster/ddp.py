"""`ddp HOST DATA SECONDS`: one host of DDP on gloo, on the same model and batch. It prints samples/s."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.cluster.network import ADDRESSES
from benchmarks.stock.process import tune
from benchmarks.tasks.fashion import Fashion
from benchmarks.tasks.synthetic import mlp

BATCH_SIZE, WARM_UP_STEPS, CHECK_EVERY_STEPS = 32, 10, 20


def train(host: int, data: str, seconds: float) -> float:
    tune(1, sorted(os.sched_getaffinity(0)))
    images, labels = Fashion(data).train_data().tensors
    dist.init_process_group("gloo", f"tcp://{ADDRESSES[0]}:29500", rank=host, world_size=len(ADDRESSES))
    model = DistributedDataParallel(mlp(), gradient_as_bucket_view=True)
    optimizer, since = torch.optim.Adam(model.parameters(), fused=True), 0.0
    for step in itertools.count(-WARM_UP_STEPS):
        if step == 0:
            since = time.monotonic()
        elif step > 0 and step % CHECK_EVERY_STEPS == 0:
            before = time.monotonic()
            dist.broadcast(elapsed := torch.tensor(before - since), 0)
            if elapsed > seconds:
                break
            since += time.monotonic() - before  # Agreeing on when to stop is not DDP's time.
        batch = torch.randint(len(labels), (BATCH_SIZE,))
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
    return step * BATCH_SIZE * len(ADDRESSES) / elapsed.item()


if __name__ == "__main__":
    print(train(int(sys.argv[1]), sys.argv[2], float(sys.argv[3])))
