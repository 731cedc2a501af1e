"""Finds the part of a model that makes its graphs differ from it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .batches import call
from .errors import definition_of, summary_of
from .model_state import Attributes
from .modes import Modes
from .rehearsal import CHANGE, GRADIENT, Pass

AUTOCAST_ADVICE = (
    "A graph has one path and one choice of types, with autocast and without. Open float32 regions with "
    "torch.autocast(enabled=False) on no condition, and name types where the model copies a tensor's dtype"
)


def advice_for_failure(error: Exception) -> str:
    if "modified by an inplace operation" in str(error):
        return (
            " in backward, since the model writes through .data to a tensor that backward needs. Write to it before it "
            f"is used, or use a clone of it. PyTorch says: {summary_of(error)}"
        )
    return (
        ", where the model does not. A graph has the types and strides that it was traced with, so convert the "
        f"operands of that operator with type_as. PyTorch says: {summary_of(error)}"
    )


def likely_cause(modes: Modes, step: Pass, name: str) -> str:
    """It runs the model, and the caller restores it."""
    model = modes.model
    outputs, assigned = [], []
    for training in (True, False):
        modes.switch(training)
        attributes = Attributes(model)
        outputs += tree_leaves(call(model, step.inputs))
        assigned += [each for each in attributes.changed() if "_buffers." not in each]
    if name.startswith(GRADIENT):
        culprits = dict.fromkeys(map(definition_of, [*_own_backwards(outputs), *_backward_hooks(model)]))
        return (
            f"Export loses backward hooks and the backward of an autograd.Function{_here(list(culprits))}. Write "
            "those with operators: x + (f(x) - x).detach() has the value of f and the gradient of x"
        )
    if assigned and not name.startswith(CHANGE):
        owner = next(module for path, module in reversed(list(model.named_modules())) if assigned[0].startswith(path))
        return (
            f"{definition_of(owner.forward)} leaves {assigned[0]!r} for a later pass, and a graph keeps only its "
            "parameters and buffers. Register a buffer, and update it in place"
        )
    if name.startswith(CHANGE):
        return (
            f"{definition_of(model.forward)} updates it in a way that a graph cannot, as by replacing a parameter "
            "or making two share their memory. Use copy_ or lerp_, under no_grad"
        )
    switches = [getattr(type(module), switch) for module in model.modules() for switch in ("train", "eval")]
    if own := [each for each in dict.fromkeys(switches) if not each.__module__.startswith(("torch.", "transformers."))]:
        return (
            f"Lockstep repeats what train() and eval() compute with tensors, if train() undoes it"
            f"{_here([definition_of(each) for each in own])}. Move the rest into forward, under `if self.training`"
        )
    return (
        f"A graph has what Python's values were while {definition_of(model.forward)} was traced. Compute what varies "
        "with tensors, and keep it in buffers"
    )


def _here(places: list[str]) -> str:
    return f", here {' and '.join(places[:3])}" if places else ""


def _own_backwards(outputs: list[Any]) -> Iterator[Any]:
    waiting = [getattr(output, "grad_fn", None) for output in outputs]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen and node is not None:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "_forward_cls") and not node._forward_cls.__module__.startswith("torch.nn."):
                yield node._forward_cls.backward


def _backward_hooks(model: torch.nn.Module) -> Iterator[Any]:
    for module in model.modules():
        yield from [*module._backward_hooks.values(), *module._backward_pre_hooks.values()]
    for weight in model.parameters():
        yield from (weight._backward_hooks or {}).values()
