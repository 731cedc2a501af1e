"""What one eager forward pass shows of a model."""

import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .batches import Inputs, call
from .errors import innermost_line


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
