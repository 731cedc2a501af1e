"""The steps of an export, in order."""

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .archive import replacing, save
from .batches import Inputs, check_lengths, count_rows, dynamic_sizes, with_rows
from .comparison import Comparison
from .errors import ExportError
from .explanations import explaining
from .loadability import check_loadable
from .model_state import Snapshot, keeping_state
from .modes import Modes, Part, as_in_training, find_eval_effects
from .python_state import check_python_state
from .tracing import Tracer
from .traits import modes_are_alike


def export(
    model: torch.nn.Module,
    args: torch.Tensor | Sequence[Any] | Mapping[str, Any],
    path: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: Sequence[int] = (),
    longest: int = 0,
    dynamic_shapes: Any = None,
    keep_in_eval: Part | Sequence[Part] = (),
    check: bool = True,
) -> None:
    """Saves the model's graphs for train() and eval(), and its weights once. The model is left as it was.

    `args` and `kwargs` are an example batch. A mapping in place of `args` is taken as `kwargs`. The batch size is
    dynamic, and so are the dimensions in `dynamic` of every input that has them, such as `[1]` for a text's length.
    For anything else, give torch.export's own `dynamic_shapes`. With `longest`, it raises ExportError if the graphs
    would refuse a length from 2 up to that.

    All of the model trains, whatever mode it is in, except the modules or dotted names in `keep_in_eval`.

    With `check`, it raises ExportError unless Lockstep can load the file, and the graphs follow the model through a
    few steps of training and evaluation.
    """
    if isinstance(args, Mapping):
        kwargs = {**args, **(kwargs or {})}
        args = ()
    inputs: Inputs = ((args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {}))
    rows = count_rows(inputs)
    modes = Modes(model, keep_in_eval)

    with as_in_training(model), keeping_state(model) as callers, replacing(Path(path)) as partial:
        # Export fixes a size of 1, and takes a tensor that is passed twice for one input.
        example = with_rows(inputs, rows if dynamic_shapes is not None else max(rows, 2))
        shapes = dynamic_sizes(example, dynamic) if dynamic_shapes is None else dynamic_shapes
        modes.switch(training=True)
        start = Snapshot(model, callers)
        if check:
            for training in (True, False):
                check_python_state(modes, training, example)
            start.restore()
        effects = find_eval_effects(modes, start)
        has_one_graph = check and not effects.computes and modes_are_alike(modes, start, example)
        tracer = Tracer(modes, start, effects, example, shapes)

        def write(claims_autocast: bool) -> None:
            programs = {True: tracer.trace(True, claims_autocast)}
            programs[False] = programs[True] if has_one_graph else tracer.trace(False, claims_autocast)
            for program in dict.fromkeys(programs.values()):
                check_lengths(example, program, longest)
            with explaining("the model's graph cannot be saved"):
                save(programs[True], programs[False], partial, list(inspect.signature(model.forward).parameters))
            if check:
                check_loadable(partial)
                Comparison(modes, start, programs, example).check(dynamic_shapes is None, tracer.autocast_askers)

        try:
            return write(claims_autocast=True)
        except ExportError:
            if not (check and tracer.autocast_askers):
                raise
        # The model does more under autocast than open float32 regions. Its path without autocast may do for both.
        start.restore()
        write(claims_autocast=False)
