"""Labels as people type them and programs save them: which are the same, and which are none."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction

# What spreadsheets, pandas and databases write for a missing value.
MISSING = frozenset({"", "n/a", "<na>", "nan", "null", "\\n", "#n/a", "#div/0!", "#name?", "#num!", "#ref!", "#value!"})

# These name a class in some tables, and a missing value in others.
DOUBTFUL = frozenset({"na", "none", "-1", "-", "?"})

_NUMBER = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|\.\d+)([eE][-+]\d{1,3})?")
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\ufeff"))


def fold(text: str) -> str:
    """The same for texts that differ only in case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(_INVISIBLE).casefold().split())


@functools.lru_cache(1 << 16)
def key_of(label: str) -> str:
    """The same for all spellings of one label."""
    folded = fold(label)
    if (number := whole_number(folded)) is not None:
        return str(number)
    folded = folded.removesuffix(".") or folded
    return {"false": "0", "true": "1"}.get(folded, folded)


def is_number(label: str) -> bool:
    return len(label) < 40 and _NUMBER.fullmatch(label) is not None


def whole_number(label: str) -> int | None:
    value = Fraction(label.replace(",", ".").replace("\u2212", "-")) if is_number(label) else None
    return int(value) if value is not None and value.denominator == 1 else None


def class_names(labels: Iterable[str]) -> list[str]:
    """Each class in its commonest spelling. Numbers come first, by their value, and then words."""
    spellings: Counter[str] = Counter()
    for label, count in Counter(labels).items():
        tidy = " ".join(unicodedata.normalize("NFC", label).translate(_INVISIBLE).split())
        spellings[key_of(tidy) if is_number(tidy) and not tidy.isdigit() else tidy] += count
    names = {key_of(name): name for name in sorted(spellings, key=lambda name: (spellings[name], -len(name), name))}
    return [
        names[key] for key in sorted(names, key=lambda key: (whole_number(key) is None, whole_number(key) or 0, key))
    ]


def rows_for(classes: Sequence[str], trained: Sequence[str]) -> list[int] | None:
    """The row of each class in a head that was trained for the same ones, in any order and spelling."""
    for wanted, found in ((classes, trained), ([*map(key_of, classes)], [*map(key_of, map(str, trained))])):
        rows = {name: row for row, name in enumerate(found)}
        if len(rows) == len(found) == len(wanted) and rows.keys() == set(wanted):
            return [rows[name] for name in wanted]
    return None
