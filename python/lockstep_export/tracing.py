"""Traces the graphs of train() and eval()."""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch._export.utils import _disable_aten_to_metadata_assertions
from torch.export import ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_leaves

from .batches import Inputs
from .errors import line_that_changes
from .explanations import explaining
from .model_state import Attributes, Snapshot
from .modes import EvalEffects, Modes, in_mode, named_state
from .stand_ins import TraceableIdioms, claiming_autocast
from .tidying import tidy
from .traits import find_traits
from .widening import narrow_weights


class Tracer:
    """The model is in training mode, as `start` has it, before each trace and after one that succeeds."""

    def __init__(self, modes: Modes, start: Snapshot, effects: EvalEffects, example: Inputs, shapes: Any) -> None:
        self._modes, self._start, self._effects, self._example, self._shapes = modes, start, effects, example, shapes
        self.autocast_askers: list[str] = []

    def trace(self, training: bool, claims_autocast: bool) -> ExportedProgram:
        failure = f"{in_mode(training)}, the model cannot be traced"
        with explaining(failure, lambda: self._line_that_fixes_a_size(training) or self._line_that_differentiates()):
            return tidy(self._export(training, claims_autocast, self._modes.model.forward))

    def _export(self, training: bool, claims_autocast: bool, forward: Callable[..., Any]) -> ExportedProgram:
        model = self._modes.model
        switches_within = not training and self._effects.computes
        own_type = _own_type(model)

        # In here the model has export's fake tensors, and export's own code is outside.
        @functools.wraps(forward)
        def traced(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                # Export objects to tensors that are left in attributes. The comparison tells if they mattered.
                stack.callback(Attributes(model).restore)
                stack.enter_context(TraceableIdioms(model))
                if switches_within:
                    self._switch_on_copies()
                if claims_autocast:
                    stack.enter_context(claiming_autocast(own_type, self.autocast_askers))
                return forward(*args, **kwargs)

        if isinstance(self._shapes, ShapesCollection):
            vars(traced)["__signature__"] = _naming(self._example[1], inspect.signature(forward))
        with contextlib.ExitStack() as stack:
            stack.callback(self._start.restore)
            # Under autocast the types are others, so Lockstep would skip those assertions.
            stack.enter_context(_disable_aten_to_metadata_assertions())
            if gc.isenabled():  # It would look through the growing graph again and again.
                stack.callback(gc.enable)
                gc.disable()
            if not training and not switches_within:
                self._modes.switch(training=False)
            model.forward = traced
            return torch.export.export(model, *self._example, dynamic_shapes=self._shapes)

    def _line_that_fixes_a_size(self, training: bool) -> str | None:
        """Export says only afterwards that a dynamic size has become a constant, so this traces once more."""
        forward = self._modes.model.forward
        line = None

        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> None:
            nonlocal line
            sizes = [size for leaf in tree_leaves((args, kwargs)) for size in getattr(leaf, "shape", ())]
            line = line_that_changes(lambda: [str(size).isdigit() for size in sizes], lambda: forward(*args, **kwargs))

        with contextlib.suppress(Exception):
            self._export(training, claims_autocast=False, forward=watched)
        return line

    def _line_that_differentiates(self) -> str | None:
        """Export may get through a backward pass in forward, and fail afterwards on what that has left."""
        with contextlib.suppress(Exception):
            return find_traits(self._modes.model, self._example).differentiates_at
        return None

    def _switch_on_copies(self) -> None:
        """The graph then repeats eval()'s work on the weights of training at each call, and leaves those alone."""
        model = self._modes.model
        state = named_state(model)
        distinct = {id(state[name]): state[name] for name in self._effects.written}
        copies = {key: tensor.clone() for key, tensor in distinct.items()}
        for name in self._effects.replaced:
            # Export would write back what is assigned to a buffer, and not to a plain attribute.
            owner, holder, attribute = _place_of(model, name)
            vars(owner)[attribute] = holder.pop(attribute, None)

        def put(tensors: Mapping[int, torch.Tensor]) -> None:
            for name in self._effects.written:
                _, holder, attribute = _place_of(model, name)
                holder[attribute] = tensors[id(state[name])]

        # `self.weight += x` takes only a Parameter. Each shares its memory with a copy, which has the gradient's path.
        parameters = {id(weight) for weight in model.parameters()}
        put({key: torch.nn.Parameter(copy, False) if key in parameters else copy for key, copy in copies.items()})
        self._modes.switch(training=False)
        put(copies)


def _naming(keywords: Iterable[str], signature: inspect.Signature) -> inspect.Signature:
    """With a parameter for each keyword, since export cannot match dynamic sizes to those that go to `**kwargs`."""
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    named = {each.name for each in own}
    further = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in keywords if name not in named]
    return signature.replace(parameters=own + further) if further else signature


def _place_of(model: torch.nn.Module, name: str) -> tuple[torch.nn.Module, dict[str, Any], str]:
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    return owner, owner._parameters if attribute in owner._parameters else owner._buffers, attribute


def _own_type(model: torch.nn.Module) -> torch.dtype:
    types = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    return torch.float32 if narrow_weights(model) else next(types, torch.float32)
