"""The kinds of row that a language model is trained on, each read as a chat or as a document."""

import json
import math
from typing import Any, NamedTuple

from .errors import JobError
from .rows import Columns, Place, Row, listed, shown

# As transformers has it, with a string as its content. Its "weight" is 0 if it is an answer that is not learnt.
Turn = dict[str, Any]

# A row's kind is given by the first of these that it has.
LEADING_COLUMNS = ("messages", "conversations", "prompt", "instruction", "text")
COLUMNS = Columns((), (*LEADING_COLUMNS, "completion", "input", "output", "history", "system", "tools"))

_ANSWERS = {"prompt": "completion", "instruction": "output"}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


class Chat(NamedTuple):
    place: Place
    turns: list[Turn]
    tools: list[Any] | None = None

    # Whether it is just a prompt and its completion, which need no template.
    is_pair: bool = False


class Document(NamedTuple):
    place: Place
    text: str
    goes_on: bool = False  # In the next one.


Example = Chat | Document


class _BadRow(Exception):
    """Its message follows the row's place."""


def example_of(row: Row, needs_answer: bool = True) -> Example:
    # Parquet gives every object the keys of all others.
    cells = _without_nulls(row.cells, is_deep=row.place.unit == "row")
    try:
        example = _example_of(row, cells, needs_answer)
        json.dumps(example, ensure_ascii=False, default=str).encode()
    except _BadRow as error:
        raise JobError(f"{row.place} {error}") from None
    except UnicodeEncodeError:
        raise JobError(
            f"{row.place} has half of a character's escape, such as \\ud83d. Complete it, or delete it"
        ) from None
    return example


def content_of(example: Example) -> bytes:
    """The same for rows that say the same."""
    texts = [example.text] if isinstance(example, Document) else [turn["content"] for turn in example.turns]
    return "\0".join(text.strip() for text in texts).encode()


def is_learnt(turn: Turn) -> bool:
    return turn["role"] == "assistant" and "weight" not in turn


def pair(place: Place, prompt: str) -> Chat:
    """One that lacks its completion."""
    return Chat(place, [{"role": "user", "content": prompt}], is_pair=True)


def _example_of(row: Row, cells: dict[str, Any], needs_answer: bool) -> Example:
    kind = _kind_of(row, cells)
    if kind == "text":
        return Document(row.place, _text(cells.get("text", ""), "its text"))
    if answer := _ANSWERS.get(kind, ""):
        if needs_answer and answer not in cells:
            raise _BadRow(f"has {kind!r} but no {answer!r}")
        turns = _turns_or_text(cells[kind], kind, "user") if kind == "prompt" else _instruction(cells)
        turns = [turn | {"weight": 0} if is_learnt(turn) else turn for turn in turns]
        turns += _turns_or_text(cells[answer], answer, "assistant") if answer in cells else []
    else:
        turns = _turns(cells[kind], kind)
    if cells.get("system") and not any(turn["role"] == "system" for turn in turns):
        turns = [{"role": "system", "content": _text(cells["system"], "its system")}, *turns]
    tools = [_with_function(_parsed(tool), "its tools") for tool in _list(cells.get("tools", ""), "tools")] or None
    is_bare = (
        not tools and not cells.get("system") and not any(isinstance(cells.get(each), list) for each in (kind, answer))
    )
    return Chat(row.place, turns, tools, is_pair=kind == "prompt" and is_bare)


def _kind_of(row: Row, cells: dict[str, Any]) -> str:
    """Data sets repeat a row in other forms, and a spreadsheet of several kinds of row has empty cells."""
    kinds = [name for name in LEADING_COLUMNS if name in cells]
    if "instruction" in cells and "completion" not in cells:
        kinds = [name for name in kinds if name != "prompt"]
    if kinds or "text" in row.cells:
        return next((name for name in kinds if cells[name] != ""), kinds[0] if kinds else "text")
    names = [name for name in row.names if name in cells or name not in row.cells]
    raise _BadRow(
        f"has {listed(names) or 'nothing'}, but a row must have 'messages', 'conversations', 'prompt' and "
        "'completion', 'instruction' and 'output', or 'text'"
    )


