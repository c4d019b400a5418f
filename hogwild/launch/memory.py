"""How much memory a run may take, and refusing one that cannot fit."""

import resource
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import psutil

from hogwild.errors import InputError, format_bytes

# Per cgroup version: the limit, the usage, and the part of the usage that is file cache.
_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))


def available_bytes(root: Path = Path("/")) -> int:
    """What can still be allocated, on the machine and under every cgroup above this process."""
    return max(0, min([psutil.virtual_memory().available, *(room for _, room in _cgroups(root))]))


def limit_bytes(root: Path = Path("/")) -> int:
    """The most that this process could ever have, were nothing else running."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups(root))])


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit of each, and the room under it."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        limit_file, usage_file, reclaimable = _V1 if controllers else _V2
        group = Path(path.lstrip("/"))
        for folder in (mount / part for part in (group, *group.parents)):
            try:
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # Not visible from this container, or the limit is "max".
                continue
            yield limit, limit - usage + sum(int(stat.get(key, 0)) for key in reclaimable)


def describe(parts: Mapping[str, int]) -> str:
    listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)
    return f"{format_bytes(sum(parts.values()))} ({listed})"


def require(parts: Mapping[str, int], held_bytes: int) -> None:
    """Refuses a run whose peak is more than is free, given what it holds already.

    Shared memory of any size maps without an error, and kills the run at some later write.
    """
    room = available_bytes() + held_bytes
    if sum(parts.values()) > room:
        raise InputError(
            f"This run needs {describe(parts)} of memory, and {format_bytes(room)} is available. "
            "Use a smaller model, an optimiser with less state, fewer workers or a smaller cache.size_mb."
        )


@contextmanager
def allocations_limited(what: str) -> Iterator[None]:
    """Turns an allocation that cannot fit into an error, where the kernel would kill some process."""
    room = available_bytes()
    before = resource.getrlimit(resource.RLIMIT_DATA)
    # The limit counts address space, so thread stacks and allocator arenas get some slack.
    limit = psutil.Process().memory_info().data + room + 2**30
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "can't allocate memory" not in str(error):
            raise
        raise InputError(
            f"{what} needs more than the {format_bytes(room)} of memory that is available. Make it smaller."
        ) from error
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
