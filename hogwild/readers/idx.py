"""The IDX format of MNIST and its relatives, gzipped or not."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from hogwild.errors import InputError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: Path) -> np.ndarray:
    """The array in an IDX file, in this machine's byte order."""
    try:
        raw = path.read_bytes()
        if raw[:2] == b"\x1f\x8b":  # Browsers unpack downloads and keep the name, so the name is no guide.
            raw = gzip.decompress(raw)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Download it again.") from None
    if len(raw) < 4 or raw[:2] != b"\0\0" or raw[2] not in _DTYPES or not 0 < 4 * raw[3] <= len(raw) - 4:
        raise InputError(f"{path} does not start with an IDX header. Download it again.")
    dtype, start = np.dtype(_DTYPES[raw[2]]), 4 + 4 * raw[3]
    shape = tuple(np.frombuffer(raw[4:start], ">u4").tolist())
    size_bytes = math.prod(shape) * dtype.itemsize
    if len(raw) - start != size_bytes:
        raise InputError(
            f"{path} has {len(raw) - start:,} bytes of data, but its shape {shape} takes {size_bytes:,}. "
            "Download it again."
        )
    return np.frombuffer(raw, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
