"""A model's tokenizer, and the file of tokens that jobs/tasks/texts/text_file.h maps."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from transformers import AutoTokenizer

from .errors import JobError
from .hub import loading
from .labels import key_of
from .text_tables import Text

_TEXTS_AT_ONCE = 256


def load_tokenizer(source: str) -> Any:
    """It pads at the end, and a text that spells a special token stays text. Both are saved with it."""
    return open_tokenizer(source, split_special_tokens=True, padding_side="right")


def open_tokenizer(source: str, **options: Any) -> Any:
    """With a token to pad with."""
    with loading(source, "tokenizer of"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **options)
    # Without its files, transformers makes one that knows only the special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise JobError(f"{source!r} has no tokenizer's files. Save them there, or name others with tokenizer=")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.pad_token is None:
        raise JobError(f"the tokenizer of {source!r} has no token to pad with. Save it with a pad_token")
    return tokenizer


@dataclass
class Tokens:
    """Those of some texts, end to end."""

    texts: Sequence[Text]
    ids: "array[int]" = field(default_factory=lambda: array("i"))
    lengths: list[int] = field(default_factory=list)
    cut: int = 0

    def save(self, file: Path, classes: Sequence[str] | None) -> None:
        """With labels if `classes` are given."""
        strings = [each.encode() for text in self.texts for each in (text.text, text.place.short)]
        tensors: dict[str, Any] = {
            "tokens": np.frombuffer(self.ids, np.int32),
            "token_starts": np.cumsum([0, *self.lengths], dtype=np.int64),
            "strings": np.frombuffer(b"".join(strings), np.uint8),
            "string_starts": np.cumsum([0, *map(len, strings)], dtype=np.int64),
        }
        if classes is not None:
            labels = {key_of(name): label for label, name in enumerate(classes)}
            tensors["labels"] = np.array([labels[text.key] for text in self.texts], np.int64)
        file.write_bytes(safetensors.numpy.save(tensors))


def tokenize(tokenizer: Any, texts: Sequence[Text], max_length: int) -> Tokens:
    tokens = Tokens(texts)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        batch = [text.text for text in texts[start : start + _TEXTS_AT_ONCE]]
        rows = tokenizer(batch, truncation=True, max_length=max_length)["input_ids"]
        if full := [text for text, row in zip(batch, rows, strict=True) if len(row) == max_length]:
            longer = tokenizer(full, truncation=True, max_length=max_length + 1)["input_ids"]
            tokens.cut += sum(len(row) > max_length for row in longer)
        rows = [row or [tokenizer.pad_token_id] for row in rows]  # A model must have something to attend to.
        tokens.ids.extend(itertools.chain.from_iterable(rows))
        tokens.lengths += map(len, rows)
    return tokens


def describe_losses(tokenizer: Any, parts: Sequence[Tokens], max_length: int) -> list[str]:
    """What the model will not see of the texts."""
    notes = []
    if cut := sum(part.cut for part in parts):
        total = sum(len(part.texts) for part in parts)
        notes.append(f"{cut:,} of {total:,} texts are cut to max_length, which is {max_length} tokens.")
    if tokenizer.unk_token_id not in (None, tokenizer.pad_token_id):
        unknown = sum(part.ids.count(tokenizer.unk_token_id) for part in parts) / sum(len(part.ids) for part in parts)
        if unknown > 0.05:
            notes.append(
                f"{unknown:.0%} of the tokens are unknown to the tokenizer. A model of their language is better."
            )
    return notes
