"""What the model meets while it is traced, in place of the parts of PyTorch that tracing would lose."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .errors import is_the_models, source_line
from .widening import is_widened, narrow_weights

_DATA: Any = torch.Tensor.data
_LESS = (torch.Tensor.__lt__, torch.Tensor.lt, torch.lt)
_WRITERS = re.compile(r"\w*[a-z]_|__i(add|sub|mul|truediv|div|pow)__|__set(item)?__")


class TraceableIdioms(TorchFunctionMode):
    """Puts operators in place of `.data`, which is none, and settles a LayerDrop whose probability is 0.

    It refuses a write to one of the model's `narrow_weights`, which would reach only a widened copy.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._read_only = {weight.untyped_storage() for weight in narrow_weights(model)}
        self._drawn: torch.Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for tensor in tree_leaves(args[:1]) if self._read_only and _WRITERS.fullmatch(func.__name__) else ():
            if isinstance(tensor, torch.Tensor) and (is_widened(tensor) or tensor.untyped_storage() in self._read_only):
                raise TypeError("it writes to a frozen matrix of 16 bits")
        if func == _DATA.__get__:
            return args[0].detach()
        if func == _DATA.__set__:
            return _assign(*args)
        drawn, self._drawn = self._drawn, None
        if func in _LESS and len(args) == 2 and args[0] is drawn and isinstance(args[1], int | float) and args[1] <= 0:
            return torch.tensor(False)
        result = func(*args, **(kwargs or {}))
        if func is torch.rand and result.dim() == 0:
            self._drawn = result
        return result


def _assign(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (values.shape, values.dtype, values.device):
        raise TypeError("an assignment to .data changes a tensor's shape, type or device")
    tensor.detach().copy_(values.detach())


@contextlib.contextmanager
def claiming_autocast(own_type: torch.dtype, askers: list[str]) -> Iterator[None]:
    """Tells the model's code that autocast is on, to `own_type`, while no operator casts. Notes the lines that ask.

    Some models open their float32 regions only if autocast is on, as Hugging Face's `maybe_autocast` does. Traced so,
    the graph has those regions, and they change nothing where autocast is off.
    """
    is_enabled = torch.is_autocast_enabled
    claims = {"is_autocast_enabled": True, "is_autocast_cpu_enabled": True}
    types = dict.fromkeys(("get_autocast_dtype", "get_autocast_cpu_dtype", "get_autocast_gpu_dtype"), own_type)

    def answering(truth: Callable[..., object], claim: object) -> Callable[..., object]:
        def answer(*args: object, **kwargs: object) -> object:
            caller = sys._getframe(1)
            # A model that names a type without asking first opens a region of its own with it.
            is_claimed = is_the_models(caller) and (claim is True or bool(askers))
            if not is_claimed or is_enabled("cpu") or is_enabled("cuda"):
                return truth(*args, **kwargs)
            askers.append(source_line(caller.f_code.co_filename, caller.f_lineno))
            return claim

        return answer

    with contextlib.ExitStack() as stack:
        for name, claim in (claims | types).items():
            stack.callback(setattr, torch, name, getattr(torch, name))
            setattr(torch, name, answering(getattr(torch, name), claim))
        yield
