"""Writes the file."""

import contextlib
import json
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.export import ExportedProgram

# Lockstep reads the evaluation graph from this folder of the archive, and PyTorch passes over it.
EVALUATION_FOLDER = "evaluation"


def save(training: ExportedProgram, evaluation: ExportedProgram, path: Path, parameters: list[str]) -> None:
    # A graph keeps keywords in the example's order, so only this says where `forward` takes them.
    torch.export.save(training, path, extra_files={"parameters.json": json.dumps(parameters)})
    other = path.with_stem("evaluation")
    torch.export.save(evaluation, other)
    with zipfile.ZipFile(path, "a") as archive, zipfile.ZipFile(other) as source:
        root = archive.namelist()[0].partition("/")[0]
        for entry in source.namelist():
            name = entry.partition("/")[2]
            if name.startswith(("models/", "data/constants/")):
                archive.writestr(zipfile.ZipInfo(f"{root}/{EVALUATION_FOLDER}/{name}"), source.read(entry))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which replaces `path` only when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        partial = Path(folder, "model.pt2")
        yield partial
        partial.replace(path)
