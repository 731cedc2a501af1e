"""The texts that `lockstep predict` is given: in tables, in files of one a line, or as its arguments."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .errors import JobError
from .labels import key_of
from .rows import Place, lines_of
from .tables import READERS, TEXT_SUFFIXES, splits_of
from .text_tables import Text, TextTables, check_quotes


def read_to_predict(reader: TextTables, sources: Sequence[str], classes: Sequence[str]) -> list[Text]:
    inputs = inputs_of(sources, lambda file: file.suffix.lower() not in TEXT_SUFFIXES)
    texts = [
        text
        for each in inputs
        for text in (reader.read([each], needs_labels=False) if isinstance(each, Path) else [each])
    ]
    check_quotes(texts, set(map(key_of, classes)))
    if not texts:
        raise JobError("there is no text in what was given")
    return texts


def inputs_of(sources: Sequence[str], is_table: Callable[[Path], bool]) -> Iterator[Text | Path]:
    """Each argument or line that is a text, and each file that is a table."""
    for number, source in enumerate(sources, 1):
        path = Path(source)
        if not os.path.exists(source):
            if _looks_like_a_path(source):
                raise JobError(
                    f"there is no file {source!r}. If that is a text, give it in a file or on standard input, as -"
                )
            yield Text(Place(Path("the command"), number, "argument"), source)
        elif path.is_dir() or is_table(path):
            yield from sorted(file for files in splits_of(path).values() for file in files)
        else:
            yield from (Text(Place(path, count), line.rstrip("\n")) for count, line in lines_of(path) if line.strip())


def _looks_like_a_path(source: str) -> bool:
    """A single word does if it has an ending or a slash. Several must end as a table does, or start in a folder."""
    if len(source.split()) == 1:
        return re.search(r"[^.]\.[a-z]\w+$|[a-z.~]/|^/", source, re.IGNORECASE) is not None
    return source.lower().endswith((*READERS, ".txt", ".xlsx")) or os.path.isdir(os.path.dirname(source))
