"""The error that says why a model cannot be exported, and the places in the model's source that it names."""

import inspect
import linecache
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

_NOT_THE_MODELS = {"torch", "numpy", "sympy", "mpmath", __package__, *sys.stdlib_module_names}


class ExportError(ValueError):
    pass


def is_the_models(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "torch").partition(".")[0]
    return package not in _NOT_THE_MODELS and not package.startswith("namedtuple_")


def source_line(file: str, number: int) -> str:
    """Such as "model.py:31, `x = x.data`"."""
    text = linecache.getline(file, number).strip()
    return f"{file}:{number}, `{text}`" if text else f"{file}:{number}"


def innermost_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """Of a traceback's frames, the last that is in the model's own code."""
    lines = [source_line(frame.f_code.co_filename, number) for frame, number in frames if is_the_models(frame)]
    return lines[-1] if lines else None


def line_that_changes(watched: Callable[[], object], run: Callable[[], object]) -> str | None:
    """Steps through the model's code in `run`, up to the line after which `watched` returns something else."""
    at_first = watched()
    latest: tuple[str, int] | None = None
    found: tuple[str, int] | None = None

    def follow(frame: FrameType, event: str, _argument: object) -> Any:
        nonlocal latest, found
        if found or not is_the_models(frame):
            return None
        if watched() != at_first:
            found = latest
        current = frame.f_back if event == "return" and frame.f_back and is_the_models(frame.f_back) else frame
        latest = (current.f_code.co_filename, current.f_lineno)
        return follow

    earlier = sys.gettrace()
    sys.settrace(follow)
    try:
        run()
    finally:
        sys.settrace(earlier)
    return source_line(*found) if found else None


def definition_of(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{function.__qualname__} ({code.co_filename}:{code.co_firstlineno})" if code else repr(function)


def summary_of(error: BaseException) -> str:
    """PyTorch's messages go on for pages, and say what happened in their first lines."""
    lines = [line.strip() for line in str(error).strip().partition("\n\n")[0].splitlines()]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:400].rstrip('.')}"
