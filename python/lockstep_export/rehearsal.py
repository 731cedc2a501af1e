"""A few steps of training and evaluation, which the model and its graphs go through in turn."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils._pytree import keystr, tree_leaves_with_path

from .batches import Inputs, call, device_of
from .digests import Digest, digest
from .model_state import Snapshot, default_generators
from .modes import Modes, in_mode, named_state
from .traits import Traits
from .widening import narrow_weights, widen

OUTPUT, GRADIENT, CHANGE = "the output", "the gradient of ", "the change of "

# What one pass gives, by names that begin with one of those.
Findings = dict[str, Digest]


@dataclass(frozen=True)
class Pass:
    training: bool
    inputs: Inputs
    after_step: bool = False
    backward: bool = False
    autocast: bool = False

    @property
    def mode(self) -> str:
        return in_mode(self.training)


class Rehearsal:
    """Each run begins at `start`. The graphs hold the model's own tensors."""

    def __init__(self, modes: Modes, start: Snapshot, programs: dict[bool, ExportedProgram], traits: Traits) -> None:
        self._modes, self._model, self._start, self._traits = modes, modes.model, start, traits
        graphs = {program: _as_lockstep_runs(program) for program in dict.fromkeys(programs.values())}
        self._graphs = {training: graphs[program] for training, program in programs.items()}
        self._read_only = set(map(id, narrow_weights(self._model)))

    def of_model(self, passes: Sequence[Pass], rounding: float = 0.0, seed: int = 0) -> Iterator[Findings]:
        """With `rounding`, each weight is first off by up to that fraction, in a way that depends on `seed`."""
        self._start.restore()
        if rounding:
            _disturb([each for each in self._model.parameters() if id(each) not in self._read_only], rounding, seed)
        for each in passes:
            self._modes.switch(each.training)
            # A graph may hold in float32 what autocast narrows in the model, and random numbers depend on the type.
            yield self._observe(self._model, each, seed if each.autocast else 0)

    def of_graphs(self, passes: Sequence[Pass]) -> Iterator[Findings]:
        self._start.restore()
        for each in passes:
            with _without_hooks(self._model):
                findings = self._observe(self._graphs[each.training], each, 0)
            yield findings

    def _observe(self, module: torch.nn.Module, step: Pass, seed: int) -> Findings:
        trained = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}
        if step.after_step:
            _disturb(list(trained.values()), 0.1, seed=-1, of_zeros=0.05)
        before = self._digest_state()
        for generator in default_generators(self._model):
            generator.manual_seed(seed)
        with contextlib.ExitStack() as stack:
            if not (step.backward or self._traits.differentiates_at):
                stack.enter_context(_without_activations() if step.training else torch.no_grad())
            if step.autocast:
                stack.enter_context(torch.autocast(device_of(step.inputs).type, torch.bfloat16, cache_enabled=False))
            leaves = tree_leaves_with_path(call(module, step.inputs))
        outputs = {OUTPUT + keystr(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}
        found = {name: digest(output) for name, output in outputs.items()}
        found |= {CHANGE + name: now - before[name] for name, now in self._digest_state().items() if name in before}
        if step.backward:
            found |= _gradients([output for output in outputs.values() if output.requires_grad], trained)
        return found

    def _digest_state(self) -> Findings:
        state = named_state(self._model)
        return {name: digest(tensor) for name, tensor in state.items() if id(tensor) not in self._read_only}


def _gradients(outputs: list[torch.Tensor], trained: dict[str, torch.nn.Parameter]) -> Findings:
    gradients: Sequence[torch.Tensor | None] = [None] * len(trained)
    if outputs and trained:
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
        gradients = torch.autograd.grad(outputs, list(trained.values()), seeds, allow_unused=True)
    return {
        GRADIENT + name: digest(torch.zeros_like(weight) if gradient is None else gradient)
        for (name, weight), gradient in zip(trained.items(), gradients, strict=True)
    }


@torch.no_grad()
def _disturb(weights: Sequence[torch.Tensor], fraction: float, seed: int, of_zeros: float = 0.0) -> None:
    """Moves each element by up to `fraction` of itself, and a weight that is all zero by up to `of_zeros`.

    Unlike a step of an optimizer, this does not magnify the rounding in which the model and the graphs differ.
    """
    longest = 65521  # Drawing a number for each element would take longer than the passes.
    generator = torch.Generator().manual_seed(seed)
    for weight in weights:
        if (weight.is_floating_point() or weight.is_complex()) and weight.numel():
            drawn = torch.rand(min(weight.numel(), longest), generator=generator).to(weight.device) * 2 - 1
            noise = drawn.repeat(-(-weight.numel() // longest))[: weight.numel()].view(weight.shape)
            weight.add_(noise * weight * fraction if weight.any() else noise * of_zeros)


def _without_activations() -> contextlib.AbstractContextManager[None]:
    """For a forward pass as in training, with no backward pass and in the memory of inference."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))


@contextlib.contextmanager
def _without_hooks(model: torch.nn.Module) -> Iterator[None]:
    """The file has no hooks, but here the graphs share the parameters that they are on."""
    with contextlib.ExitStack() as stack:
        for weight in model.parameters():
            if hooks := weight._backward_hooks:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield


def _as_lockstep_runs(program: ExportedProgram) -> torch.nn.Module:
    module = program.module(check_guards=False)
    _free_of_traced_types(module)
    return module


def _free_of_traced_types(module: GraphModule) -> None:
    """Under autocast Lockstep narrows the limits of float32. It keeps no widened weight for backward."""
    for name, child in module.named_children():
        if isinstance(child, GraphModule):
            setattr(module, name, own := copy.deepcopy(child))  # The program has the same one.
            _free_of_traced_types(own)
    for node in module.graph.nodes:
        is_cast = node.target is torch.ops.aten.to.dtype and node.args[1:] == (torch.float32,) and not node.kwargs
        if is_cast and node.all_input_nodes[0].op == "get_attr":
            node.target, node.args = widen, node.args[:1]
        elif node.op == "call_function" and any(map(_is_float_limit, node.args)):
            node.target = _following_type(node.target)
    module.recompile()


def _is_float_limit(value: object) -> bool:
    return isinstance(value, float) and abs(value) == torch.finfo(torch.float32).max


def _following_type(operator: Callable[..., Any]) -> Callable[..., Any]:
    def with_narrow_limits(*args: Any, **kwargs: Any) -> Any:
        if getattr(args[0], "dtype", None) == torch.bfloat16:
            ratio = torch.finfo(torch.bfloat16).max / torch.finfo(torch.float32).max
            args = tuple(each * ratio if _is_float_limit(each) else each for each in args)
        return operator(*args, **kwargs)

    return with_narrow_limits
