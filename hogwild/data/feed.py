"""A rank's supply of steps, each with its ticket and its batches."""

from collections.abc import Iterable, Iterator
from itertools import count, cycle, islice
from typing import Any, NamedTuple

from hogwild.config import Config
from hogwild.data.cache_readers import Reader
from hogwild.data.plan import Place, Plan, turn_order
from hogwild.data.seeds import derive_seed, seed_everything
from hogwild.data.sources import Shuffled, Windowed, source_for
from hogwild.data.streams import Streams, is_iterable
from hogwild.errors import InputError
from hogwild.shared import layout as at
from hogwild.shared.slot import Slot
from hogwild.task import Task

Batches = Iterable[tuple[Any, int]]
"""Each with its number of samples."""


class Work(NamedTuple):
    ticket: int
    epoch: int
    stream: str | None
    batches: Batches
    turns: int = 0
    """For iterable data: the steps that this rank will have taken in the epoch, after this one."""


def claimed(
    streams: Streams, plan: Plan, task: Task, config: Config, slot: Slot, reader: Reader | None
) -> Iterator[Work]:
    """Map-style data: whichever rank is free takes the next ticket, and the ticket says which samples."""
    names, total, size = list(streams), plan.total_steps, config.batch_size
    sources = [source_for(data, index, task, config, reader) for index, data in enumerate(streams.values())]

    def batches(source: Shuffled | Windowed, ticket: int, place: Place) -> Batches:
        for start in range(place.start, place.stop, size):
            stop = min(start + size, place.stop)
            yield source.batch(ticket, place, start, stop), stop - start

    while (ticket := slot.claim(total)) is not None:
        place = plan.locate(ticket)
        yield Work(ticket, place.epoch, names[place.stream], batches(sources[place.stream], ticket, place))


def strided(streams: Streams, task: Task, config: Config, slot: Slot) -> Iterator[Work]:
    """Iterable data: each rank walks it all and keeps every N-th sample. A successor skips what was done."""
    names, datasets = list(streams), list(streams.values())
    first_epoch, done = slot.control.tally(slot.rank)[[at.EPOCH, at.TURNS]].tolist()

    def endless(stream: int) -> Iterator[list[list[Any]]]:
        for lap in count(first_epoch):
            steps = _one_pass(datasets[stream], stream, lap, config, slot)
            if (first := next(steps, None)) is None:
                raise InputError(f"The stream {names[stream]!r} has no samples for rank {slot.rank}.")
            yield first
            yield from steps

    others = [endless(stream) for stream in range(1, len(names))]
    for epoch in count(first_epoch) if config.epochs is None else range(first_epoch, config.epochs):
        supplies, turns = [_one_pass(datasets[0], 0, epoch, config, slot), *others], 0
        for stream in cycle(turn_order(names, config)):
            if slot.should_stop():
                return
            if (samples := next(supplies[stream], None)) is None:
                break
            turns += 1
            if epoch == first_epoch and turns <= done:
                continue
            if (ticket := slot.claim(config.max_steps or at.NEVER)) is None:
                return
            batches = ((task.collate(batch), len(batch)) for batch in samples)
            yield Work(ticket, epoch, names[stream], batches, turns)
        if not turns:  # There are fewer samples than ranks.
            return


def _one_pass(data: Any, stream: int, lap: int, config: Config, slot: Slot) -> Iterator[list[list[Any]]]:
    """This rank's samples, as one list of batches per step."""
    stride, offset = (config.workers or 1, slot.rank) if config.data.shard else (1, 0)
    size, span = config.batch_size, config.step_samples
    # Strides make a partition only if all ranks see one order, so data that shuffles itself with
    # the global generators must find them in the same state in every rank.
    seed = derive_seed(config.seed, "iterable", stream, lap, 0 if config.data.shard else slot.rank)
    seed_everything(seed)
    if hasattr(data, "set_epoch"):
        data.set_epoch(lap)
    if is_iterable(data):
        samples = iter(data)
    else:
        order = Shuffled(data, stream, Task(), config)
        samples = (data[int(order.indices(lap, i, i + 1)[0])] for i in range(len(data)))
    for chunk in count(1):
        seed_everything(seed + chunk)
        read, own = 0, []
        for read, sample in enumerate(islice(samples, span * stride), 1):
            if (read - 1) % stride == offset:
                own.append(sample)
        slot.beat()
        if not read and chunk == 1 and (config.data.shard or not config.workers):
            raise InputError(
                f"The iterable data gave no samples in pass {lap + 1}. __iter__ must start afresh."
            )
        if not own:
            return
        yield [own[start : start + size] for start in range(0, len(own), size)]
