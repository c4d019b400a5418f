"""Importing torch and numba in less time than they would take."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """For the block that first imports torch, whose objects the collector would walk over and over.

    They are then frozen, which also spares the process that walk when it exits.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def without_scipy_blas() -> Iterator[None]:
    """numba's first call imports scipy.linalg, only to see if it is there. No kernel of ours needs it."""
    hidden = "scipy.linalg" not in sys.modules
    if hidden:
        sys.modules["scipy.linalg"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hidden:
            del sys.modules["scipy.linalg"]
