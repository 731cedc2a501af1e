"""Lets a model compute in float32 while its frozen matrices stay in 16 bits."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

_NARROW = (torch.bfloat16, torch.float16)

# By its memory, the weight that each widened copy is of.
_ORIGINALS: "weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def in_float32(model: torch.nn.Module) -> Iterator[None]:
    """In here a model of 16 bits computes in float32, and so does a file that is exported from it.

    Its frozen matrices keep their 16 bits, in memory and in the file, and are widened whenever the model reads them.
    It must not write to those. Its other parameters and its buffers are converted, and converted back afterwards.
    """
    with contextlib.ExitStack() as stack:
        kept = {id(weight) for weight in model.parameters() if not weight.requires_grad and weight.dim() > 1}
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if tensor.dtype in _NARROW and id(tensor) not in kept:
                stack.callback(_convert, tensor, tensor.dtype)
                _convert(tensor, torch.float32)
        for module in model.modules():
            kind: Any = type(module)
            reports_type = isinstance(getattr(kind, "dtype", None), property)  # As that of its first parameter.
            if reports_type or any(weight.dtype in _NARROW for weight in module.parameters(recurse=False)):
                stack.callback(setattr, module, "__class__", kind)
                module.__class__ = _widening(kind, reports_type)
        if narrow_weights(model):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_save, lambda restore: restore()))
        yield


def narrow_weights(model: torch.nn.Module) -> list[torch.Tensor]:
    """Those that `in_float32` keeps in 16 bits. Nothing writes to them, so they need no copy and no comparison."""
    owners = [module for module in model.modules() if isinstance(module, _Widening)]
    return [weight for module in owners for weight in module.parameters(recurse=False) if weight.dtype in _NARROW]


def widen(weight: torch.Tensor) -> torch.Tensor:
    wide = weight.float()
    if weight.dtype in _NARROW:
        _ORIGINALS[wide.untyped_storage()] = weight
    return wide


def is_widened(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage() in _ORIGINALS


class _Widening(torch.nn.Module):
    """It works on attributes and not in `forward`, since a model may read another module's weight."""

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        return widen(value) if isinstance(value, torch.Tensor) and value.dtype in _NARROW else value


@functools.cache
def _widening(kind: Any, reports_type: bool) -> Any:
    """Libraries look classes up by their names, so it has the same one."""
    members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (_Widening, kind), members | ({"dtype": torch.float32} if reports_type else {}))


def _convert(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    tensor.data = tensor.data.to(dtype)


def _save(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Backward widens a weight again, since otherwise a forward pass would end with all of them in float32."""
    if torch.compiler.is_exporting():
        return lambda: tensor
    if tensor.layout == torch.strided and is_widened(tensor):
        weight, view = _ORIGINALS[tensor.untyped_storage()], (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: weight.float().as_strided(*view)
    return functools.partial(_unless_changed, tensor.detach(), tensor._version)


def _unless_changed(tensor: torch.Tensor, version: int) -> torch.Tensor:
    """Autograd checks this only of what it saves itself."""
    if tensor._version != version:
        raise RuntimeError("a tensor that backward needs has been modified by an inplace operation")
    return tensor
