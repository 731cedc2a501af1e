"""From torch.save to safetensors."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path

import torch

from .archive import replacing
from .errors import ExportError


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
    with replacing(Path(target)) as partial:
        save_file(separate, partial, metadata={"format": "pt"})


def _is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(torch.is_tensor(entry) for entry in value.values())
