"""Turns chats and documents into tokens: samples to learn, and prompts to answer."""

import functools
import itertools
import json
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .chat_rows import Chat, Document, Example, is_learnt
from .chat_sources import Data
from .chat_template import ASKS_DATE, PLAIN_TEMPLATE, TODAY, ChatTemplate
from .control_tokens import GuardedTokenizer
from .errors import JobError
from .rows import lines_of
from .tokens import open_tokenizer

# In prepared/, for the calls that come after training.
_SETTINGS = "encoding.json"

_CHARACTERS_AT_ONCE = 1 << 18
_EXAMPLES_AT_ONCE = 512


class Encoded(NamedTuple):
    """An example at its whole length."""

    example: Example
    tokens: "array[int]"
    learnt: bytearray
    remarks: list[str]  # Each says what was done to it, after "The row is".


class Encoder:
    def __init__(self, tokenizer: Any, is_chat: bool, notes: Sequence[str] = ()) -> None:
        """`is_chat` says whether a prompt that is a string is a user's turn, or else a text to go on from."""
        self.tokenizer, self.is_chat, self.notes = tokenizer, is_chat, list(notes)
        self._guarded = GuardedTokenizer(
            tokenizer, f"{tokenizer.chat_template}{self._template.trial if is_chat else ''}"
        )
        ends = [*(self._template.ends if is_chat else []), tokenizer.eos_token]
        self.end_tokens: list[int] = tokenizer.convert_tokens_to_ids([end for end in dict.fromkeys(ends) if end])
        self.start_tokens = array("i", _start_tokens(tokenizer))

    @classmethod
    def for_job(cls, job: Mapping[str, Any], data: Data) -> "Encoder":
        source = job.get("tokenizer", job["model"])
        tokenizer, notes = open_tokenizer(source), []
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token is None:
            lack = "eos_token" if tokenizer.eos_token is None else "tokenizer.json"
            raise JobError(f"the tokenizer of {source!r} has no {lack}. Name another with tokenizer=")
        if (file := job.get("template")) is not None:
            tokenizer.chat_template = None if file == "none" else "".join(line for _, line in lines_of(Path(file)))
        if data.has_chats and tokenizer.chat_template is None:
            tokenizer.chat_template = (
                "{{ bos_token }}" * bool(_start_tokens(tokenizer) and tokenizer.bos_token) + PLAIN_TEMPLATE
            )
            notes.append(
                "The tokenizer has no chat template, so it gets a plain one, of 'User:' and 'Assistant:', which is "
                "saved with the model. Give another with template=."
            )
        is_chat = tokenizer.chat_template is not None and (data.has_chats or data.has_pairs)
        if data.has_pairs and is_chat:
            notes.append(
                "A prompt is a user's turn, and its completion the answer. To join them as they are, set template=none."
            )
        elif data.has_pairs:
            notes.append("A prompt is joined with its completion as they are, without a chat template.")
        if is_chat and ASKS_DATE.search(str(tokenizer.chat_template)):
            notes.append(f"The chat template is told that today is {TODAY:%Y-%m-%d}, so that the run can be repeated.")
        return cls(tokenizer, is_chat, notes)

    @classmethod
    def of_run(cls, prepared: Path) -> "Encoder":
        return cls(open_tokenizer(str(prepared / "model")), settings_of(prepared)["is_chat"])

    def save(self, prepared: Path, **settings: Any) -> None:
        """All but the tokenizer, and anything else for `settings_of`."""
        (prepared / _SETTINGS).write_text(json.dumps({"is_chat": self.is_chat, **settings}))

    def encode(self, examples: Iterable[Example]) -> Iterator[Encoded]:
        """A document comes without the tokens that start and end one."""
        for batch in _batches((example, self._pieces(example)) for example in examples):
            encodings = self._guarded.encode([pieces for _, pieces in batch])
            for (example, pieces), (tokens, learnt) in zip(batch, encodings, strict=True):
                if isinstance(example, Chat) and pieces and self._is_joined(example):
                    tokens = self.start_tokens + tokens + array("i", [self.tokenizer.eos_token_id])
                    learnt = bytearray(len(self.start_tokens)) + learnt + b"\1"
                yield Encoded(example, tokens, learnt, list(self._remarks(example, pieces)))

    def prompt(self, chat: Chat) -> list[int]:
        """The tokens that its next answer would follow in training."""
        if self._is_joined(chat):
            start, text = self.start_tokens.tolist(), _joined(chat)[0]
        else:
            start, text = [], self._guarded.reveal(self._template.prompt(self._hidden(chat)))
        [(tokens, _)] = self._guarded.encode([[text]])
        return [*start, *tokens] or [self.tokenizer.eos_token_id]

    def decode(self, tokens: Sequence[int]) -> str:
        """An answer, up to the token that ends it."""
        answer = list(itertools.takewhile(lambda token: token not in self.end_tokens, tokens))
        return self.spell(answer).removeprefix(" ")

    def spell(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if self.tokenizer.chat_template is None:
            raise JobError("the run was not trained on chats, and has no chat template. Give it prompts or texts")
        return ChatTemplate(self.tokenizer)

    def _is_joined(self, chat: Chat) -> bool:
        return chat.is_pair and not self.is_chat

    def _pieces(self, example: Example) -> list[str]:
        if isinstance(example, Document):
            return [example.text]
        if not any(map(is_learnt, example.turns)):
            return []
        if self._is_joined(example):
            return _joined(example)
        return list(map(self._guarded.reveal, self._template.pieces(self._hidden(example))))

    def _remarks(self, example: Example, pieces: Sequence[str]) -> Iterator[str]:
        if any(map(self._guarded.spelling.search, pieces)):
            yield "encoded with the spelling of a special token kept as text"
        if isinstance(example, Chat) and pieces and not self._is_joined(example):
            if self._template.moves_system(example):
                yield "encoded with the system's text before the first user's, as the template has no place for it"
            if _last_reasoning(example) not in pieces[-1]:
                yield "encoded without the reasoning of the last answer, which the chat template leaves out"

    def _hidden(self, chat: Chat) -> Chat:
        turns = [self._guarded.hide(turn, is_answer=turn["role"] == "assistant") for turn in chat.turns]
        return chat._replace(turns=turns, tools=self._guarded.hide(chat.tools))


def settings_of(prepared: Path) -> Any:
    return json.loads((prepared / _SETTINGS).read_text())


def _start_tokens(tokenizer: Any) -> list[int]:
    """Those that it puts before a text."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    return list(encoding["input_ids"][: sum(itertools.takewhile(bool, encoding["special_tokens_mask"]))])


def _joined(pair: Chat) -> list[str]:
    """The spaces that end a prompt go to its completion, since a word's token starts with its space."""
    text = "".join(turn["content"] for turn in pair.turns)
    prompt = pair.turns[0]["content"].rstrip(" ")
    return [prompt, text[len(prompt) :]]


def _last_reasoning(chat: Chat) -> str:
    answer = next(filter(is_learnt, reversed(chat.turns)))
    fields = (answer[key] for key in ("reasoning_content", "thinking", "reasoning") if key in answer)
    return str(next(fields, answer["content"].rpartition("</think>")[0])).rpartition("<think>")[2].strip()


def _batches(examples: Iterable[tuple[Example, list[str]]]) -> Iterator[list[tuple[Example, list[str]]]]:
    batch, size = [], 0
    for example, pieces in examples:
        batch.append((example, pieces))
        size += sum(map(len, pieces))
        if size >= _CHARACTERS_AT_ONCE or len(batch) == _EXAMPLES_AT_ONCE:
            yield batch
            batch, size = [], 0
    yield batch