def _instruction(cells: dict[str, Any]) -> list[Turn]:
    """Alpaca's, after any earlier exchanges."""
    turns = []
    for exchange in _list(cells.get("history", ""), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise _BadRow(f"has {shown(exchange)} in its history, which must be pairs of a question and its answer")
        turns += _turns_or_text(exchange[0], "history", "user") + _turns_or_text(exchange[1], "history", "assistant")
    parts = [_text(cells.get(name, ""), f"its {name}") for name in ("instruction", "input")]
    return [*turns, {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]


def _turns_or_text(value: object, column: str, role: str) -> list[Turn]:
    return (
        _turns(value, column) if isinstance(value, list) else [_turn({"role": role, "content": value}, f"its {column}")]
    )


def _turns(value: object, column: str) -> list[Turn]:
    return [_turn(each, f"turn {number} of its {column}") for number, each in enumerate(_list(value, column), 1)]


def _turn(value: object, where: str) -> Turn:
    if not isinstance(value, dict) or not value.keys() & {"role", "from"}:
        raise _BadRow(f"has {shown(value)} as {where}, which must have 'role' and 'content', or 'from' and 'value'")
    turn = _without_nulls(value, is_deep=False)
    name = str(turn.pop("role", None) or turn.pop("from", None)).strip().lower()
    content = turn.pop("content", turn.pop("value", None))
    calls, weight = turn.pop("tool_calls", None) or turn.pop("function_call", None), turn.pop("weight", 1)
    if (role := _ROLES.get(name)) is None:
        raise _BadRow(f"has the role {shown(name)} in {where}. The roles are system, user, assistant and tool")
    if weight not in (0, 1):
        raise _BadRow(f"has the weight {shown(weight)} in {where}. It must be 1 to learn the turn, or else 0")
    if name == "function_call":
        content, calls = "", content
    if content is None and not calls and not (role == "assistant" and value.keys() & {"content", "value"}):
        raise _BadRow(f"has no content in {where}")
    if role == "tool" and isinstance(content, dict | list) and not _is_text_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)

    turn = {"role": role, "content": _text("" if content is None else content, where), **turn}
    if calls:
        calls = _parsed(calls)
        turn["tool_calls"] = [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    if role == "assistant" and not (weight and (calls or turn["content"].strip())):
        turn["weight"] = 0
    return turn


def _call(value: Any, where: str) -> dict[str, Any]:
    """Templates take its arguments as an object, which OpenAI's format has in a string."""
    call = _with_function(value, where)
    return call | {"function": call["function"] | {"arguments": _parsed(call["function"].get("arguments") or {})}}


def _with_function(value: Any, where: str) -> dict[str, Any]:
    """A tool, or a call of one. Some files give only its function."""
    whole = value if isinstance(value, dict) and "function" in value else {"type": "function", "function": value}
    if not isinstance(whole["function"], dict) or not isinstance(whole["function"].get("name"), str):
        raise _BadRow(f"has {shown(value)} in {where}, which must be a function with a name")
    return whole


def _text(value: Any, where: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if _is_text_parts(value):
        return "".join(part["text"] for part in value)
    raise _BadRow(f"has {shown(value)} in {where}, which must be text")


def _is_text_parts(value: object) -> bool:
    parts = value if isinstance(value, list) and value else [None]
    return all(
        isinstance(each, dict) and each.get("type") == "text" and isinstance(each.get("text"), str) for each in parts
    )


def _list(value: object, column: str) -> list[Any]:
    if not isinstance(items := _parsed(value or []), list):
        raise _BadRow(f"has {shown(value)} as its {column}, which must be a list in JSON")
    return items


def _parsed(value: Any) -> Any:
    """CSV and Parquet often hold JSON in a string."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _without_nulls(value: Any, is_deep: bool) -> Any:
    if isinstance(value, list):
        return [_without_nulls(each, is_deep) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_nulls(each, is_deep) if is_deep else each
        for key, each in value.items()
        if each is not None and not (isinstance(each, float) and math.isnan(each))
    }
