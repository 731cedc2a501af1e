"""Exports a model that a job names as `file.py:function`, on the first rows of its arrays."""

import inspect
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import lockstep_export

from . import factories
from .errors import JobError

Arrays = dict[str, torch.Tensor]

# As jobs/tasks/arrays/loss_file.cpp has them.
_NAMES_OF_TARGETS = ("targets", "target", "labels", "label", "y", "y_true")


def export(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    spec = request["model"]
    model = factories.build(spec)
    inputs = _inputs_of(model, load_file(request["example"]), request)
    example = _in_types_that_run(model, inputs, Path(spec.rpartition(":")[0]))
    try:
        lockstep_export.export(model, example[0], folder / "model.pt2", example[1])
    except lockstep_export.ExportError as error:
        raise JobError(f"'{spec}' cannot be exported: {error}") from error
    return {}


def _inputs_of(model: torch.nn.Module, arrays: Arrays, request: dict[str, Any]) -> Arrays:
    """By the names of `forward`'s parameters."""
    parameters = inspect.signature(model.forward).parameters
    required = [
        name
        for name, it in parameters.items()
        if it.default is it.empty and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
    ]
    inputs = {name: arrays[name] for name in parameters if name in arrays}
    first, *later = list(parameters) or [""]
    taker = next((name for name in later if name in _NAMES_OF_TARGETS), None)
    if taker and "targets" in arrays:
        inputs.setdefault(taker, arrays["targets"])
        if taker not in required and not request["own_loss"]:
            del inputs[taker]  # Given its targets, the model might return only its loss.

    spare = arrays.keys() - {*parameters, "targets", *request["loss_fields"]}
    if len(spare) == 1 and first and inputs.keys() <= {taker}:
        inputs = {first: arrays[spare.pop()], **inputs}
    if not inputs or any(name not in inputs for name in required):
        raise JobError(
            f"the model's forward takes ({', '.join(parameters)}), but the data has the arrays {', '.join(arrays)}. "
            "Arrays must have the names of the model's inputs, and 'targets'"
        )
    return inputs


def _in_types_that_run(model: torch.nn.Module, inputs: Arrays, file: Path) -> tuple[list[torch.Tensor], Arrays]:
    """The arguments and keywords. Whole numbers may be meant as they are stored, as indices, or as real numbers."""
    real = next((it.dtype for it in model.parameters() if it.is_floating_point()), torch.float32)
    first = next(iter(inspect.signature(model.forward).parameters))
    failures = []
    for whole in (None, torch.int64, real):
        keywords = {
            name: it.to(real).nan_to_num(0, 0, 0) if it.is_floating_point() else it.to(whole or it.dtype)
            for name, it in inputs.items()
        }
        shapes = ", ".join(f"{name} as {it.dtype}{list(it.shape)}" for name, it in keywords.items())
        arguments = [keywords.pop(first)] if first in keywords else []
        try:
            with factories.blaming(f"the model fails on the first rows of the data, with {shapes}", file):
                model.eval()(*(it.clone() for it in arguments), **{name: it.clone() for name, it in keywords.items()})
            return arguments, keywords
        except JobError as failure:
            failures.append(str(failure))
    raise JobError("\n".join(dict.fromkeys(failures)))
