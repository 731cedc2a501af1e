"""Models that a job names as `file.py:function`."""

import contextlib
import difflib
import inspect
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import torch

from .errors import JobError


def build(spec: str, **offered: object) -> torch.nn.Module:
    """Calls the function or class, with those of the `offered` keywords that it names as parameters."""
    file, colon, name = spec.rpartition(":")
    if not (colon and file.endswith(".py") and name):
        raise JobError(f"the model '{spec}' must name a file and a function in it, as in 'model.py:build'")
    path = Path(file).absolute()
    if not path.is_file():
        raise JobError(f"the model's file '{path}' does not exist")

    with _without_bytecode():
        module = _import(path)
        factory = getattr(module, name, None)
        if isinstance(factory, torch.nn.Module):
            return factory
        if not callable(factory):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            nearest = difflib.get_close_matches(name, own, cutoff=0)
            raise JobError(f"'{path}' has no function '{name}'" + (f". Did you mean '{nearest[0]}'?" if own else ""))
        signature = inspect.signature(factory)
        keywords = {key: value for key, value in offered.items() if key in signature.parameters}
        try:
            signature.bind(**keywords)
        except TypeError as error:
            given = f"only {', '.join(offered)}" if offered else "no arguments"
            raise JobError(f"'{spec}' is {error}. A job gives it {given}, so give that one a default") from error
        with blaming(f"'{spec}' failed", path):
            model = factory(**keywords)
    if not isinstance(model, torch.nn.Module):
        raise JobError(f"'{spec}' must return a torch.nn.Module, but it returned {type(model).__name__}")
    return model


@contextlib.contextmanager
def blaming(what: str, file: Path) -> Iterator[None]:
    """Turns any failure into a JobError, with the traceback's lines that are in `file` or its neighbours."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).is_relative_to(file.absolute().parent)
            and not {"site-packages", __package__} & set(Path(frame.filename).parts)
        ]
        lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
        raise JobError(f"{what}:\n{''.join(lines).rstrip()}") from error


@contextlib.contextmanager
def _without_bytecode() -> Iterator[None]:
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def _import(path: Path) -> ModuleType:
    """As a script is run, beside its neighbours, but under a name that hides no other module."""
    loader = SourceFileLoader("lockstep_model", str(path))
    module = sys.modules[loader.name] = ModuleType(loader.name)  # Dataclasses look it up there.
    module.__file__ = loader.path
    sys.path.insert(0, str(path.parent))
    with blaming(f"'{path}' cannot be imported", path):
        loader.exec_module(module)
    return module
