"""Finds the files of a language model's data, and reads their examples one at a time."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import tables
from .chat_rows import COLUMNS, LEADING_COLUMNS, Chat, Document, Example, example_of
from .errors import JobError
from .rows import Place, lines_of, names_of

# A longer text is tokenized in parts, since that takes over a hundred bytes for each character.
_LONGEST_PART = 1 << 16
_UP_TO_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


class Data(NamedTuple):
    train: list[Path]
    validation: list[Path]  # Empty if a share is held out.
    unused: list[Path]
    has_own_split: bool
    has_chats: bool
    has_pairs: bool


def check_data(job: Mapping[str, Any]) -> Data:
    """Reads every row, so that a bad one is named before a model is loaded."""
    data, asked = Path(job["data"]), job.get("validation")
    splits = tables.splits_of(data, or_texts=True)
    train, own = tables.to_train_on(splits, data), splits.get("validation") or splits.get("test") or []
    validation = files_to_score(Path(asked)) if isinstance(asked, str) else own if asked is None else []
    unused = sorted({file for files in splits.values() for file in files} - {*train, *validation})
    are_pairs = {example.is_pair for example in examples_in(train + validation) if isinstance(example, Chat)}
    return Data(train, validation, unused, bool(own), False in are_pairs, True in are_pairs)


def files_to_score(path: Path) -> list[Path]:
    return tables.to_score(tables.splits_of(path, or_texts=True))


def examples_in(files: Sequence[Path]) -> Iterator[Example]:
    """A long document comes in parts."""
    is_empty = True
    for file in files:
        if not has_rows(file):
            is_empty = False
            yield from _parts(Place(file, 1), (line for _, line in lines_of(file)))
            continue
        for example in rows_in(file):
            is_empty = False
            yield from _parts(example.place, [example.text]) if isinstance(example, Document) else [example]
    if is_empty:
        raise JobError(f"there is no row in {names_of(files)}")


def has_rows(file: Path) -> bool:
    """Or else it is plain text. JSON Lines may come under any name, such as from standard input."""
    if file.suffix.lower() not in tables.TEXT_SUFFIXES:
        return True
    try:
        first = json.loads(next((line for _, line in lines_of(file) if line.strip()), ""))
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and not first.keys().isdisjoint(LEADING_COLUMNS)


def rows_in(file: Path, needs_answers: bool = True) -> Iterator[Example]:
    read = tables.READERS[".jsonl"] if file.suffix.lower() in tables.TEXT_SUFFIXES else tables.read
    return (example_of(row, needs_answers) for row in read(file, COLUMNS))


def _parts(place: Place, lines: Iterable[str]) -> Iterator[Document]:
    """Each but the first starts with the space before a word, where a token would start anyway."""
    text = ""
    for line in lines:
        text += line
        start = 0
        while len(text) - start > _LONGEST_PART:
            words = _UP_TO_LAST_WORD.match(text, start, start + _LONGEST_PART)
            end = words.end() if words else start + _LONGEST_PART
            yield Document(place, text[start:end], goes_on=True)
            start = end
        text = text[start:]
    yield Document(place, text)
