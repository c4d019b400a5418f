"""Any slice of a random permutation, computed on demand.

A Feistel network is a bijection for every key. So all ranks agree on an epoch's order without any of
them storing it, whatever the size of the data.
"""

from typing import Any

import numpy as np

from hogwild.shared.jit import compiled

_ROUNDS = 8


@compiled()
def permuted(start: int, stop: int, size: int, key: int) -> np.ndarray:
    """Entries `start` to `stop` of the permutation of range(size) that the key stands for."""
    bits = 8
    while 1 << bits < size:
        bits += 1
    indices = np.empty(stop - start, np.int64)
    for position in range(start, stop):
        value: Any = position
        while True:  # The network permutes a power of two; follow the cycle back into range.
            low_bits = bits // 2
            for turn in range(_ROUNDS):
                low, high = value & ((1 << low_bits) - 1), value >> low_bits
                mixed = (np.uint64(low + (turn << 28)) + (np.uint64(key) << np.uint64(32))) * np.uint64(
                    0x9E3779B97F4A7C15
                )
                mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
                low_bits = bits - low_bits
                value = (low << low_bits) | (high ^ np.int64(mixed >> np.uint64(64 - low_bits)))
            if value < size:
                break
        indices[position - start] = value
    return indices


def load_kernels() -> None:
    permuted(0, 1, 1, 0)
