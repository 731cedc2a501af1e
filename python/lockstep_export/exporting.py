"""The steps of an export, in order."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .archive import replacing, save
from .batches import Inputs, count_rows, dynamic_sizes, with_rows
from .comparison import check_graph
from .model_state import in_mode, keeping_state


def export(
    model: torch.nn.Module,
    args: torch.Tensor | Sequence[Any] | Mapping[str, Any],
    path: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: Sequence[int] = (),
    dynamic_shapes: Any = None,
    check: bool = True,
) -> None:
    """Saves the model's graphs for train() and eval(), and its weights once. The model is left as it was.

    `args` and `kwargs` are an example batch. A mapping in place of `args` is taken as `kwargs`. The batch size is
    dynamic, and so are the dimensions in `dynamic` of every input that has them, such as `[1]` for a text's length.
    For anything else, give torch.export's own `dynamic_shapes`.

    With `check`, it raises ExportError unless both graphs give the model's outputs, gradients and buffers.
    """
    if isinstance(args, Mapping):
        kwargs = {**args, **(kwargs or {})}
        args = ()
    inputs: Inputs = ((args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {}))
    rows = count_rows(inputs)
    # Export fixes a size of 1, and takes a tensor that is passed twice for one input.
    example = with_rows(inputs, rows if dynamic_shapes is not None else max(rows, 2))

    programs = {}
    for mode in ("train", "eval"):
        with in_mode(model, mode), torch.enable_grad():
            shapes = dynamic_sizes(example, dynamic) if dynamic_shapes is None else dynamic_shapes
            with keeping_state(model):
                programs[mode] = torch.export.export(model, *example, dynamic_shapes=shapes)
            if check:
                check_graph(model, programs[mode], example, mode, varies_rows=dynamic_shapes is None)
    with replacing(Path(path)) as partial:
        save(programs["train"], programs["eval"], partial)
