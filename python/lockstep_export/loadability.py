"""Refuses a file that Lockstep could not load. A test holds the tables to those in models/exported."""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .errors import ExportError, source_line

NEWEST_SCHEMA = (8, 20)
LARGEST_GRAPH = 64 << 20
HIGHER_ORDER = {
    *("wrap_with_set_grad_enabled", "wrap_with_autocast", "cond", "while_loop", "map_impl", "scan"),
    *("associative_scan", "hints_wrapper", "out_dtype", "with_effects"),
}
ARITHMETIC = {
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and_", "or_", "eq", "ne", "lt"),
    *("le", "gt", "ge", "pos", "neg", "floor", "ceil", "trunc", "sym_int", "sym_float", "sym_not", "sym_sqrt"),
    *("_sym_sqrt", "sym_max", "sym_min", "sym_ite", "abs", "log2", "round"),
}
VMAP = {
    *("lazy_load_decompositions", "_vmap_increment_nesting", "_vmap_decrement_nesting"),
    *("_add_batch_dim", "_remove_batch_dim"),
}
_STRIDED = 7

_WAYS_OUT = {
    "flex_attention": 'Use scaled_dot_product_attention, as attn_implementation="sdpa" does',
}
_OTHERWISE = "Write it with PyTorch's own operators. If your C++ program registers it too, export with check=False"


def check_loadable(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for record in archive.infolist():
            if record.filename.endswith("/models/model.json"):
                if record.file_size > LARGEST_GRAPH:
                    _refuse(f"its graph takes more than {LARGEST_GRAPH >> 20} MiB. Write long loops with scan")
                _check_program(json.loads(archive.read(record)))
            elif record.filename.endswith("_config.json"):
                _check_tensors(json.loads(archive.read(record))["config"])


def _refuse(reason: str) -> None:
    raise ExportError(f"Lockstep could not load the model: {reason}")


def _check_tensors(tensors: dict[str, Any]) -> None:
    for name, entry in tensors.items():
        if entry["use_pickle"]:
            _refuse(f"{name!r} is a tensor subclass or a custom object. Make it a plain tensor")
        if entry["tensor_meta"]["layout"] != _STRIDED:
            _refuse(f"{name!r} is sparse. Make it dense")


def _check_program(program: dict[str, Any]) -> None:
    if (program["schema_version"]["major"], program["schema_version"]["minor"]) > NEWEST_SCHEMA:
        _refuse(f"PyTorch {torch.__version__} writes a newer format. Export with PyTorch 2.11 to 2.16")
    for node in _nodes(program["graph_module"]["graph"]):
        target = node["target"].removeprefix("torch.ops.")
        if problem := _problem_of(node["target"]):
            places = re.findall(r'File "(.*)", line (\d+)', node["metadata"].get("stack_trace", ""))
            own = [source_line(file, int(number)) for file, number in places if "/torch/" not in file]
            way_out = next((advice for word, advice in _WAYS_OUT.items() if word in target), _OTHERWISE)
            _refuse(f"{target}{f', at {own[-1]},' if own else ''} {problem}. {way_out}")


def _nodes(graph: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for node in graph["nodes"]:
        yield node
        for argument in node["inputs"]:
            if "as_graph" in argument["arg"]:
                yield from _nodes(argument["arg"]["as_graph"]["graph"])


def _problem_of(target: str) -> str | None:
    library, _, name = target.rpartition(".")
    if library.startswith("torch.ops.") and library != "torch.ops.higher_order":
        namespace, _, operator = library.removeprefix("torch.ops.").partition(".")
        if "c10d" in namespace or namespace in ("symm_mem", "_dtensor"):
            return "calls other processes, which a graph may not"
        full_name = f"{namespace}::{operator}" + ("" if name == "default" else f".{name}")
        is_in_python = re.search(r"debug: registered at (.*\.py|/dev/null|<.*>):", torch._C._dispatch_dump(full_name))
        return "is an operator that is written in Python" if is_in_python else None
    known = {"torch.ops.higher_order": HIGHER_ORDER, "torch._functorch.predispatch": VMAP}
    known |= dict.fromkeys(("_operator", "math", "torch"), ARITHMETIC)
    return None if name in known.get(library, ()) else "exists only in Python"
