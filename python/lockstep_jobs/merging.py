"""Merges a trained adapter into its model, and checks the files that this gives."""

import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import GenerationConfig

from .errors import JobError
from .language_trials import distance, logits_of
from .published_models import PublishedModel
from .saved_models import ADAPTER_FILES, SavedModel, merge
from .untrained_tokens import read_samples

_CHECKED_TOKENS = 64


def save_merged(saved: SavedModel, prepared: Path, folder: Path) -> str:
    """Returns a note. It is in float32, since 16 bits would round away much of a small change to each weight."""
    tokens = read_samples(prepared / "train", 1)[0][0][:_CHECKED_TOKENS]
    model = saved.base.load(keeps_16_bits=False)
    untuned = logits_of(model, tokens)
    adapted = saved.with_adapter(model)
    tuned = logits_of(adapted, tokens)

    try:
        _write(merge(adapted), Path(saved.source), folder)
    except (OSError, SafetensorError) as failure:
        raise JobError(f"cannot write the merged model, so the adapter is kept: {failure}") from failure
    del model, adapted

    error = distance(logits_of(PublishedModel(str(folder)).load(keeps_16_bits=False), tokens), tuned)
    tuning = distance(untuned, tuned)
    found = f"logits differ from the adapter's by {error:.1e} of their spread, and the base model's by {tuning:.1e}"
    if not error <= 1e-4 + min(tuning / 100, 1e-3):
        raise JobError(f"the merged model is wrong, so the adapter is kept: its {found}")
    return f"The adapter is merged into the model, in float32. Its {found}."


def _write(model: Any, adapter: Path, folder: Path) -> None:
    model.generation_config = GenerationConfig()  # The adapter's folder has the one to keep.
    model.save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # safetensors lets only the owner read them.
        shutil.copymode(folder / "config.json", file)
    shutil.copytree(adapter, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*ADAPTER_FILES))
    shutil.copytree(adapter, folder / "adapter")
