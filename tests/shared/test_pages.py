import mmap
from pathlib import Path

import pytest
import torch

from hogwild.shared import arena, pages


def reserved_bytes():
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [line[0].split("-") for line in lines if line[1] == "---s"]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


@pytest.mark.parametrize("size", [5, 4 * pages.HUGE_BYTES, 9 * pages.HUGE_BYTES + 12_345])
def test_a_block_is_zeros_and_shared_whatever_its_pages(size):
    like, before = {"x": torch.empty(size, dtype=torch.uint8, device="meta")}, reserved_bytes()
    block = arena.shared_zeros("test", like)["x"]
    other = torch.empty(0, dtype=torch.uint8).set_(
        arena.map_storage(*block.untyped_storage()._share_fd_cpu_())
    )
    assert reserved_bytes() <= before
    assert not block.any()
    block[::4001] = 7
    assert torch.equal(other[:size], block)


@pytest.mark.parametrize("spare_pages", [0, 1, 2, 300, 512, 700])
def test_a_large_block_is_aligned_whatever_gaps_freed_tensors_have_left(spare_pages):
    size = 40 * pages.HUGE_BYTES + 3 * mmap.PAGESIZE
    neighbours = [mmap.mmap(-1, size + spare_pages * mmap.PAGESIZE) for _ in range(7)]
    for freed in neighbours[1::2]:
        freed.close()
    blocks = [arena.shared_storage("test", size) for _ in range(4)]
    assert [block.data_ptr() % pages.HUGE_BYTES for block in blocks] == [0] * 4
