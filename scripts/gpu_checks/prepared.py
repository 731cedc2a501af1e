"""Prepares a job of task=language-model by hand, since its own preparation needs transformers."""

import itertools
import json
import shutil
from pathlib import Path

import torch

from .tensor_files import bytes_of

IGNORED = -100


def prepare_language_job(out: Path, model: torch.nn.Module, archive: Path, labelled: list[torch.Tensor]) -> list[str]:
    """Returns the job's keys. `archive` is the exported `model`, which takes packed samples.

    Each of `labelled` is a sample's tokens above its labels. They serve for training and for validation.
    """
    prepared = out / "prepared"
    tokens, labels = torch.cat(labelled, 1)
    files = {
        "tokens.int32": tokens.int(),
        "learnt.uint8": labels.ne(IGNORED).byte(),
        "starts.int64": torch.tensor([0, *itertools.accumulate(sample.shape[1] for sample in labelled)]),
    }
    for split in ("train", "validation"):
        (prepared / split).mkdir(parents=True)
        for name, values in files.items():
            (prepared / split / name).write_bytes(bytes_of(values))
    shutil.copy(archive, prepared / "model.pt2")

    facts = {
        "seconds": 0,
        "parameters": sum(each.numel() for each in model.parameters()),
        "trained_parameters": sum(each.numel() for each in model.parameters() if each.requires_grad),
        "has_batch_norm": False,
        "loss": "own",
        "is_packed": True,
        "padding_token": 0,
    }
    preparation = {"task": "language-model", "model": "made-up", "data": {"name": "made-up.jsonl"}, "seed": 0}
    record = {"format": 1, "preparation": preparation, "training": {}, "facts": facts}
    (prepared / "prepared.json").write_text(json.dumps(record))
    return ["task=language-model", "model=made-up", f"data={out / 'made-up.jsonl'}", f"out={out}"]


def without_python(out: Path) -> dict[str, str]:
    """Variables with which such a job ends without the report's answers, for which it has no model to load."""
    return {"LOCKSTEP_PYTHON": str(out / "no-python")}
