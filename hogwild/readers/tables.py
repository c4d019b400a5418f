"""Named columns from a table, row by row: CSV, TSV and their like, or JSON Lines.

The format is told from the content. Cells may be separated by commas, tabs, semicolons, bars, `::` or
spaces. The header may follow title rows, within the first _HEAD_LINES lines that are not blank. Its names
match whatever their case, spaces and punctuation: `User ID`, `userId` and `user_id` are one name.
Memory does not grow with the file. A row holds at most `text.MAX_LINE_CHARS`.
"""

import csv
import logging
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from hogwild.errors import InputError
from hogwild.readers.text import MAX_LINE_CHARS, FilePath, excerpt, json_objects, line_error, read_lines

_HEAD_LINES = 50
_SEPARATORS = ("\t", ",", ";", "|", "::", " ")

Line = tuple[int, str]
Row = tuple[int, list[Any]]
Column = str | Sequence[str] | int
Positions = Mapping[int, Mapping[str, int]] | Callable[[list[list[str]]], Mapping[str, int]]

logger = logging.getLogger(__name__)


def read_table(
    path: FilePath,
    columns: Mapping[str, Column],
    *,
    optional: Collection[str] = (),
    may_be_empty: Collection[str] = (),
    positions: Positions | None = None,
) -> Iterator[Row]:
    """Each row's line number, and its values in the order of `columns`.

    `columns` says, for each thing wanted, its name in the file, or several names of which the first found
    is used, or its place, from 1. A file without a header is read if every required column is given by
    place, or if `positions` has the places for a table of its width: `{3: {"user": 1, "time": 3}}`.
    `positions` may also be a function that finds the places from the cells of the first rows.

    Values are strings without outer spaces. From JSON, a number is its text, and a list or an object stays
    as it is. An `optional` column that the file lacks gives None, and its empty cell "". An empty cell in
    any other column is an error unless it `may_be_empty`. So is a row of another width than the table's,
    and a table without rows.
    """
    wanted = _Wanted(path, columns, optional)
    with closing(read_lines(path)) as lines:
        head = _head(lines)
        if not head:
            raise InputError(f"{path} is empty. Give a table with {wanted.describe()}.")
        if re.match(r'\s*(\[\s*)?(\{\s*("|$)|$)', head[0][1]):
            rows = _json_rows(wanted, chain(head, lines))
        else:
            layout = _find_header(wanted, head) or _without_header(wanted, head, positions or {})
            rows = _separated_rows(wanted, layout, chain(head[layout.start :], lines))
        line = 0
        for line, values in rows:
            if "" in values:
                wanted.refuse_empty(line, values, may_be_empty)
            yield line, values
        if not line:
            raise InputError(f"{path} has no rows of data.")


def _head(lines: Iterator[Line]) -> list[Line]:
    """The first lines, from the first that is not blank."""
    first = next((line for line in lines if line[1].strip()), None)
    head, filled = ([first], 1) if first else ([], 0)
    for line in islice(lines, 100 * _HEAD_LINES):
        head.append(line)
        filled += bool(line[1].strip())
        if filled == _HEAD_LINES:
            break
    return head


