"""The text files of facebookresearch/tbsm: one user a line, in eight fields."""

from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hogwild
from hogwild.readers.text import excerpt, line_error, read_lines
from hogwild.workloads.tbsm.samples import Samples

TAOBAO_ROWS = (987_994, 4_162_024, 9_439)
FIELDS = (
    "user",
    "target item",
    "target category",
    "label",
    "items",
    "categories",
    "negative items",
    "negative categories",
)
_POINTS_FOR_SHORT_HISTORIES = (0, 1, 3, 6)
"""By the history's length in tens."""


class _Line(NamedTuple):
    user: int
    label: int
    events: np.ndarray
    """Items above categories, oldest first, after padding. The last is the target."""
    negatives: np.ndarray


def read_user_lines(
    path: Path, rows: Sequence[int], history: int, points_per_user: int | None, seed: int = 0
) -> Samples:
    """With `points_per_user`, up to so many random stretches of each history, and as many that end in a
    negative; the target is never among them. Without, each line's last stretch with its own label."""
    rng = np.random.default_rng(seed)
    users, labels, windows = array("i"), array("i"), array("i")
    for number, text in read_lines(path):
        if not text.strip():
            continue
        try:
            line = _parse(text, rows, history)
        except ValueError as error:
            raise line_error(path, number, str(error)) from None
        if points_per_user is None:
            drawn, answers = line.events[None, :, -history - 1 :], [line.label]
        else:
            drawn = _draw(line, history, points_per_user, rng)
            answers = [1, 0] * (len(drawn) // 2)
        windows.frombytes(drawn.astype(np.int32).tobytes())
        labels.extend(answers)
        users.extend([line.user] * len(answers))
    if not labels:
        raise hogwild.InputError(f"{path} gives no samples. To train on it, a user needs ten events or more.")
    ids = np.empty((3, len(labels), history + 1), np.int32)
    ids[0] = np.asarray(users)[:, None]
    ids[1:] = np.asarray(windows).reshape(len(labels), 2, -1).swapaxes(0, 1)
    return Samples(ids, np.asarray(labels))


def _draw(line: _Line, history: int, limit: int, rng: np.random.Generator) -> np.ndarray:
    target = line.events.shape[1] - 1
    first = int(line.events[0].astype(bool).argmax()) if line.events[0].any() else target
    tens = (target - first) // 10
    count = min(limit, _POINTS_FOR_SHORT_HISTORIES[tens]) if tens < 4 else limit
    if not count:
        return np.empty((0, 2, history + 1))
    ends = rng.integers(max(first + 1, history), target, 2 * count)
    drawn = line.events[:, ends[:, None] + np.arange(-history, 1)].swapaxes(0, 1)
    drawn[1::2, :, -1] = line.negatives[:, rng.integers(line.negatives.shape[1], size=count)].T
    return drawn


def _parse(text: str, rows: Sequence[int], history: int) -> _Line:
    fields = text.replace('"', "").replace(", ", ",").split()
    if len(fields) != len(FIELDS):
        raise ValueError(
            f"there are {len(fields)} fields, and not the eight of a user's line ({', '.join(FIELDS)}). "
            "For a table of events, run hogwild prepare tbsm first."
        )
    values = [_integers(name, field) for name, field in zip(FIELDS, fields, strict=True)]
    lengths = [len(each) for each in values]
    if max(lengths[:4]) > 1 or lengths[4] != lengths[5] or lengths[6] != lengths[7]:
        raise ValueError(
            f"the fields hold {lengths} numbers. Give four single ones, then two pairs of lists."
        )
    if lengths[4] < history + 2:
        raise ValueError(
            f"there are {lengths[4]} items, too few for a history of {history}. Lower task.history."
        )
    if values[3][0] not in (0, 1):
        raise ValueError(f"the label is {values[3][0]}. It should be 0 or 1.")
    # The three kinds share one range of numbers: items, then users, then categories. 0 is also padding.
    users, items, categories = rows
    spans = {"user": (items, users), "item": (0, items), "category": (items + users, categories)}

    def own_ids(field: int, table: str) -> np.ndarray:
        offset, size = spans[table]
        ids = values[field] - offset * (values[field] != 0) if table == "category" else values[field] - offset
        if ids.min() < 0 or ids.max() >= size:
            found = values[field][((ids < 0) | (ids >= size)).argmax()]
            raise ValueError(
                f"{found} ({FIELDS[field]}) is outside the {table} ids, {offset} to {offset + size - 1}. "
                f"Mend it, or set task.rows = [users, items, categories], which is now {list(rows)}."
            )
        return ids

    own_ids(1, "item")
    own_ids(2, "category")
    events, negatives = (np.stack([own_ids(at, "item"), own_ids(at + 1, "category")]) for at in (4, 6))
    return _Line(int(own_ids(0, "user")[0]), int(values[3][0]), events, negatives)


def _integers(name: str, field: str) -> np.ndarray:
    if not (field.isascii() and field.replace(",", "").isdigit()) or ",," in f",{field},":
        found = next(cell for cell in field.split(",") if not (cell.isascii() and cell.isdigit()))
        raise ValueError(f"{excerpt(found)}, in the {name}, is not an id. Write whole numbers from 0.")
    return np.fromstring(field, np.int64, sep=",")
