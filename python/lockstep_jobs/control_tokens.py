"""Tokenizes so that only a chat template can write a control token, and a text that spells one stays text.

The tokenizer here knows each control token only by an alias. Spellings and aliases are swapped in a chat's texts, and
again in what the template makes of them. That gives the texts back as they were, and the template's tokens as aliases.
"""

import re
import secrets
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import tokenizers

_TAG = re.compile(r"<.+>|\[.+\]")

# Such tags as <think> and <tool_call> mark the parts of a turn, and delimit none. An answer may have the first kind.
_OF_ANSWERS = re.compile("think|tool.?call", re.IGNORECASE)
_WITHIN_TURNS = re.compile(f"{_OF_ANSWERS.pattern}|tool.?response|</?tools>|</?arg_", re.IGNORECASE)


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


def control_tokens_of(tokenizer: Any, template: str) -> set[str]:
    """The special ones, and any others that the text of a template has to delimit turns."""
    return {
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special
        or (_TAG.fullmatch(token.content) and token.content in template and not _WITHIN_TURNS.search(token.content))
    } | set(tokenizer.all_special_tokens)


class GuardedTokenizer:
    def __init__(self, tokenizer: Any, template: str) -> None:
        added, controls = tokenizer.added_tokens_decoder, control_tokens_of(tokenizer, template)
        secret = secrets.token_hex(8)
        aliases = {token.content: f"<{secret}{number}>" for number, token in added.items() if token.content in controls}
        self._swapped: dict[str, str] = aliases | {alias: spelling for spelling, alias in aliases.items()}
        self._either = re.compile(f"<{secret}\\d+>|{any_of(aliases).pattern}")
        self.spelling = any_of(aliases)
        self.spelling_in_answer = any_of(
            each for each in aliases if not (_OF_ANSWERS.search(each) and each in template)
        )

        original = tokenizer.backend_tokenizer
        self._core = tokenizers.Tokenizer(original.model)
        self._core.normalizer = original.normalizer
        self._core.pre_tokenizer = _breaking(original, aliases)
        names = {number: aliases.get(token.content, token.content) for number, token in added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        self._core.add_tokens(
            [
                tokenizers.AddedToken(names[number], **{flag: getattr(token, flag) for flag in flags})
                for number, token in added.items()
            ]
        )
        self._added_ids = {self._core.token_to_id(name): number for number, name in names.items()}

    def hide(self, value: Any, is_answer: bool = False) -> Any:
        """What to give a template. An answer may use the tokens that the template itself has for thoughts and tools."""
        if isinstance(value, str):
            return (self.spelling_in_answer if is_answer else self.spelling).sub(self._swap, value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(each, is_answer) for key, each in value.items()}
        return [self.hide(each, is_answer) for each in value] if isinstance(value, list) else value

    def reveal(self, rendered: str) -> str:
        """What to encode, of the text that a template gave."""
        return self._either.sub(self._swap, rendered)

    def encode(self, texts: Sequence[Sequence[str]]) -> Iterator[tuple["array[int]", bytearray]]:
        """Each text is in pieces. Gives its tokens, and a 1 for each that has a part of every second piece."""
        encodings = self._core.encode_batch(["".join(pieces) for pieces in texts], add_special_tokens=False)
        for pieces, encoding in zip(texts, encodings, strict=True):
            ids, offsets, bounds = encoding.ids, encoding.offsets, list(accumulate(map(len, pieces)))
            marks = bytearray(len(ids))
            for start, end in zip(bounds[::2], bounds[1::2], strict=False):
                first = bisect_right(offsets, start, key=lambda offset: offset[1])
                last = bisect_left(offsets, end, key=lambda offset: offset[0])
                if first < last and offsets[first][0] < start and ids[first] in self._added_ids:
                    first += 1  # A header that takes in the spaces after it.
                marks[first:last] = b"\1" * (last - first)
            yield array("i", [self._added_ids.get(each, each) for each in ids]), marks

    def _swap(self, match: re.Match[str]) -> str:
        return self._swapped[match[0]]


def _breaking(tokenizer: Any, spellings: Iterable[str]) -> Any:
    """Its pre-tokenizer, which then also breaks the spellings that its vocabulary has as words, as Unigram's does."""
    model = tokenizer.model
    words = [
        each
        for each in spellings
        if each[1:] and model.token_to_id(each) is not None and len(model.tokenize(each)) == 1
    ]
    if not words:
        return tokenizer.pre_tokenizer
    pattern = tokenizers.Regex("|".join(f"{re.escape(word[0])}(?={re.escape(word[1:])})" for word in words))
    steps = [tokenizer.pre_tokenizer, tokenizers.pre_tokenizers.Split(pattern, "isolated")]
    return tokenizers.pre_tokenizers.Sequence([step for step in steps if step is not None])
