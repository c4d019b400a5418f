"""The limit on arrays that are read whole: they must fit into the memory that is free."""

import psutil

from hogwild.errors import InputError, format_bytes

_ALWAYS_FITS_BYTES = 1 << 24  # Asking the system would slow the reading of many small files.


def require_room(where: str, size_bytes: int) -> None:
    if size_bytes > _ALWAYS_FITS_BYTES and size_bytes > (free := psutil.virtual_memory().available):
        raise InputError(
            f"{where} takes {format_bytes(size_bytes)}, and {format_bytes(free)} of memory is free. "
            "Use less data, or copy the file again if it should be smaller."
        )
