"""Random numbers that follow from the run's seed and a place in the run, and from nothing else."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*place: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=4).digest())


def seed_everything(seed: int, device_generator: torch.Generator = torch.default_generator) -> None:
    """Cheap enough for every step, which `torch.manual_seed` is not."""
    seed &= 0xFFFFFFFF
    torch.default_generator.manual_seed(seed)
    if device_generator is not torch.default_generator:
        device_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Leaves the caller's own generators as they were."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
