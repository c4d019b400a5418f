"""Copying a table's rows, with the next ones already on their way from memory.

Rows of a large table miss every cache, and torch's lookup waits for each in turn.
"""

import numpy as np
import torch
from torch import Tensor

from hogwild.shared.intrinsics import pointer, prefetch
from hogwild.shared.jit import compiled

_ROWS_AHEAD = 8
_INT64, _FLOAT32 = np.zeros(1, np.int64), np.zeros(1, np.float32)


@compiled()
def _copy_rows(table: int, rows: int, width: int, ids_address: int, count: int, out: int) -> bool:
    ids, row_bytes = pointer(ids_address, _INT64), 4 * width
    for index in range(count):
        if not 0 <= ids[index] < rows:
            return False
    for index in range(-_ROWS_AHEAD, count):
        if index + _ROWS_AHEAD < count:
            for byte in range(0, min(row_bytes, 512), 64):
                prefetch(table + ids[index + _ROWS_AHEAD] * row_bytes + byte)
        if index >= 0:
            source = pointer(table + ids[index] * row_bytes, _FLOAT32)
            target = pointer(out + index * row_bytes, _FLOAT32)
            for i in range(width):
                target[i] = source[i]
    return True


def gather_rows(table: Tensor, ids: Tensor) -> Tensor:
    """`F.embedding` on the host, outside the graph. Whatever the kernel cannot do is left to torch."""
    usual = table.dtype is torch.float32 and ids.dtype is torch.int64 and not torch.compiler.is_compiling()
    if usual and table.is_cpu and table.is_contiguous() and ids.is_contiguous():
        size, width = table.shape
        rows = table.new_empty((*ids.shape, width))
        if _copy_rows(table.data_ptr(), size, width, ids.data_ptr(), ids.numel(), rows.data_ptr()):
            return rows
    return torch.embedding(table.detach(), ids)


def load_kernels() -> None:
    gather_rows(torch.zeros(1, 1), torch.zeros(1, dtype=torch.int64))
