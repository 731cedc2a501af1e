"""The example batch, and batches of other sizes that are made from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import Dim, ShapesCollection
from torch.utils._pytree import tree_leaves, tree_map_only

from .errors import ExportError

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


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