def fold_name(name: str) -> str:
    """What two spellings of one column's name have in common."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


class _Wanted:
    """The columns that the caller asked for."""

    def __init__(self, path: FilePath, columns: Mapping[str, Column], optional: Collection[str]) -> None:
        self.path = path
        self.keys = list(columns)
        self.required = [key for key in columns if key not in optional]
        self.places = {key: place for key, place in columns.items() if isinstance(place, int)}
        self.names = {
            key: [names] if isinstance(names, str) else list(names)
            for key, names in columns.items()
            if not isinstance(names, int)
        }
        for key, place in self.places.items():
            if place < 1:
                raise InputError(f"The {key} column is given as {place}. Columns count from 1.")

    def find(self, header: Sequence[str]) -> dict[str, list[int]]:
        """For each named column that the header has: the indices of the cells with its name."""
        folded = [fold_name(cell) for cell in header]
        found = {}
        for key, names in self.names.items():
            for name in names:
                exact = [index for index, cell in enumerate(header) if cell == name]
                alike = [index for index, cell in enumerate(folded) if cell and cell == fold_name(name)]
                if exact or alike:
                    found[key] = exact or alike
                    break
        return found

    def locate(self, line: int, header: Sequence[str]) -> dict[str, int]:
        """The index of each named column. A required one must be there, and none may be there twice."""
        found = self.find(header)
        for key in self.names:
            if key not in found and key in self.required:
                problem = f"there is no column for {self.describe([key])} among {excerpt(list(header), 200)}."
                raise line_error(self.path, line, f"{problem} Rename one, or say which it is.")
            if len(found.get(key, ())) > 1:
                problem = f"two columns are named {header[found[key][0]]!r}. Rename one."
                raise line_error(self.path, line, problem)
        return {key: indices[0] for key, indices in found.items()}

    def describe(self, keys: Iterable[str] | None = None) -> str:
        return ", ".join(
            f"the {key} ({' or '.join(map(repr, self.names[key]))})" if key in self.names else f"the {key}"
            for key in keys or self.required
        )

    def refuse_empty(self, line: int, values: list[Any], allowed: Collection[str]) -> None:
        for key, value in zip(self.keys, values, strict=True):
            if value == "" and key in self.required and key not in allowed:
                raise line_error(self.path, line, f"the {key} is empty. Fill it in, or remove the row.")


def _json_rows(wanted: _Wanted, lines: Iterator[Line]) -> Iterator[Row]:
    if wanted.places:
        raise InputError(f"{wanted.path} is JSON, whose fields have no order. Give their names, not numbers.")
    fields: list[str] | None = None
    for line, record in json_objects(wanted.path, lines):
        if fields != list(record):
            fields = list(record)
            indices = wanted.locate(line, fields)
        yield line, [_as_cell(record[fields[indices[k]]]) if k in indices else None for k in wanted.keys]


def _as_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return value
    if value is None or value != value:  # Python's json writes a missing number as NaN.
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).strip()


@dataclass(frozen=True)
class _Layout:
    separator: str
    start: int
    """How many lines of the head come before the data."""
    width: int
    indices: Mapping[str, int]
    header: list[str] | None = None


def _parse(lines: Iterable[str], separator: str) -> list[str]:
    """The cells of the first record, which takes further lines while a quote is open."""
    return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))


def _trim(text: str) -> str:
    """The line without its outer spaces, but for those inside an open quote."""
    return text.lstrip(" ") if text.count('"') % 2 else text.strip(" ")


def _split(text: str, separator: str) -> list[str]:
    """The cells of one line of the head, where nothing is yet known to be an error."""
    try:
        cells = _parse([_trim(text)], separator) if len(separator) == 1 else text.split(separator)
    except csv.Error:
        cells = text.split(separator)
    return [cell.strip() for cell in cells]


class _Candidate(NamedTuple):
    """One line of the head, cut at one separator, that has some of the wanted names."""

    required: int
    named: int
    place: int
    separator: str
    cells: list[str]


def _find_header(wanted: _Wanted, head: list[Line]) -> _Layout | None:
    """The first line with the most of the wanted names. Having few of them, it is more likely a title."""
    candidates = [
        _Candidate(sum(key in wanted.required for key in found), len(found), index, separator, cells)
        for index, (_, text) in enumerate(head)
        for separator in _SEPARATORS
        if separator != " " or not any(other in text for other in _SEPARATORS[:-1])
        if (found := wanted.find(cells := _split(text, separator)))
    ]
    needed = sum(key in wanted.names for key in wanted.required)
    whole = [each for each in candidates if each.required == needed > 0]
    # A row of data may hold a name, such as "cat" or "movie". Unlike a header, it also holds numbers.
    partial = [each for each in candidates if not any(cell[:1].isdigit() for cell in each.cells)]
    likely = (
        [each for each in whole if each.separator != " "]
        # Any title has spaces between its words, so they separate only a whole header of several names.
        or [each for each in whole if each.named > 1]
        or [each for each in partial if each.separator != " "]
    )
    if not likely:
        return None
    *_, index, separator, header = max(likely, key=lambda c: (c.required, c.named, -c.place, len(c.cells)))
    line, width = head[index][0], len(header)
    indices = wanted.locate(line, header) | _by_place(wanted, wanted.places, line, width)
    for above in head[:index]:
        if _filled_width(_split(above[1], separator)) >= _filled_width(header) > 1 and separator != " ":
            _warn_of_title(wanted.path, above)  # It could be a row of the table.
    return _Layout(separator, index + 1, width, indices, header)


def _warn_of_title(path: FilePath, line: Line) -> None:
    logger.warning("%s, line %d: skipping %s as a title.", path, line[0], excerpt(line[1]))


def _by_place(wanted: _Wanted, places: Mapping[str, int], line: int, width: int) -> dict[str, int]:
    for key, place in places.items():
        if place > width:
            raise line_error(wanted.path, line, f"the {key} is to be column {place}, but there are {width}.")
    return {key: place - 1 for key, place in places.items()}


def _filled_width(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _without_header(wanted: _Wanted, head: list[Line], positions: Positions) -> _Layout:
    def fit(separator: str) -> tuple[int, int]:
        """How many lines share the commonest width, and that width."""
        widths = Counter(_filled_width(_split(text, separator)) for _, text in head)
        return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 1))

    # Every row may have a comma inside a cell, as in 4,5. Tabs are seldom inside one.
    separator = max(_SEPARATORS[:-1], key=lambda each: (fit(each)[0], each == "\t", fit(each)[1]))
    if not fit(separator)[0]:
        separator = " "
    width = fit(separator)[1]
    rows = [_split(text, separator) for _, text in head]
    if callable(positions):
        usual = positions([row[:width] for row in rows if _filled_width(row) == width])
    else:
        usual = positions.get(width, {})
    places = {key: place for key, place in usual.items() if place not in wanted.places.values()}
    places = {key: place for key, place in (places | wanted.places).items() if key in wanted.keys}
    if missing := [key for key in wanted.required if key not in places]:
        problem = f"{excerpt(head[0][1])} is not a header that names {wanted.describe(missing)}."
        raise line_error(wanted.path, head[0][0], f"{problem} Add one, or say which column is which.")
    # A title is narrower than the table and starts with a word. So may a damaged first row: warn.
    start = 0
    while start < len(rows) - 1 and _filled_width(rows[start]) < min(width, max(places.values())):
        if any(rows[start]):
            if rows[start][0][:1].isdigit():
                break
            _warn_of_title(wanted.path, head[start])
        start += 1
    return _Layout(separator, start, width, _by_place(wanted, places, head[start][0], width))


def _separated_rows(wanted: _Wanted, layout: _Layout, lines: Iterator[Line]) -> Iterator[Row]:
    indices = [layout.indices.get(key) for key in wanted.keys]
    header = layout.header
    narrowest = max(_filled_width(header) if header else layout.width, max(layout.indices.values()) + 1)
    for line, cells in _records(wanted.path, layout, lines):
        if not "".join(cells).strip():
            continue
        if len(cells) < narrowest or (len(cells) > layout.width and "".join(cells[layout.width :]).strip()):
            problem = f"{excerpt(cells)} has {len(cells)} cells, where the table has {layout.width}."
            fix = f"Complete the row, and put quotes around any cell with {layout.separator!r} in it."
            raise line_error(wanted.path, line, f"{problem} {fix}")
        if header and cells[0].strip() == header[0] and [cell.strip() for cell in cells] == header:
            continue  # Files that were joined have the header again.
        yield line, [None if index is None else cells[index].strip() for index in indices]


def _records(path: FilePath, layout: _Layout, lines: Iterator[Line]) -> Iterator[tuple[int, list[str]]]:
    separator = layout.separator
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))  # There is no limit per reader.
    ahead: deque[Line] = deque()
    warned = False

    def continuation() -> Iterator[str]:
        size = 0
        while size <= MAX_LINE_CHARS and (later := ahead.popleft() if ahead else next(lines, None)):
            size += len(later[1]) + 1
            yield later[1] + "\n"

    while current := ahead.popleft() if ahead else next(lines, None):
        line, text = current
        if '"' not in text or len(separator) > 1:
            yield line, text.split(None if separator == " " else separator)
            continue
        if separator == "\t" and text.count("\t") == layout.width - 1:
            # Spreadsheets quote the cells of a TSV file, and other programs do not. A quote that is left
            # open, or has text after it, is part of the text unless the next line is too short to be a row.
            for later in islice(lines, _HEAD_LINES):  # A cell may have blank lines between its paragraphs.
                ahead.append(later)
                if later[1].strip():
                    break
            following = ahead[-1][1] if ahead else ""
            if not following.strip() or following.count("\t") >= layout.width - 1:
                cells = _split(text, separator)
                if not warned and any(
                    cell.startswith('"') and cell.count('"') % 2 for cell in text.split("\t")
                ):
                    warned = True
                    logger.warning("%s, line %d: reading a quote that is not closed as text.", path, line)
                yield line, cells if len(cells) == layout.width else text.split(separator)
                continue
        try:
            yield line, _parse(chain([_trim(text) + "\n"], continuation()), separator)
        except csv.Error:
            problem = f"a quote in {excerpt(text)} is not closed, or has text after it."
            raise line_error(path, line, f'{problem} Inside quotes, write a quote as "".') from None
