"""Applies a tokenizer's chat template, and finds the assistant's turns in the text that it gives.

A trial chat shows the header that opens an answer and the tokens that end one. Each real chat is rendered a second time
with an anchor in every turn, so that they are looked for only beside the right one, whatever the texts hold.
"""

import contextlib
import datetime
import functools
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from .chat_rows import Chat, Turn, is_learnt
from .control_tokens import any_of, control_tokens_of
from .errors import JobError
from .rows import shown

# For a tokenizer that has none.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)

# Templates get this as today's date, so that a run can be repeated.
TODAY = datetime.datetime(2024, 7, 26)
ASKS_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")

_SECRET = secrets.token_hex(8)
_ANCHOR = re.compile(f"{_SECRET}(\\d+)_")
_ATOM = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)

_TRIAL = [{"role": role, "content": f"Trial{number}"} for number, role in enumerate(["user", "assistant"] * 2)]
_TRIAL_CALL = {"type": "function", "id": "123456789", "function": {"name": "trial", "arguments": {"key": "Trial1"}}}


class _Unfit(Exception):
    """Its message says what the template does."""


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        try:
            self.trial = self._render(_TRIAL)
            if re.findall(r"Trial\d", self.trial) != [turn["content"] for turn in _TRIAL]:
                raise _Unfit("does not write the text of each turn once")
            _, before_first, after_first, before_last, after_last = re.split(r"Trial\d", self.trial)
            if before_first == after_first or not before_first.strip():
                raise _Unfit("does not mark whose turn it is, so its turns cannot be told apart")
            self._opening, self._header = self._find_opening(before_first, before_last)
            self.ends = self._find_ends(after_first, after_last)
        except _Unfit as error:
            raise JobError(f"the chat template {error}. Give another with template=") from None
        self._end = any_of(self.ends)
        self._takes_system = False
        with contextlib.suppress(_Unfit):
            self._takes_system = bool(self._anchored([{"role": "system", "content": "Trial"}, *_TRIAL], None))

    def moves_system(self, chat: Chat) -> bool:
        """Whether its system's text goes before the first user's, as the template would refuse or drop it."""
        return not self._takes_system and [turn["role"] for turn in chat.turns[:2]] == ["system", "user"]

    def pieces(self, chat: Chat) -> list[str]:
        """Its text up to the end of the last answer to learn. Every second piece is such an answer."""
        chat = self._fitted(chat)
        with _naming(chat):
            text, anchors = self._anchored(chat.turns, chat.tools)
            pieces, done, position = [], 0, 0
            for index in range(max(index for index, turn in enumerate(chat.turns) if is_learnt(turn)) + 1):
                if chat.turns[index]["role"] != "assistant":
                    position = anchors.get(index, position)
                    continue
                if index == len(chat.turns) - 1 and "tool_calls" not in chat.turns[index]:
                    text += "" if self._end.search(text, anchors[index]) else self.ends[0]  # Some leave the last open.
                start, position = self._span(chat, index, text, anchors, position)
                if is_learnt(chat.turns[index]):
                    pieces += [text[done:start], text[start:position]]
                    done = position
            return pieces

    def prompt(self, chat: Chat) -> str:
        """Its text, and the opening of an answer."""
        with _naming(chat):
            return self._anchored(self._fitted(chat).turns, chat.tools, add_generation_prompt=True)[0]

    def _fitted(self, chat: Chat) -> Chat:
        if not self.moves_system(chat):
            return chat
        system, user, *rest = chat.turns
        content = "\n\n".join(filter(None, [system["content"], user["content"]]))
        return chat._replace(turns=[user | {"content": content}, *rest])

    def _find_opening(self, *before_answers: str) -> tuple[str, str]:
        """What a prompt ends with, and the start of it that every answer has. The rest may open a thought."""
        closed, opened = (
            self._render(_TRIAL[:1], add_generation_prompt=each).partition("Trial0")[2] for each in (False, True)
        )
        if closed == opened and before_answers[0].strip() != opened.strip():
            raise _Unfit("does not open the assistant's turn for add_generation_prompt")
        start = 0 if closed == opened else _shared(closed, opened)
        header = re.split("</?think>", opened[start : min(_shared(opened, each) for each in before_answers)])[0]
        if not header.strip():
            raise _Unfit("opens an answer in a prompt unlike in a chat, so its turns cannot be told apart")
        return opened[start:], header

    def _find_ends(self, *after_answers: str) -> list[str]:
        """An earlier answer, the last one and a call of a tool may each end with a token of their own."""
        control = any_of(control_tokens_of(self._tokenizer, self.trial))
        ends: list[str] = []
        for text in after_answers:
            if not any(end in text for end in ends) and (run := re.search(f"(?:{control.pattern})+", text)):
                tokens = control.findall(run[0])
                ends.append(self._tokenizer.eos_token if self._tokenizer.eos_token in tokens else tokens[0])
        if not ends:
            raise _Unfit(
                f"ends an answer with {shown(after_answers[-1])}, which has no special token of the tokenizer, so the "
                "model could not learn to stop"
            )
        with contextlib.suppress(_Unfit):
            call = {"role": "assistant", "content": "", "tool_calls": [_TRIAL_CALL]}
            text = self._render([_TRIAL[0], call]).partition("Trial1")[2].rstrip()
            if not any(end in text for end in ends):
                ends += [token for token in control.findall(text)[-1:] if text.endswith(token)]
        return ends

    def _span(self, chat: Chat, index: int, text: str, anchors: dict[int, int], position: int) -> tuple[int, int]:
        """That of an assistant's turn which comes after `position`, from after its header to after its end token."""
        limit = next((anchors[later] for later in range(index + 1, len(chat.turns)) if later in anchors), len(text))
        if (start := text.find(self._header, position, anchors.get(index, limit))) >= 0:
            start += max(len(self._header), _shared(self._opening, text[start : start + len(self._opening) + 64]))
        elif index and chat.turns[index - 1]["role"] == "tool":
            start = position + _shared(self._after_results(chat, index), text[position:limit])
        if start < 0 or not (end := self._end.search(text, anchors.get(index, start), limit)):
            raise _Unfit(
                f"gives turn {index + 1} no {'header' if start < 0 else 'end token'}, so the turns cannot be told apart"
            )
        return start, end.end()

    def _after_results(self, chat: Chat, index: int) -> str:
        """What a prompt has after the anchor of a tool's result. Some templates go on from there without a header."""
        call = next((each for each in range(index - 1, -1, -1) if chat.turns[each]["role"] != "tool"), 0)
        turns = [_TRIAL[0], *chat.turns[call:index]]
        text, anchors = self._anchored(turns, None, add_generation_prompt=True)
        return text[anchors[len(turns) - 1] :]

    def _anchored(
        self, turns: Sequence[Turn], tools: list[Any] | None, add_generation_prompt: bool = False
    ) -> tuple[str, dict[int, int]]:
        """The text, and by each turn's index a position in it that is near the end of what the turn says."""
        marked = [_with_anchor(turn, index) for index, turn in enumerate(turns)]
        text, with_anchors = (self._render(each, tools, add_generation_prompt) for each in (turns, marked))
        anchors: dict[int, int] = {}
        removed = 0
        for anchor in _ANCHOR.finditer(with_anchors):
            anchors.setdefault(int(anchor[1]), anchor.start() - removed)
            removed += len(anchor[0])
        for index, turn in enumerate(turns):
            if index not in anchors and marked[index] is not turn:
                what = "the tool calls of" if "tool_calls" in turn else f"the {turn['role']}'s text in"
                raise _Unfit(f"leaves out {what} turn {index + 1}")
        if _ANCHOR.sub("", with_anchors) != text:
            raise _Unfit("rewrites the texts, so the turns cannot be told apart")
        if tools and tools[0]["function"]["name"] not in text:
            raise _Unfit("leaves out the row's tools")
        return text, anchors

    def _render(
        self, turns: Sequence[Turn], tools: list[Any] | None = None, add_generation_prompt: bool = False
    ) -> str:
        try:
            template = _dated(self._tokenizer.get_chat_template(tools=tools))
            options = {"chat_template": template, "add_generation_prompt": add_generation_prompt, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(turns, tools, **options))
        except Exception as error:  # A template is a program, and may raise anything.
            line = f" in its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise _Unfit(f"fails{line}: {' '.join(str(error).split())[:300].rstrip('.')}") from error


