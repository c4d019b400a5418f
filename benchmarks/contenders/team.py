"""A peer's processes: a leader that builds the problem, and the ranks that it forks."""

import gc
import itertools
import json
import mmap
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders.styles import STYLES, Style
from benchmarks.stock.feed import Feed, Scorer
from benchmarks.stock.problem import Problem, build
from benchmarks.stock.process import choose_device, seed_all, tune
from hogwild.errors import InputError

CACHE_LINE = 64


def append(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("a") as log:
        log.write(json.dumps({"time": time.time(), **record}) + "\n")


def _step_counters(ranks: int) -> memoryview:
    """One a rank, each on its own cache line. Their sum drives schedules and scoring."""
    return memoryview(mmap.mmap(-1, ranks * CACHE_LINE)).cast("q")[:: CACHE_LINE // 8]


def lead(name: str, settings: Mapping[str, Any], run_dir: Path) -> None:
    """Returns when the ranks reach `max_steps`; they ignore `epochs`. Kills them if one fails."""
    torch.set_num_threads(1)  # A fork hangs once OpenMP has started threads.
    problem = build(settings)
    assert problem.config.workers, "the harness says how many ranks to compare"
    epoch_batches = Feed(problem.task, problem.train).batches
    style = STYLES[name](problem, problem.config.workers, epoch_batches, run_dir)
    style.prepare()
    steps = _step_counters(style.ranks)
    gc.freeze()  # Or each rank's collector copies every page of Python objects.
    gc.enable()
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=_rank, args=(problem, style, rank, steps, run_dir / "logs"))
        for rank in range(style.ranks)
    ]
    try:
        for process in ranks:
            process.start()
        running: dict[Any, Any] = {process.sentinel: process for process in ranks}
        while running:
            for process in map(running.pop, wait(list(running))):
                process.join()
                if (status := process.exitcode or 0) < 0:
                    sys.exit(f"Rank {ranks.index(process)} died of {signal.Signals(-status).name}.")
                if status:
                    sys.exit(status)
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()


def _rank(problem: Problem, style: Style, rank: int, steps: memoryview, logs: Path) -> None:
    cores = sorted(os.sched_getaffinity(0))
    tune(style.threads, [cores[(rank * style.threads + i) % len(cores)] for i in range(style.threads)])
    try:
        context = problem.task.context
        context.rank, context.device = rank, choose_device(style.gpus, rank)
        seed = problem.config.seed * style.ranks + rank
        seed_all(seed)
        problem.task.setup(seed)
        style.enter(rank)
        _train(problem, style, rank, steps, logs)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def _endless(feed: Feed) -> Iterator[Any]:
    for epoch in itertools.count():
        batches = feed.epoch(epoch)
        if (first := next(batches, None)) is None:
            raise InputError("The training data has fewer batches than there are ranks. Use fewer --workers.")
        yield first
        yield from batches


def _train(problem: Problem, style: Style, rank: int, steps: memoryview, logs: Path) -> None:
    config, context = problem.config, problem.task.context
    batches = _endless(Feed(problem.task, problem.train, rank, style.ranks))
    scorer = Scorer(problem.task, problem.val) if rank == 0 and problem.val is not None else None
    score_every = score_at = config.eval.every_steps or sys.maxsize
    limit = config.max_steps or sys.maxsize
    started, log_at, samples = time.perf_counter(), 0.0, 0
    while context.step < limit:
        samples += style.step(batches, context.step)
        steps[rank] += 1
        # Ranks in lock-step must agree on the number, or one would wait for ever for the others.
        context.step = steps[rank] * style.ranks if style.in_lock_step else sum(steps)
        if time.perf_counter() >= log_at:
            _wait_for_device(context.device)
            append(logs / f"train_{rank}.jsonl", {"step": context.step, "samples": samples})
            log_at, samples = time.perf_counter() + config.log.every_s, 0
        if scorer and context.step >= score_at:
            _wait_for_device(context.device)
            now = time.perf_counter()
            values = scorer(style.snapshot())
            append(
                logs / "eval.jsonl", {"step": context.step, "train_seconds": now - started, "values": values}
            )
            score_at = (context.step // score_every + 1) * score_every
            if style.in_lock_step:  # All stood still. Charge what scoring would take if they had split it.
                started += (time.perf_counter() - now) * (1 - 1 / style.ranks)


def _wait_for_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
