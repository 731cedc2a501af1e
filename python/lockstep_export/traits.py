"""What eager forward passes show of a model."""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .batches import Inputs, call
from .errors import innermost_line
from .model_state import Snapshot
from .modes import Modes

# Where these branch on both their mode and a size, it is only for speed. No example would show such a branch.
_KNOWN_PACKAGES = ("torch.", "transformers.", "peft.")

# They move or choose values, and autocast makes more of them for a graph than for its model.
_NO_ARITHMETIC = ("_to_copy", "_unsafe_view", "clone", "scalar_tensor", "where")


@dataclass
class Traits:
    # Of the narrowest type that the model computes in. The types of a graph would excuse its own wrong cast.
    rounding: float = torch.finfo(torch.float32).eps

    # The line of a backward pass within it.
    differentiates_at: str | None = None


def find_traits(model: torch.nn.Module, inputs: Inputs) -> Traits:
    """It runs the model, and the caller restores it."""
    traits = Traits()

    class Noting(TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
                traits.differentiates_at = innermost_line(reversed(list(traceback.walk_stack(sys._getframe()))))
            if isinstance(result, torch.Tensor) and result.dtype in (torch.bfloat16, torch.float16):
                traits.rounding = max(traits.rounding, torch.finfo(result.dtype).eps)
            return result

    with Noting():
        call(model, inputs)
    return traits


def modes_are_alike(modes: Modes, start: Snapshot, inputs: Inputs) -> bool:
    """Whether the model makes the same calls in train() and eval(), so that one graph does for both."""
    if not all(type(module).__module__.startswith(_KNOWN_PACKAGES) for module in modes.model.modules()):
        return False
    calls: dict[bool, list[str]] = {True: [], False: []}

    class Noting(TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            if func is not torch.nn.functional.dropout or (kwargs or {}).get("p") != 0:
                given = [getattr(each, "shape", each) for each in tree_leaves((args, kwargs))]
                calls[training].append(f"{func.__name__}{given}")
            return func(*args, **(kwargs or {}))

    for training in calls:
        modes.switch(training)
        with Noting():
            call(modes.model, inputs)
        start.restore()
    return calls[True] == calls[False]


def count_narrow_arithmetic(run: Callable[[], object]) -> Counter[str]:
    """How often each operator computes a result in bfloat16."""
    counts: Counter[str] = Counter()

    class Counting(TorchDispatchMode):  # type: ignore[no-untyped-call]
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
            if not func.is_view and name not in _NO_ARITHMETIC:
                counts[name] += any(getattr(each, "dtype", None) == torch.bfloat16 for each in tree_leaves(result))
            return result

    with Counting():  # type: ignore[no-untyped-call]
        run()
    return counts