@contextlib.contextmanager
def _naming(chat: Chat) -> Iterator[None]:
    try:
        yield
    except _Unfit as error:
        raise JobError(
            f"{chat.place} does not suit the chat template, which {error}. Change the row, or give another template "
            "with template="
        ) from None


@functools.cache
def _dated(template: str) -> str:
    return ASKS_DATE.sub(lambda call: repr(TODAY.strftime(call[2])), template)


def _with_anchor(turn: Turn, index: int) -> Turn:
    """It lies where it changes nothing else that a template does. So some empty turns have none."""
    anchor = f"{_SECRET}{index}_"
    if "tool_calls" in turn:
        *calls, last = turn["tool_calls"]
        function = last["function"] | {"name": last["function"]["name"] + anchor}
        return turn | {"tool_calls": [*calls, last | {"function": function}]}
    content = turn["content"]
    if not content.strip() and turn["role"] in ("system", "assistant"):
        return turn
    end = len(content.rstrip().removesuffix("</tool_response>"))
    return turn | {"content": content[:end] + anchor + content[end:]}


def _shared(one: str, other: str) -> int:
    """The length of their common start, in whole words and tags."""
    atoms: Any = [_ATOM.findall(one), _ATOM.findall(other)]
    return sum(map(len, os.path.commonprefix(atoms)))
