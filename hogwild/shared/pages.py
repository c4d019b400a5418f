"""Fewer page faults: huge pages for the arena's large blocks, and a heap that keeps its pages.

With 4 kB pages, each rank takes a page fault for each page of a table that it first writes, and a miss
in the address cache for nearly every row. All of this is only a hint: where the kernel (before 6.1) or
its administrator (`shmem_enabled=deny`) refuses, the pages stay small.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

HUGE_BYTES = 2 << 20
_LARGE_BYTES = 8 << 20
_MOST_PLUGS = 32
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@contextmanager
def next_mapping_aligned(fd: int, size_bytes: int) -> Iterator[None]:
    """A huge page can be mapped only at a multiple of its size, and torch takes no address for a mapping.

    Linux puts a mapping at the top of the highest gap that fits it. So for as long as the context lasts,
    this plugs the tops of such gaps, until one has room at an aligned address.
    """
    size_bytes = -(-size_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    with ExitStack() as plugs:
        for _ in range(_MOST_PLUGS if size_bytes >= _LARGE_BYTES else 0):
            if (start := _libc.mmap(None, size_bytes, 0, mmap.MAP_SHARED, fd, 0)) == -1:
                break
            excess = start % HUGE_BYTES
            _libc.munmap(start, size_bytes - excess)
            if not excess:
                break
            plugs.callback(_libc.munmap, start + size_bytes - excess, excess)
        yield


def keep_freed_memory() -> None:
    """Or else glibc returns each step's activations to the kernel, and faults them in again."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def prefer_huge(address: int, size_bytes: int) -> None:
    _libc.madvise(address, size_bytes, _MADV_HUGEPAGE)


def fill_with_huge(address: int, size_bytes: int) -> None:
    """Allocates a new block of zeros now. Shared memory is rarely set up to get huge pages by itself."""
    if size_bytes >= _LARGE_BYTES and address % HUGE_BYTES == 0:
        for start in range(address, address + size_bytes - HUGE_BYTES + 1, HUGE_BYTES):
            ctypes.memset(start, 0, 1)  # The kernel collapses no range that is quite empty.
            if _libc.madvise(start, HUGE_BYTES, _MADV_COLLAPSE):
                return
