"""Compiling kernels with numba, once for each install and user."""

import hashlib
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from numba import njit

from hogwild.shared import intrinsics

log = logging.getLogger(__name__)


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit` with a cache: beside the source, or else in the user's cache folder.

    numba renews its cache only when the kernel's own file changes, but a kernel also holds constants from
    the modules that it imports. After an upgrade it could use an old layout of shared memory, and raise
    nothing. So a digest of those modules is part of the name that it is cached under.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        package = function.__module__.partition(".")[0]
        imported = [value for value in function.__globals__.values() if isinstance(value, ModuleType)]
        ours = [module for module in imported if module.__name__.partition(".")[0] == package]
        function.__qualname__ += f"_{_digest(intrinsics, *ours)}"
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
            _say_uncached()
            return njit(**options)(function)

    return decorate


@cache
def _digest(*modules: ModuleType) -> str:
    sources = b"".join(Path(module.__file__).read_bytes() for module in modules if module.__file__)
    # A constant may be derived from a module that the kernel's own does not import.
    numbers = [item for module in modules for item in vars(module).items() if type(item[1]) in (int, float)]
    return hashlib.blake2b(sources + repr(numbers).encode(), digest_size=4).hexdigest()


@cache
def _say_uncached() -> None:
    log.warning(
        "There is no writable folder to keep hogwild's kernels in, so each run compiles them anew. "
        "Set NUMBA_CACHE_DIR to a folder of your own."
    )
