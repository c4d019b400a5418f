"""Huge pages for the arena's large blocks.

With 4 kB pages, each rank takes a page fault for each page of a table that it first writes, and a miss
in the address cache for nearly every row. All of this is only a hint: where the kernel (before 6.1) or
its administrator (`shmem_enabled=deny`) refuses, the pages stay small.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

HUGE_BYTES = 2 << 20
_LARGE_BYTES = 8 << 20
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@contextmanager
def next_mapping_aligned(size_bytes: int) -> Iterator[None]:
    """A huge page can be mapped only at a multiple of its size, and torch takes no address for a mapping.

    Linux puts a mapping at the top of the highest gap that fits it. So this finds that gap, and plugs
    its top for as long as the context lasts.
    """
    size_bytes = -(-size_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    room = size_bytes + HUGE_BYTES + mmap.PAGESIZE
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if size_bytes < _LARGE_BYTES or (start := _libc.mmap(None, room, 0, flags, -1, 0)) == -1:
        yield
        return
    plug = start + -start % HUGE_BYTES + size_bytes
    _libc.munmap(start, plug - start)
    try:
        yield
    finally:
        _libc.munmap(plug, start + room - plug)


def prefer_huge(address: int, size_bytes: int) -> None:
    _libc.madvise(address, size_bytes, _MADV_HUGEPAGE)


def fill_with_huge(address: int, size_bytes: int) -> None:
    """Allocates a new block of zeros now. Shared memory is rarely set up to get huge pages by itself."""
    if size_bytes >= _LARGE_BYTES and address % HUGE_BYTES == 0:
        for start in range(address, address + size_bytes - HUGE_BYTES + 1, HUGE_BYTES):
            ctypes.memset(start, 0, 1)  # The kernel collapses no range that is quite empty.
            if _libc.madvise(start, HUGE_BYTES, _MADV_COLLAPSE):
                return
