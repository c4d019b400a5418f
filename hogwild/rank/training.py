"""A Task's run as its processes get it: the task, its model and data, and their places in shared memory."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import nn

from hogwild.config import Config, Schedule
from hogwild.data import feed
from hogwild.data.cache import CacheState, EnvCatalog
from hogwild.data.cache_readers import PrivateReader, Reader, SharedReader
from hogwild.data.plan import Plan
from hogwild.data.seeds import derive_seed, seed_everything
from hogwild.data.streams import Streams
from hogwild.metrics.logs import Record
from hogwild.metrics.meter import Meter
from hogwild.optim.state import Group
from hogwild.optim.updater import Updater
from hogwild.rank import own_loop
from hogwild.rank.channel import Channel
from hogwild.rank.local import LocalRank
from hogwild.rank.loop import Rank
from hogwild.rank.roles import Post, Roles
from hogwild.rank.scoring import Batches, score_batches
from hogwild.shared import cuda
from hogwild.shared.sync import Direct, Replica
from hogwild.shared.weights import Weights
from hogwild.task import Task, overrides


@dataclass(kw_only=True)
class Training(Roles):
    task: Task
    model: nn.Module | None
    """None if it cannot be pickled, so that each process builds its own."""
    groups: Sequence[Group]
    local_groups: Sequence[Group]
    """With local steps, the groups of each rank's private optimiser."""
    train: Streams
    val: Streams
    plan: Plan | None
    """None for iterable data."""
    schedule: Schedule
    cache: tuple[EnvCatalog, CacheState] | None

    @contextmanager
    def attach(self, post: Post) -> Iterator["_Worker"]:
        config, task = self.config, self.task
        if self.model is None:
            seed_everything(config.seed)
            self.model = task.build_model()
        _set_training(self.model, is_root=True)
        task.context.rank, task.context.device = post.rank, post.device
        with (
            own_loop.joined(post.slot),
            tie(self.model, self.weights_for(post), config, post.device) as sync,
            _compiled(self.model, config),
        ):
            # A successor must not draw the numbers that its predecessor did.
            self._set_up("evaluator" if post.rank is None else (post.rank, self.control.entered), post.device)
            yield _Worker(self, post, sync)

    def drop_data(self) -> None:
        self.train, self.val, self.cache = {}, {}, None

    def _set_up(self, who: object, device: torch.device | None = None) -> None:
        seed = derive_seed(self.config.seed, "setup", who)
        seed_everything(seed, cuda.generator(device or torch.device("cpu")))
        self.task.setup(seed)

    def serve_cache(self, index: int, channel: Channel) -> None:
        assert self.cache is not None
        catalog, state = self.cache
        self._set_up(("loader", index))
        channel.send("ready")
        loaded = None
        while (order := channel.receive())["kind"] != "finish":
            if order["kind"] == "load":
                loaded = None
                loaded = catalog.load(order["env"], state.budget_bytes, order["known_bytes"])
                channel.send("measured", size_bytes=loaded.size_bytes)
            else:
                assert loaded is not None
                loaded.write(state.file, order["offset"])
                loaded = None
                channel.send("written")

    @property
    def listens(self) -> bool:
        return overrides(self.task, "on_metrics") and not self.trial

    def listener(self, inline: bool) -> Callable[[Record], object]:
        if not inline:
            self._set_up("collector")
        return self.task.on_metrics


def _set_training(module: nn.Module, *, is_root: bool = False) -> None:
    """Pretrained networks come in eval mode. Frozen parts and single layers are in it on purpose."""
    trainable = any(parameter.requires_grad for parameter in module.parameters())
    if not module.training and trainable and (is_root or any(True for _ in module.children())):
        module.train()
    for child in module.children():
        _set_training(child)


def uses_replica(config: Config, narrow: bool) -> bool:
    return bool(config.gpus or config.sync.mode == "replica" or config.sync.local_steps > 1 or narrow)


def tie(model: nn.Module, weights: Weights, config: Config, device: torch.device) -> Direct:
    return (Replica if uses_replica(config, bool(weights.narrow)) else Direct)(model, weights, device)


@contextmanager
def _compiled(model: nn.Module, config: Config) -> Iterator[None]:
    """In place, so that the task still reaches the model's attributes."""
    before = model._compiled_call_impl
    if config.compute.compile:
        model.compile()
    try:
        yield
    finally:
        model._compiled_call_impl = before


class _Worker:
    def __init__(self, training: Training, post: Post, sync: Direct) -> None:
        self._training, self._post, self._sync = training, post, sync
        self.reader: Reader | None = None
        if training.cache is not None:
            self.reader = (
                PrivateReader(*training.cache) if post.inline else SharedReader(*training.cache, post.slot)
            )

    def train(self) -> None:
        training, slot = self._training, self._post.slot
        task, config = training.task, training.config
        if training.plan is None:
            work = feed.strided(training.train, task, config, slot)
        else:
            work = feed.claimed(training.train, training.plan, task, config, slot, self.reader)
        updater = Updater(training.groups, self._sync.trained)
        with self._post.open_log() as log, torch.enable_grad():
            meter = Meter(log, training.host.first_rank + slot.rank, config.log, perf_counter())
            parts: tuple[Any, ...] = task, self._sync, updater, slot, meter, config, training.schedule
            parts += training.host, training.link
            rank = LocalRank(*parts, groups=training.local_groups) if training.local_groups else Rank(*parts)
            slot.beat()
            try:
                rank.run(work)
            finally:
                meter.flush(perf_counter())

    def score(self, step: int, epoch: int, final: bool) -> dict[str, float]:
        task, config, context = self._training.task, self._training.config, self._training.task.context
        before = {field.name: getattr(context, field.name) for field in dataclasses.fields(context)}
        context.step, context.epoch, context.final, context.rank = step, epoch, final, None
        seed_everything(derive_seed(config.seed, "eval"), cuda.generator(context.device))
        size = config.eval.batch_size or config.batch_size
        self._sync.pull_all()
        try:
            batches = Batches(task, self._training.val, size, self.reader, self._post.slot.beat)
            return score_batches(task, self._sync.model, batches)
        finally:
            self._sync.pull_all()  # Without workers, training goes on with this same model.
            if self.reader is not None:
                self.reader.move_cursor(0)
            for name, value in before.items():
                setattr(context, name, value)
