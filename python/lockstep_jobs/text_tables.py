"""Texts and their labels, from the rows of tables. What is left out is told in `notes`."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import tables
from .delimited import QUOTING
from .errors import JobError
from .labels import DOUBTFUL, MISSING, class_names, fold, is_number, key_of, whole_number
from .rows import Columns, Place, Row, listed, shown

_TOTAL = re.compile(r"\W*((grand |sub)?totals?|sum|count)\b", re.IGNORECASE)
_LIST = re.compile(r"""\[\s*(['"\d].*)?\]""")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Text(NamedTuple):
    place: Place
    text: str
    label: str = ""
    key: str = ""  # Of its label.

    # The keys of the labels of other rows, if a stray quote has drawn those into the text.
    swallowed: Sequence[str] = ()


class TextTables:
    """Reads tables as a job's keys say."""

    def __init__(self, job: Mapping[str, Any]) -> None:
        self.notes: list[str] = []
        self._text, self._label = job.get("text_column", "text"), job.get("label_column", "label")
        if fold(self._text) == fold(self._label):
            raise JobError(f"text_column and label_column both name {self._text!r}")
        self._is_told_unlabelled = "unlabelled" in job
        self._unlabelled = MISSING | {key_of(label) for label in job.get("unlabelled", "").split(",")}

    def read(self, files: Sequence[Path], needs_labels: bool = True) -> list[Text]:
        """Every row, as it is."""
        required, optional = ([self._text, self._label], []) if needs_labels else ([self._text], [self._label])
        columns = Columns(required, optional, "Add a header, or name the columns with text_column= and label_column=")
        return [self._text_of(row) for file in files for row in tables.read(file, columns)]

    def to_train_on(self, files: Sequence[Path]) -> tuple[list[Text], list[str]]:
        """The labelled texts, and their classes."""
        texts = self.read(files)
        counts = Counter(text.key for text in texts)
        check_quotes(texts, counts.keys() - MISSING)
        texts = self._usable(texts, common={key for key, count in counts.items() if count > 1})
        classes = class_names(text.label for text in texts)
        self._check_classes(
            texts, classes, listed([str(file) for file in files], 2) if files[1:] else repr(str(files[0]))
        )

        spellings = {(text.key, text.label.strip()) for text in texts}
        repeated = {key for key, count in Counter(key for key, _ in spellings).items() if count > 1}
        if repeated:
            merged = [label for key, label in sorted(spellings) if key in repeated]
            self.notes.append(f"Labels that differ only in their spelling are one class: {listed(merged)}.")
        return texts, classes

    def to_score(self, texts: Sequence[Text], classes: Sequence[str]) -> list[Text]:
        """Those that are labelled, which must be with the given classes."""
        known = set(map(key_of, classes))
        check_quotes(texts, known)
        texts = self._usable([each._replace(key="") if each.key in DOUBTFUL - known else each for each in texts], known)
        if stranger := next((text for text in texts if text.key not in known), None):
            raise JobError(
                f"{stranger.place} has the label {shown(stranger.label)}, which no text to train on has. The classes "
                f"are {listed(classes)}"
            )
        return texts

    def _text_of(self, row: Row) -> Text:
        text, label = (_as_string(row.cells.get(column), row.place) for column in (self._text, self._label))
        if text is None:
            raise JobError(f"{row.place} has {shown(row.cells[self._text])} as its text, which must be a string")
        if label is None:
            label = "[]"  # Refused as a list once it is needed, which it is not to predict.
        return Text(
            row.place, text, label, key_of(label), [key_of(each.get(self._label, "")) for each in row.as_lines] or ()
        )

    def _usable(self, texts: Sequence[Text], common: set[str]) -> list[Text]:
        """A row whose label is among the `common` is no total."""
        last = {text.place.file: text for text in texts}
        kept: list[Text] = []
        left_out: dict[str, list[Place]] = {}
        for text in texts:
            if _LIST.fullmatch(text.key):
                raise JobError(f"{text.place} has a list as its label, and text-classification takes one label a text")
            if text.key in self._unlabelled:
                left_out.setdefault("without a label", []).append(text.place)
            elif not text.text.strip():
                left_out.setdefault("without a text", []).append(text.place)
            elif text.key not in common and _is_total(text, is_last=text is last[text.place.file]):
                left_out.setdefault("of totals", []).append(text.place)
            else:
                kept.append(text)
        for reason, places in left_out.items():
            count = (
                f"{len(places):,} rows {reason} are left out, from" if places[1:] else f"A row {reason} is left out:"
            )
            self.notes.append(f"{count} {places[0].short}.")
        return kept

    def _check_classes(self, texts: Sequence[Text], classes: Sequence[str], source: str) -> None:
        counts = Counter(text.key for text in texts)
        first = {text.key: text for text in reversed(texts)}
        if len(classes) < 2:
            found = f"only {listed(classes)}" if classes else "no labelled text"
            raise JobError(f"a classifier needs two classes or more, and {source} has {found}")
        if all(is_number(key) for key, count in counts.items() if count > 1 and key not in DOUBTFUL):
            _check_numbers(texts)
        if len(classes) > max(len(texts) / 2, 5):
            raise JobError(
                f"{source} has {len(classes):,} labels for {len(texts):,} texts, such as {listed(classes, 3)}, which "
                "leaves too few of each. If that is the wrong column, name another with label_column="
            )
        for key, text in first.items():
            if len(parts := re.split(r"\s*[,;|]\s*", key)) > 1 and all(part in counts for part in parts):
                raise JobError(
                    f"{text.place} has several labels, {shown(text.label)}, and text-classification takes one"
                )
            if key in DOUBTFUL and not self._is_told_unlabelled:
                self._check_doubtful(text, counts)
        if lone := [text for text in texts if counts[text.key] == 1]:
            labels = listed([text.label for text in lone], 3)
            self.notes.append(
                f"Only one text has each of these labels, as if mistyped: {labels}. See {lone[0].place.short}."
            )

    def _check_doubtful(self, text: Text, counts: Counter[str]) -> None:
        """Such a label passes for a class if it is about as common as the others."""
        setting = f"unlabelled={text.label.strip()!r}"
        if 2 * counts[text.key] < statistics.median(count for key, count in counts.items() if key != text.key):
            raise JobError(
                f"{text.place} has the rare label {shown(text.label)}, which may mean that it has none. Set {setting} "
                "to leave such rows out, or unlabelled='' if it is a class"
            )
        self.notes.append(f"The label {shown(text.label)} is a class. If it means that a text has none, set {setting}.")


def check_quotes(texts: Iterable[Text], keys: set[str]) -> None:
    """Two stray quotes in a CSV file make a valid cell of the rows between them, and only the labels betray it."""
    for text in texts:
        if keys.intersection(text.swallowed[:-1]) and keys.intersection(text.swallowed[1:]):
            raise JobError(f"{text.place} opens a quote that takes in the rows after it. {QUOTING}")


def _check_numbers(texts: Sequence[Text]) -> None:
    """Where most labels are numbers, all must be whole ones."""
    odd = next((text for text in texts if whole_number(text.key) is None and text.key not in DOUBTFUL), None)
    if odd and 2 * sum(is_number(text.key) for text in texts) > len(texts):
        raise JobError(
            f"{odd.place} has the label {shown(odd.label)} among numbers, and text-classification learns classes, not "
            "real numbers. Give each class a name or a whole number"
        )


def _as_string(value: object, place: Place) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        return None
    if _SURROGATE.search(str(value)):
        raise JobError(f"{place} has half of a character's escape, such as \\ud83d. Complete it, or delete it")
    return str(value)


def _is_total(text: Text, is_last: bool) -> bool:
    """A spreadsheet's row, in any language if it ends the table."""
    cells = (text.text.strip(), text.label.strip())
    if any(len(cell.split()) > 3 for cell in cells):
        return False
    if any(map(_TOTAL.match, cells)):
        return any(map(str.isdigit, "".join(cells)))
    return is_last and any(is_number(cell) and len(cell) > 1 for cell in cells)
