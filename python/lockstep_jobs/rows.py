"""What the readers of all kinds of table share: rows, their places, and columns by name."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .errors import JobError
from .labels import fold

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Place(NamedTuple):
    file: Path
    number: int  # From 1.
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.unit} {self.number} of {str(self.file)!r}"

    @property
    def short(self) -> str:
        """For what is kept, and so must not depend on where the data lies."""
        return f"{self.unit} {self.number} of {self.file.name!r}"


class Row(NamedTuple):
    place: Place

    # By the names that were asked for. A column that the row lacks is left out.
    cells: dict[str, Any]

    # Of all its columns.
    names: Sequence[str]

    # If quotes join several lines that could each be a row, the cells that those rows would have.
    as_lines: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True)
class Columns:
    """Those to read. Their case and spacing do not matter."""

    required: Sequence[str]
    optional: Sequence[str] = ()

    # What to do if one is missing.
    advice: str = "Rename its columns"

    def among(self, names: Sequence[str], where: object) -> dict[str, int]:
        """The position of each column that is there."""
        folded = [fold(name) for name in names]
        positions = {}
        for name in (*self.required, *self.optional):
            if names.count(name) == 1:
                positions[name] = names.index(name)
            elif folded.count(fold(name)) > 1:
                raise JobError(f"{where} has several columns named {name!r}. Rename all but one")
            elif fold(name) in folded:
                positions[name] = folded.index(fold(name))
        return positions

    def check(self, names: Sequence[str], where: object) -> dict[str, int]:
        """As `among`, if all that are required are there."""
        positions = self.among(names, where)
        if missing := [name for name in self.required if name not in positions]:
            raise JobError(f"{where} has no column {missing[0]!r}, but only {listed(names)}. {self.advice}")
        return positions


def shown(value: object) -> str:
    """In quotes, short, and safe for a terminal."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(values: Sequence[object], most: int = 10) -> str:
    return ", ".join(map(shown, values[:most])) + (f" and {len(values) - most} more" if len(values) > most else "")


def names_of(files: Sequence[Path]) -> str:
    return listed([file.name for file in files], 3)


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns a failure to read it into a JobError."""
    try:
        yield
    except OSError as error:
        raise JobError(f"cannot read {str(file)!r}: {error.strerror or error}") from error


def lines_of(file: Path) -> Iterator[tuple[int, str]]:
    """With their numbers. Each kind of line end becomes a line feed."""
    with reading(file), file.open(encoding="utf-8", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if _NOT_TEXT.search(line):
                raise JobError(
                    f"{Place(file, number)} is not text in UTF-8. It may be in UTF-16 or Latin-1, or hold a zero byte. "
                    "Save the file as UTF-8, which Excel calls 'CSV UTF-8'"
                )
            yield number, line.removeprefix("\ufeff")
