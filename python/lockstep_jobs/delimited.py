"""CSV and TSV, as spreadsheets, pandas and `cut` write them."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .errors import JobError
from .labels import fold
from .rows import Columns, Place, Row, lines_of, listed

QUOTING = 'Put the whole text in double quotes, and write each quote within it as ""'

_DELIMITERS = ",\t;|"
_MOST_LINES_ABOVE_HEADER = 50
_LONGEST_CELL = 1 << 26

_Lines = Iterator[tuple[int, str]]


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    has_spaces: bool  # After its delimiters.


def read(file: Path, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    lines = lines_of(file)
    header, place = _find_header(file, lines, columns)
    positions = columns.check(header.names, place)
    if not positions:
        raise JobError(
            f"{place} has the columns {listed(header.names)}, and none of {listed(columns.optional)}. {columns.advice}"
        )
    named = max(position for position, name in enumerate(header.names) if name.strip()) + 1
    needed = max((positions[name] for name in columns.required), default=0) + 1
    titles = {position: fold(name) for name, position in positions.items()}
    longest = 0

    def pick(cells: list[str]) -> dict[str, str]:
        return {name: cells[position] for name, position in positions.items() if position < len(cells)}

    for place, cells, as_lines in _records(file, lines, header):
        if not "".join(cells).strip():
            continue
        # Some programs end every row but the header with a delimiter.
        longest = longest or max(len(cells), len(header.names))
        if not needed <= len(cells) <= longest or "".join(cells[named:]).strip():
            raise JobError(
                f"{place} has {len(cells)} cell{'s' * (len(cells) != 1)}, but the header names {named} columns. Put a "
                f"text that holds {header.delimiter!r} or a line break in double quotes, and delete what is no row"
            )
        if not all(position < len(cells) and fold(cells[position]) == title for position, title in titles.items()):
            yield Row(place, pick(cells), header.names, [pick(each) for each in as_lines])


def _find_header(file: Path, lines: _Lines, columns: Columns) -> tuple[_Header, Place]:
    """The first line with the columns, past any title or `sep=`. If there is none, the likeliest."""
    candidates = []
    for number, line in itertools.islice(lines, _MOST_LINES_ABOVE_HEADER):
        place = Place(file, number)
        for delimiter in [each for each in _DELIMITERS if each in line] or ["\x1f"]:  # One column is not divided.
            names = next(csv.reader([line[: _LONGEST_CELL - 1]], delimiter=delimiter, skipinitialspace=True), [])
            header, found = _Header(names, delimiter, f"{delimiter} " in line), columns.among(names, place)
            if found and found.keys() >= set(columns.required):
                return header, place
            if filled := sum(bool(name.strip()) for name in names):
                candidates.append(((len(found), filled > 1 and not line.startswith("sep=")), header, place))
    if not candidates:
        raise JobError(f"{str(file)!r} is empty")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _records(file: Path, lines: _Lines, header: _Header) -> Iterator[tuple[Place, list[str], list[list[str]]]]:
    """Each with its lines' cells, if it has several lines and each could be a row.

    Most TSV has no quoting, and Excel's has. So there a quote is text wherever it would break or join rows.
    """
    delimiter = header.delimiter
    taken: list[tuple[int, str]] = []
    given_back: deque[tuple[int, str]] = deque()

    def take() -> str | None:
        if line := given_back.popleft() if given_back else next(lines, None):
            taken.append(line)
        return line[1] if line else None

    def parse() -> list[str] | None:
        reader = csv.reader(iter(take, None), delimiter=delimiter, skipinitialspace=header.has_spaces, strict=True)
        try:
            return next(reader, [])
        except csv.Error:
            return None

    while True:
        cells = parse()
        if not taken:
            return
        place = Place(file, taken[0][0])
        split = [line.rstrip("\n").split(delimiter) for _, line in taken if line.strip()]
        joins_rows = len(split) > 1 and all(len(each) == len(cells or ()) > 1 for each in split)
        if delimiter == "\t" and (cells is None or joins_rows):
            given_back.extendleft(reversed(taken[1:]))
            yield place, split[0], []
        elif cells is None:
            raise JobError(f"{place} opens a quote that does not end with its cell. {QUOTING}")
        else:
            yield place, cells, split if joins_rows else []
        taken.clear()
