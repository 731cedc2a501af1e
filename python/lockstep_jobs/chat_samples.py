"""Fits examples to max_length, and tells what becomes of them."""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .chat_encoder import Encoded, Encoder
from .chat_rows import Document, Example
from .chat_sources import examples_in
from .errors import JobError
from .rows import Place, names_of

_CUT = "cut to max_length, which is {max_length} tokens"
_WINDOWS = "divided into windows of max_length, which is {max_length} tokens"
_EMPTY = "left out, with nothing to learn"
_TOO_LATE = "left out, with nothing to learn within max_length, which is {max_length} tokens"

_MOST_RUNS_SHOWN = 4
_LONGEST_RUN_SHOWN = 200


class Sample(NamedTuple):
    example: Example
    window: int  # Which of the example's samples it is.
    tokens: "array[int]"
    learnt: bytes


class Samples:
    """Those of some files. `notes` counts the rows once all are read."""

    def __init__(self, files: Sequence[Path], encoder: Encoder, max_length: int) -> None:
        if max_length <= len(encoder.start_tokens):
            raise JobError(f"max_length is {max_length}, which leaves no room after the tokens that start a text")
        self._files, self._encoder, self._max_length = files, encoder, max_length
        self._rows = 0
        self._counts: Counter[str] = Counter()
        self._first: dict[str, Place] = {}
        self._last: dict[str, int] = {}

    def __iter__(self) -> Iterator[Sample]:
        before = None  # The last token of a document's previous part.
        for encoded in self._encoder.encode(examples_in(self._files)):
            example = encoded.example
            self._rows += before is None
            for remark in encoded.remarks:
                self._count(remark, example)
            if isinstance(example, Document):
                yield from self._windows(example, encoded.tokens, before)
                before = (encoded.tokens[-1:] or before) if example.goes_on else None
            else:
                yield from self._cut(encoded)
        self._check()

    def notes(self) -> list[str]:
        notes = [
            f"{count:,} of {self._rows:,} row{'s' * (self._rows > 1)} {'are' if count > 1 else 'is'} "
            f"{fate.format(max_length=self._max_length)}. See {self._first[fate].short}."
            for fate, count in self._counts.items()
        ]
        if not self._counts.keys() & {_CUT, _TOO_LATE, _WINDOWS}:
            notes.append(f"No row of {names_of(self._files)} is cut: max_length is {self._max_length} tokens.")
        return notes

    def _cut(self, encoded: Encoded) -> Iterator[Sample]:
        example, tokens, learnt = encoded[:3]
        is_long = learnt.rfind(1) >= self._max_length
        if length := learnt.rfind(1, 1, self._max_length) + 1:
            self._count(_CUT, example, is_long)
            yield Sample(example, 0, tokens[:length], b"\0" + learnt[1:length])
        else:
            self._count(_TOO_LATE if is_long else _EMPTY, example)

    def _windows(self, document: Document, tokens: "array[int]", before: "array[int] | None") -> Iterator[Sample]:
        """Each starts as a text does, or else with the token before it, so that every token is learnt once."""
        if before is None and not document.goes_on and not (tokens and document.text.strip()):
            self._count(_EMPTY, document)
            return
        start = self._encoder.start_tokens
        if not document.goes_on:
            tokens = tokens + array("i", [self._encoder.tokenizer.eos_token_id])
        if not start and before:
            tokens = before + tokens
        lead = len(start) or 1
        step = self._max_length - lead
        for window, first in enumerate(range(0 if start else 1, len(tokens), step)):
            self._count(_WINDOWS, document, window > 0)
            body = tokens[first : first + step]
            yield Sample(document, window, (start or tokens[first - 1 : first]) + body, bytes(lead) + b"\1" * len(body))

    def _count(self, fate: str, example: Example, is_so: bool = True) -> None:
        """Once for each row."""
        if is_so and self._last.get(fate) != self._rows:
            self._counts[fate] += 1
            self._first.setdefault(fate, example.place)
            self._last[fate] = self._rows

    def _check(self) -> None:
        empty, late = self._counts[_EMPTY], self._counts[_TOO_LATE]
        if 2 * (empty + late) <= self._rows:
            return
        if late >= empty:
            cause = f"no answer starts within max_length, which is {self._max_length} tokens. Raise it"
        else:
            cause = "it needs an assistant's turn, a completion or a text that is not empty"
        raise JobError(
            f"{empty + late:,} of {self._rows:,} rows have nothing to learn, such as "
            f"{self._first[_TOO_LATE if late >= empty else _EMPTY]}: {cause}"
        )


def describe(tokens: Sequence[int], learnt: bytes, encoder: Encoder) -> str:
    """A sample on one short line."""
    runs = [
        (mark, [token for token, _ in run])
        for mark, run in itertools.groupby(zip(tokens, learnt, strict=True), lambda each: each[1])
    ]
    line = ""
    for mark, run in runs[:_MOST_RUNS_SHOWN]:
        text, half = encoder.spell(run), _LONGEST_RUN_SHOWN // 2
        text = text if len(text) <= _LONGEST_RUN_SHOWN else f"{text[:half]} … {text[-half:]}"
        text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
        line += f"⟦{text}⟧" if mark else text
    return f"A sample, with what is learnt in ⟦ ⟧: {line}{' …' * (len(runs) > _MOST_RUNS_SHOWN)}"
