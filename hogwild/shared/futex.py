"""Sleeping until a shared word changes, with nothing that a dead process could be left holding."""

import ctypes
import platform
import threading

import numpy as np

_SYS_FUTEX = {"x86_64": 202, "aarch64": 98, "ppc64le": 221, "riscv64": 98}
_WAIT, _WAKE = 0, 1
_libc = ctypes.CDLL(None)


def _futex(words: np.ndarray, index: int, operation: int, value: int, timeout: object = None) -> None:
    address = ctypes.c_void_p(words.ctypes.data + 8 * index)  # The word's low half: all are little-endian.
    _libc.syscall(_SYS_FUTEX[platform.machine()], address, operation, value & 0x7FFFFFFF, timeout, None, 0)


def wait(words: np.ndarray, index: int, seen: int, timeout_s: float) -> None:
    """Returns once the word has been bumped since it was `seen`, after the timeout, or for no reason."""
    timespec = (ctypes.c_long * 2)(int(timeout_s), int(timeout_s % 1 * 1e9))
    _futex(words, index, _WAIT, seen, timespec)


def bump(words: np.ndarray, index: int) -> None:
    """Wakes all that wait on a word. Only one process may bump it."""
    words[index] = (words[index] + 1) & 0x7FFFFFFF
    _futex(words, index, _WAKE, 0x7FFFFFFF)


def memory_barrier() -> None:
    """Orders this process's earlier stores before its later loads, as POSIX has every lock do.

    The launcher's side of each handshake needs no more than this, which spares it importing numba.
    """
    with threading.Lock():
        pass
