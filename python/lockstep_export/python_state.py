"""Refuses a forward pass that depends on Python's random numbers or counters.

A graph has the one branch that they took while it was traced. A comparison would miss another that is rare.
"""

import gc
import pickle
import random
import traceback
from typing import NoReturn

from .batches import Inputs, call
from .errors import ExportError, innermost_line, line_that_changes
from .model_state import Attributes, Numbers, generator_state, python_generator_types
from .modes import Modes, in_mode


def check_python_state(modes: Modes, training: bool, inputs: Inputs) -> None:
    """It runs the model, and the caller restores it."""
    model = modes.model

    def forward() -> None:
        modes.switch(training)
        call(model, inputs)

    kinds = python_generator_types()
    generators = [
        each for each in gc.get_objects() if issubclass(type(each), kinds) and not isinstance(each, random.SystemRandom)
    ]
    states = [_state(generator) for generator in generators]
    attributes = Attributes(model)
    untouched = attributes.numbers()
    forward()
    drawn = [generator for generator, state in zip(generators, states, strict=True) if _state(generator) != state]
    # No line of the model is found if it was another thread that drew.
    if line := drawn and line_that_changes(lambda: list(map(_state, drawn)), forward):
        raise ExportError(
            f"{in_mode(training)}, the model draws from Python's or NumPy's random generator at {line}, and a graph "
            "would keep one draw for ever. Draw with torch.rand and choose with torch.where, or turn that part off"
            + (", with apply_spec_augment=False" if "transformers" in line and "np.random" in line else "")
        )

    # What is set once, such as the size of a cache, is no counter.
    first = attributes.numbers()
    if not _moved(untouched, first):
        return
    forward()
    second = attributes.numbers()
    for name in _moved(first, second):
        holder, key, value = second[name]
        holder[key] = _Unreadable()
        try:
            forward()
        except Exception as error:
            raise ExportError(
                f"{in_mode(training)}, the Python number {name!r} keeps changing, and the model reads it at "
                f"{innermost_line(traceback.walk_tb(error.__traceback__))}. A graph would keep its first value for "
                "ever. Keep it in a buffer, and choose with torch.where"
            ) from None
        holder[key] = value


def _moved(before: Numbers, after: Numbers) -> list[str]:
    return [name for name, (*_, value) in after.items() if name not in before or repr(before[name][-1]) != repr(value)]


def _state(generator: object) -> bytes:
    return pickle.dumps(generator_state(generator))


class _Unreadable:
    """Stands in for a counter. It can be counted up or down and printed, and any other use raises."""

    def __add__(self, _: object) -> "_Unreadable":
        return self

    def __format__(self, _: str) -> str:
        return "a counter"

    def __bool__(self) -> NoReturn:
        raise TypeError

    def __eq__(self, _: object) -> NoReturn:
        raise TypeError

    __radd__ = __sub__ = __add__
