"""Writes a PyTorch model as a file that Lockstep trains, and converts weights from torch.save to safetensors.

import lockstep_export
lockstep_export.export(model, (images,), "model.pt2")

python -m lockstep_export convert weights.pth weights.safetensors
"""

import argparse
import contextlib
import os
import pickle
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map_only

__all__ = ["ExportError", "convert", "export"]

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

# Lockstep reads the evaluation graph from this folder of the archive, and PyTorch passes over it.
EVALUATION_FOLDER = "evaluation"


class ExportError(ValueError):
    pass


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
    rows = _count_rows(inputs)
    # Export fixes a size of 1, and takes a tensor that is passed twice for one input.
    example = _with_rows(inputs, rows if dynamic_shapes is not None else max(rows, 2))

    programs = {}
    for mode in ("train", "eval"):
        with _in_mode(model, mode), torch.enable_grad():
            shapes = _dynamic_sizes(example, dynamic) if dynamic_shapes is None else dynamic_shapes
            with _keeping_state(model):
                programs[mode] = torch.export.export(model, *example, dynamic_shapes=shapes)
            if check:
                _check(model, programs[mode], example, mode, varies_rows=dynamic_shapes is None)
    with _replacing(Path(path)) as partial:
        _save(programs["train"], programs["eval"], partial)


def convert(source: str | os.PathLike[str], target: str | os.PathLike[str], key: str | None = None) -> None:
    """Writes the state_dict in a file from torch.save as safetensors. It runs no code from the file.

    In a training checkpoint, `key` names the entry that holds the weights, if that is not one of the usual ones.
    """
    from safetensors.torch import save_file

    try:
        saved = torch.load(source, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ExportError(
            f"{os.fspath(source)!r} is damaged, or holds objects that only its own code can load. "
            "Save model.state_dict() alone"
        ) from error
    entries = saved if isinstance(saved, Mapping) else {}
    candidates = [key] if key else ["state_dict", "model_state_dict", "model"]
    choices = [*(entries.get(name) for name in candidates), *([] if key else [saved])]
    weights = next((choice for choice in choices if _is_state_dict(choice)), None)
    if weights is None:
        raise ExportError(f"found no state_dict in {os.fspath(source)!r}. Name it with --key, of {list(entries)}")
    # DistributedDataParallel and torch.compile put these before every name.
    for prefix in ("_orig_mod.", "module.", "_orig_mod."):
        if all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    separate = {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}
    with _replacing(Path(target)) as partial:
        save_file(separate, partial, metadata={"format": "pt"})


def _is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(torch.is_tensor(entry) for entry in value.values())


def _tensors_with_rows(inputs: Inputs) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.dim() > 0]


def _count_rows(inputs: Inputs) -> int:
    tensors = _tensors_with_rows(inputs)
    if not tensors or len(tensors[0]) == 0:
        raise ExportError("the example needs a tensor with a row for each sample, and at least one sample")
    return len(tensors[0])


def _with_rows(inputs: Inputs, count: int) -> Inputs:
    """A copy, in which the batch's rows are repeated or cut."""
    rows = _count_rows(inputs)

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        is_batched = tensor.dim() > 0 and len(tensor) == rows
        return tensor.detach()[torch.arange(count) % rows] if is_batched else tensor.detach().clone()

    copy: Inputs = tree_map_only(torch.Tensor, resized, inputs)
    return copy


def _dynamic_sizes(inputs: Inputs, dimensions: Sequence[int]) -> ShapesCollection:
    shapes = ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor in _tensors_with_rows(inputs):
        if len(tensor) == _count_rows(inputs):
            shapes[tensor] = {dimension: Dim.DYNAMIC for dimension in (0, *dimensions) if dimension < tensor.dim()}
    return shapes


@contextlib.contextmanager
def _in_mode(model: torch.nn.Module, mode: str) -> Iterator[None]:
    """A model that is already training may have parts in evaluation mode on purpose, so those stay."""
    modes = [(module, module.training) for module in model.modules()]
    # A Hugging Face model would return its cache, which is no tensor and serves only generation.
    configs = [module.config for module in model.modules() if hasattr(getattr(module, "config", None), "use_cache")]
    caches: list[tuple[Any, bool]] = [(config, getattr(config, "use_cache", False)) for config in configs]
    try:
        if mode == "eval" or not model.training:
            model.train(mode == "train")
        for config, _ in caches:
            config.use_cache = False
        yield
    finally:
        for module, training in modes:
            module.training = training
        for config, use_cache in caches:
            config.use_cache = use_cache


@contextlib.contextmanager
def _keeping_state(model: torch.nn.Module) -> Iterator[None]:
    """Restores the buffers, the tensors that are plain attributes, and the random generators."""
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in [*module.named_buffers(recurse=False, remove_duplicate=False), *vars(module).items()]
        if isinstance(buffer, torch.Tensor)
    ]
    try:
        with torch.random.fork_rng({weight.device for weight in model.parameters() if weight.is_cuda}):
            yield
    finally:
        for module, name, buffer, values in buffers:
            setattr(module, name, buffer)
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)


def _observe(module: torch.nn.Module, inputs: Inputs) -> dict[str, torch.Tensor]:
    """All that a forward and backward pass give, by name."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, inputs)
    with _keeping_state(module):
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


def _check(model: torch.nn.Module, program: ExportedProgram, example: Inputs, mode: str, varies_rows: bool) -> None:
    graph = program.module(check_guards=False)
    rows = _count_rows(example)
    inputs = _with_rows(example, 2 * rows if varies_rows else rows)
    if name := _find_difference(_observe(model, inputs), _observe(graph, inputs)):
        raise ExportError(
            f"in {mode}() mode, the graph and the model differ in {name}. Export loses the backward of an "
            "autograd.Function, backward hooks, and Python's own random numbers and counters. Write those with tensors"
        )
    if not varies_rows:
        return
    single = _with_rows(example, 1)
    try:
        expected = _observe(model, single)
    except (ValueError, RuntimeError):
        return  # The model cannot take one row either, as with a batch norm.
    if name := _find_difference(expected, _observe(graph, single)):
        warnings.warn(
            f"in {mode}() mode, the model treats a batch of one row specially, and the graph does not: see {name}",
            stacklevel=3,
        )


def _save(training: ExportedProgram, evaluation: ExportedProgram, path: Path) -> None:
    torch.export.save(training, path)
    other = path.with_stem("evaluation")
    torch.export.save(evaluation, other)
    with zipfile.ZipFile(path, "a") as archive, zipfile.ZipFile(other) as source:
        root = archive.namelist()[0].partition("/")[0]
        for entry in source.namelist():
            name = entry.partition("/")[2]
            if name.startswith(("models/", "data/constants/")):
                archive.writestr(zipfile.ZipInfo(f"{root}/{EVALUATION_FOLDER}/{name}"), source.read(entry))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A file to write, which replaces `path` only when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        partial = Path(folder, "model.pt2")
        yield partial
        partial.replace(path)


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lockstep_export")
    command = parser.add_subparsers(required=True).add_parser("convert", help="from torch.save to safetensors")
    command.add_argument("source", type=Path)
    command.add_argument("target", type=Path)
    command.add_argument("--key", help="the entry of a training checkpoint that holds the weights")
    arguments = parser.parse_args()
    if arguments.target.exists() and arguments.source.exists() and arguments.target.samefile(arguments.source):
        parser.error("the result would overwrite the source")
    try:
        convert(arguments.source, arguments.target, arguments.key)
    except (ExportError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    _main()
