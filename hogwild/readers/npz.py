"""Arrays from numpy's npz files. Nothing is unpickled, and each array that is asked for is read whole."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from hogwild.errors import InputError


def read_npz(path: Path, keys: Collection[str], optional: Collection[str] = ()) -> dict[str, np.ndarray]:
    """The arrays of numbers named `keys`, and those of `optional` that the file has."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            names = stored.files
            arrays = {key: np.asarray(stored[key]) for key in (*keys, *optional) if key in names}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Save plain arrays with numpy.savez.") from None
    if missing := [key for key in keys if key not in arrays]:
        raise InputError(f"{path} has the arrays {names}, and lacks {', '.join(missing)}. Add them.")
    for key, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InputError(f"{path}: {key} is of type {array.dtype}. Save it as numbers.")
    return arrays
