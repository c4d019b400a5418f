"""A log of who met which item when, read from any table in one pass."""

import logging
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from hogwild.readers.tables import Column, read_table
from hogwild.readers.text import excerpt, line_error
from hogwild.workloads.options import chosen_columns
from hogwild.workloads.tbsm.times import Times, looks_like_time

logger = logging.getLogger(__name__)

NAMES = {
    "user": ("user", "user_id", "uid", "customer_id", "customer", "visitor_id", "reviewer_id"),
    "item": ("item", "item_id", "iid", "movie_id", "movie", "product_id", "product", "asin"),
    "time": ("timestamp", "datetime", "event_time", "unix_time", "ts", "time", "date"),
    "category": ("category", "category_id", "cate_id", "cat", "genres", "genre"),
}
PROGRESS_ROWS = 100_000
_RATINGS = {f"{half_stars / 2:g}" for half_stars in range(1, 11)}


@dataclass(frozen=True)
class Events:
    """One entry per event. Users, items and categories are indices into `names`; no category is -1."""

    users: np.ndarray
    items: np.ndarray
    categories: np.ndarray
    times: np.ndarray
    names: tuple[list[str], list[str], list[str]]
    dated: bool = False
    """Whether the times were written as dates, and so are known to be Unix seconds."""

    def __len__(self) -> int:
        return len(self.times)

    def select(self, chosen: np.ndarray) -> Self:
        columns = {name: getattr(self, name)[chosen] for name in ("users", "items", "categories", "times")}
        return replace(self, **columns)


def read_events(
    path: Path,
    given: Mapping[str, str | int] | None = None,
    time_format: str | None = None,
    items: Path | None = None,
    progress: Callable[[int], object] = lambda rows: None,
) -> Events:
    """`given` has the name or place of any column that has not one of the usual names. With `items`, the
    categories come from that table."""
    given = given or {}
    columns = chosen_columns(NAMES, given)
    category_of = _read_categories(items, columns) if items else None
    if category_of is not None:
        del columns["category"]
    users: dict[str, int] = {}
    item_numbers: dict[str, int] = {}
    categories: dict[str, int] = {}
    user_column, item_column, category_column = array("i"), array("i"), array("i")
    times = Times(path, time_format)
    optional = [] if "category" in given else ["category"]
    rows = _text_rows(path, columns, optional, lambda cells: _guess_places(path, cells, given))
    for count, (line, (user, item, time, *rest)) in enumerate(rows, 1):
        category = rest[0] if category_of is None else category_of.get(item)
        if category is None and category_of is not None:
            raise line_error(path, line, f"the item {excerpt(item)} is not in {items}. Add it there.")
        user_column.append(users.setdefault(user, len(users)))
        item_column.append(item_numbers.setdefault(item, len(item_numbers)))
        category_column.append(categories.setdefault(category, len(categories)) if category else -1)
        times.add(line, time)
        if count % PROGRESS_ROWS == 0:
            progress(count)
    names = (list(users), list(item_numbers), list(categories))
    user_ids, item_ids, category_ids = map(np.asarray, (user_column, item_column, category_column))
    return Events(user_ids, item_ids, category_ids, times.finish(), names, times.dated)


def _text_rows(
    path: Path, columns: Mapping[str, Column], optional: list[str], positions: Any
) -> Iterator[tuple[int, list[Any]]]:
    for line, values in read_table(
        path, columns, optional=optional, may_be_empty=["category"], positions=positions
    ):
        for at, value in enumerate(values):
            if value is not None and value.__class__ is not str:
                raise line_error(path, line, f"{excerpt(value)} is several values. Give one in each field.")
            if value and value.endswith(".0") and value[:-2].isdecimal():  # Ids that went through floats.
                values[at] = value[:-2]
        yield line, values


def _read_categories(path: Path, columns: Mapping[str, Column]) -> dict[str, str]:
    # The item's place in the table of events says nothing about this one.
    item = NAMES["item"] if isinstance(columns["item"], int) else columns["item"]
    wanted = {"item": item, "category": columns["category"]}
    positions = {2: {"item": 1, "category": 2}, 3: {"item": 1, "category": 3}}
    category_of: dict[str, str] = {}
    for line, (name, category) in _text_rows(path, wanted, [], positions):
        if category_of.setdefault(name, category) != category:
            problem = f"the item {excerpt(name)} already has the category {excerpt(category_of[name])}."
            raise line_error(path, line, f"{problem} Keep one row for each item.")
    return category_of


def _guess_places(path: Path, rows: list[list[str]], given: Mapping[str, str | int]) -> dict[str, int]:
    """For a table without a header: user, item, and then the time and a category in either order.
    Taobao's log and MovieLens's ratings are such tables."""
    columns = dict(enumerate(zip(*rows, strict=True), 1))
    if len(columns) < 3 or any(isinstance(name, str) for name in given.values()):
        return {}
    if {"user", "item", "time"} <= given.keys():
        return {}
    # Most cells, not all, so that a damaged one is reported at its own line.
    timed = [place for place, cells in columns.items() if 2 * sum(map(looks_like_time, cells)) > len(cells)]
    if "time" in given or (len(columns) == 3 and not timed):
        timed = [int(given.get("time", 3))]
    if len(later := [place for place in timed if place > 2 or "time" in given]) != 1:
        return {}
    places = {"user": 1, "item": 2, "time": later[0]}
    spare = next((place for place in columns if place not in places.values()), None)
    if spare and not all(cell.replace(",", ".").removesuffix(".0") in _RATINGS for cell in columns[spare]):
        places["category"] = spare
    places |= {key: int(place) for key, place in given.items()}
    described = ", ".join(f"the {key} from column {place}" for key, place in places.items())
    logger.warning("%s has no header. Reading %s.", path, described)
    return places
