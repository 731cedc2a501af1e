"""Compares the graphs with the model."""

import warnings

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from .batches import Inputs, count_rows, with_rows
from .errors import ExportError
from .model_state import keeping_state


def _observe(module: torch.nn.Module, inputs: Inputs) -> dict[str, torch.Tensor]:
    """All that a forward and backward pass give, by name."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, inputs)
    with keeping_state(module):
        torch.manual_seed(0)
        leaves = tree_leaves_with_path(module(*args, **kwargs))
        found = {f"the output{keystr(path)}": leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}
        outputs = [output for output in found.values() if output.requires_grad]
        trained = {name: each for name, each in module.named_parameters(remove_duplicate=False) if each.requires_grad}
        if outputs and trained:
            torch.manual_seed(0)
            seeds = [torch.randn(output.shape, dtype=output.dtype, device=output.device) for output in outputs]
            gradients = torch.autograd.grad(outputs, list(trained.values()), seeds, materialize_grads=True)
            found |= {f"the gradient of {name}": gradient for name, gradient in zip(trained, gradients, strict=True)}
        found |= {f"the buffer {name}": buffer.clone() for name, buffer in module.named_buffers(remove_duplicate=False)}
    return {name: tensor.detach() for name, tensor in found.items()}


def _find_difference(expected: dict[str, torch.Tensor], actual: dict[str, torch.Tensor]) -> str | None:
    def largest(tensor: torch.Tensor) -> float:
        return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0

    # Some gradients are 0 but for rounding, so each is judged beside the largest too.
    gradient_scale = max((largest(value) for name, value in expected.items() if "gradient" in name), default=0.0)
    for name, wanted in expected.items():
        if name not in actual or actual[name].shape != wanted.shape:
            return name
        if wanted.is_floating_point() or wanted.is_complex():
            scale = max(largest(wanted), gradient_scale / 10 if name.startswith("the gradient") else 0)
            tolerance = scale * (1e-3 if wanted.element_size() > 2 else 5e-2)
            if not torch.allclose(actual[name], wanted, rtol=0, atol=tolerance, equal_nan=True):
                return name
        elif not torch.equal(actual[name], wanted):
            return name
    return None


def check_graph(model: torch.nn.Module, program: ExportedProgram, example: Inputs, mode: str, varies_rows: bool) -> None:
    graph = program.module(check_guards=False)
    rows = count_rows(example)
    inputs = with_rows(example, 2 * rows if varies_rows else rows)
    if name := _find_difference(_observe(model, inputs), _observe(graph, inputs)):
        raise ExportError(
            f"in {mode}() mode, the graph and the model differ in {name}. Export loses the backward of an "
            "autograd.Function, backward hooks, and Python's own random numbers and counters. Write those with tensors"
        )
    if not varies_rows:
        return
    single = with_rows(example, 1)
    try:
        expected = _observe(model, single)
    except (ValueError, RuntimeError):
        return  # The model cannot take one row either, as with a batch norm.
    if name := _find_difference(expected, _observe(graph, single)):
        warnings.warn(
            f"in {mode}() mode, the model treats a batch of one row specially, and the graph does not: see {name}",
            stacklevel=3,
        )
