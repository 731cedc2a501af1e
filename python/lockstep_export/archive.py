"""Writes the file."""

import contextlib
import json
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

import torch
from torch._export.serde import serialize
from torch.export import ExportedProgram

# Lockstep reads the evaluation graph from this folder of the archive, and PyTorch passes over it.
EVALUATION_FOLDER = "evaluation"
_GRAPH_FOLDERS = ("models/", "data/constants/")


def save(training: ExportedProgram, evaluation: ExportedProgram, path: Path, parameters: list[str]) -> None:
    other = path if evaluation is training else path.with_stem("evaluation")
    # PyTorch would also sort a copy of the graph and pickle all weights in memory, and then throw both away.
    with mock.patch.multiple(serialize, create=True, canonicalize=_nothing, remove_proxy_from_state_dict=_nothing):
        # A graph keeps keywords in the example's order, so only this says where `forward` takes them.
        torch.export.save(training, path, extra_files={"parameters.json": json.dumps(parameters)})
        if other != path:
            stand_in = torch.nn.Parameter(torch.zeros(1))  # It has the weights of training.
            with mock.patch.dict(evaluation.state_dict, dict.fromkeys(evaluation.state_dict, stand_in)):
                torch.export.save(evaluation, other)
    with zipfile.ZipFile(other) as source:
        names = {entry: entry.partition("/")[2] for entry in source.namelist()}
        records = {name: source.read(entry) for entry, name in names.items() if name.startswith(_GRAPH_FOLDERS)}
    with zipfile.ZipFile(path, "a") as archive:
        root = archive.namelist()[0].partition("/")[0]
        for name, content in records.items():
            archive.writestr(zipfile.ZipInfo(f"{root}/{EVALUATION_FOLDER}/{name}"), content)


def _nothing(*_args: object, **_kwargs: object) -> None:
    return None


@torch.no_grad()
def restore_trainable(model: torch.nn.Module, names: Iterable[str], path: Path) -> None:
    """Sets the parameters of those names to their values in the file, where they are in float32."""
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0] + "/data/weights/"
        entries = json.loads(archive.read(folder + "model_weights_config.json"))["config"]
        for name in names:
            meta = entries[name]["tensor_meta"]
            sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
            values = torch.frombuffer(bytearray(archive.read(folder + entries[name]["path_name"])), dtype=torch.float32)
            model.get_parameter(name).copy_(values.as_strided(sizes, strides, meta["storage_offset"]["as_int"]))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which replaces `path` only when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        partial = Path(folder, "model.pt2")
        yield partial
        partial.replace(path)
