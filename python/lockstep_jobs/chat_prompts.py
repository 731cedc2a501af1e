"""What a trained language model is asked: by `lockstep predict`, and for the report."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .chat_encoder import Encoder, settings_of
from .chat_rows import Chat, Document, is_learnt, pair
from .chat_samples import Sample
from .chat_sources import has_rows, rows_in
from .errors import JobError
from .text_inputs import inputs_of

# Of a document, the model is given so many tokens to go on from, and as many again are expected.
_OPENING = 32


class Prompt(NamedTuple):
    shown: str
    tokens: list[int]
    expected: str  # Empty if it is not known.
    place: str


def read_prompts(sources: Sequence[str], encoder: Encoder) -> list[Prompt]:
    """A chat that ends with an answer is asked for that one."""
    prompts = []
    for chat in _chats_in(sources):
        is_answered = bool(chat.turns) and chat.turns[-1]["role"] == "assistant"
        if len(chat.turns) == is_answered:
            raise JobError(f"{chat.place} has no turn to answer")
        prompts.append(_asking(chat, len(chat.turns) - is_answered, encoder))
    if not prompts:
        raise JobError("there is no prompt in what was given")
    return prompts


def kept_prompts(prepared: Path) -> list[Prompt]:
    """A few of the validation."""
    return [Prompt(*each) for each in settings_of(prepared)["prompts"]]


def prompt_of(sample: Sample, encoder: Encoder) -> Prompt | None:
    """For its first answer to a user, or for more of its text."""
    example = sample.example
    if isinstance(example, Document):
        length = min(_OPENING, (len(sample.tokens) + len(encoder.start_tokens)) // 2)
        opening, rest = sample.tokens[:length].tolist(), sample.tokens[length : length + _OPENING]
        return Prompt(
            encoder.spell(opening[len(encoder.start_tokens) :]), opening, encoder.decode(rest), example.place.short
        )
    turns = example.turns
    answers = (
        index for index in range(1, len(turns)) if is_learnt(turns[index]) and turns[index - 1]["role"] == "user"
    )
    return next((_asking(example, index, encoder) for index in answers), None)


def _chats_in(sources: Sequence[str]) -> Iterator[Chat]:
    for given in inputs_of(sources, has_rows):
        for each in rows_in(given, needs_answers=False) if isinstance(given, Path) else [given]:
            yield each if isinstance(each, Chat) else pair(each.place, each.text)


def _asking(chat: Chat, index: int, encoder: Encoder) -> Prompt:
    """For the turn at `index`, which it may lack."""
    asked, answer = chat.turns[:index], chat.turns[index] if index < len(chat.turns) else {}
    question = next((turn for turn in reversed(asked) if turn["role"] == "user"), asked[-1])
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in answer.get("tool_calls", [])]
    expected = "\n".join(filter(None, [answer.get("content"), *calls]))
    return Prompt(question["content"], encoder.prompt(chat._replace(turns=asked)), expected, chat.place.short)
