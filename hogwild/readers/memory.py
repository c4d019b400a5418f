"""How much memory is free, and refusing to read an array that is larger."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from hogwild.errors import InputError, format_bytes

_ALWAYS_FITS_BYTES = 1 << 24  # Asking the system would slow the reading of many small files.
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


def require_room(where: str, size_bytes: int) -> None:
    if size_bytes > _ALWAYS_FITS_BYTES and size_bytes > (free := available_bytes()):
        raise InputError(
            f"{where} takes {format_bytes(size_bytes)}, and {format_bytes(free)} of memory is free. "
            "Use less data, or copy the file again if it should be smaller."
        )
