"""The example batch, and batches of other sizes that are made from it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from .errors import ExportError

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

# Positions past 256 are where bfloat16 stops counting exactly.
_REALISTIC_LENGTH = 1024


def call(module: torch.nn.Module, inputs: Inputs) -> Any:
    """On a copy, since a model may write to its inputs."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, inputs)
    return module(*args, **kwargs)


def _tensors_with_rows(inputs: Inputs) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.dim() > 0]


def count_rows(inputs: Inputs) -> int:
    tensors = _tensors_with_rows(inputs)
    if not tensors or len(tensors[0]) == 0:
        raise ExportError("the example needs a tensor with a row for each sample, and at least one sample")
    return len(tensors[0])


def with_rows(inputs: Inputs, count: int) -> Inputs:
    """A copy, in which the batch's rows are repeated or cut."""
    rows = count_rows(inputs)

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        is_batched = tensor.dim() > 0 and len(tensor) == rows
        return tensor.detach()[torch.arange(count) % rows] if is_batched else tensor.detach().clone()

    copy: Inputs = tree_map_only(torch.Tensor, resized, inputs)
    return copy


def dynamic_sizes(inputs: Inputs, dimensions: Sequence[int]) -> ShapesCollection:
    shapes = ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor in _tensors_with_rows(inputs):
        if len(tensor) == count_rows(inputs):
            shapes[tensor] = {dimension: Dim.DYNAMIC for dimension in (0, *dimensions) if dimension < tensor.dim()}
    return shapes


def device_of(inputs: Inputs) -> torch.device:
    return _tensors_with_rows(inputs)[0].device


def describe_sizes(inputs: Inputs) -> str:
    return f"an input of {list(_tensors_with_rows(inputs)[0].shape)}"


def other_batch(example: Inputs, programs: Sequence[ExportedProgram]) -> Inputs:
    """A small batch of another size than was traced, if the graphs admit one."""
    rows = count_rows(example)
    batches = (with_rows(example, count) for count in (3, 4, 2 * rows) if count != rows)
    return next((batch for batch in batches if all(_admits(program, batch) for program in programs)), example)


def longer_batches(batch: Inputs, programs: Sequence[ExportedProgram]) -> list[Inputs]:
    """The batch, repeated along its other dynamic dimensions as far as the graphs admit. The longest comes first."""
    leaves, structure = tree_flatten(batch)
    dynamic = _dynamic_dimensions(programs[0], len(leaves))
    room = [
        (_REALISTIC_LENGTH / max(math.prod(leaf.shape[each] for each in dimensions), 1)) ** (1 / len(dimensions))
        for leaf, dimensions in zip(leaves, dynamic, strict=True)
        if dimensions
    ]
    # On a GPU, a position past the end of a table would fail every later call of the caller's process.
    times = int(min(room, default=1)) if device_of(batch).type == "cpu" else 1
    batches = []
    while times > 1:
        repeated = [
            leaf.repeat([times if each in dimensions else 1 for each in range(leaf.dim())]) if dimensions else leaf
            for leaf, dimensions in zip(leaves, dynamic, strict=True)
        ]
        batches.append(structure.unflatten(repeated))
        times //= 2
    return [*(each for each in batches if all(_admits(program, each) for program in programs)), batch]


def check_lengths(example: Inputs, program: ExportedProgram, longest: int) -> None:
    """It tries the short lengths, and those around the powers of 2, which are where models change their path."""
    leaves, structure = tree_flatten(example)
    dynamic = _dynamic_dimensions(program, len(leaves))
    around_powers = (2**power + offset for power in range(4, longest.bit_length()) for offset in (-1, 0, 1))
    for length in sorted(each for each in {*range(2, 15), *around_powers, longest} if 2 <= each <= longest):
        resized = [
            torch.empty([length if at in dimensions else size for at, size in enumerate(leaf.shape)], device="meta")
            if dimensions
            else leaf
            for leaf, dimensions in zip(leaves, dynamic, strict=True)
        ]
        if not _admits(program, structure.unflatten(resized)):
            raise ExportError(
                f"the model takes another path for a length of {length} than for {describe_sizes(example)}, and a "
                "graph has only one. Remove its branch on the length"
            )


def _dynamic_dimensions(program: ExportedProgram, count: int) -> list[list[int]]:
    """Of each leaf of the inputs, apart from its rows."""
    return [
        [dimension for dimension, size in enumerate(shape) if dimension > 0 and not isinstance(size, int)]
        for shape in _traced_shapes(program, count)
    ]


def _traced_shapes(program: ExportedProgram, count: int) -> list[Sequence[Any]]:
    """Of the leaves of the inputs, which come after the weights."""
    return [getattr(node.meta.get("val"), "shape", ()) for node in program.graph.find_nodes(op="placeholder")[-count:]]


def _admits(program: ExportedProgram, inputs: Inputs) -> bool:
    """Whether the sizes meet what export assumed of the dynamic ones. Lockstep refuses others."""
    leaves = tree_leaves(inputs)
    sizes = [
        (size.node, actual)
        for leaf, shape in zip(leaves, _traced_shapes(program, len(leaves)), strict=True)
        for size, actual in zip(shape, getattr(leaf, "shape", ()), strict=True)
        if not isinstance(size, int)
    ]
    if not sizes:
        return False
    values = {size.expr: actual for size, actual in sizes if size.expr.is_Symbol}
    environment = sizes[0][0].shape_env
    guards = [environment.replace(guard.expr).subs(values) for guard in environment.guards]
    return (
        all(size.expr.subs(values) == actual for size, actual in sizes)
        and all(values[symbol] in bounds for symbol, bounds in program.range_constraints.items() if symbol in values)
        and all(guard.free_symbols or guard for guard in guards)
    )
