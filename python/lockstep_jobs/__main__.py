"""Answers one call from `lockstep`. Standard input is a file, which holds the request and then takes the reply."""

import gc
import importlib
import json
import os
import random
import sys
from pathlib import Path
from typing import Any

from .errors import JobError

# What pip calls the modules that the tasks import.
_PACKAGES = {"PIL": "pillow"} | {
    name: name
    for name in (
        "huggingface_hub",
        "numpy",
        "peft",
        "pyarrow",
        "safetensors",
        "timm",
        "torch",
        "torchvision",
        "transformers",
    )
}

# With these, libraries take the process for a rank: they wait for others, or divide the model among them.
_LAUNCHER_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_",
    "OMPI_COMM_",
    "PMI_",
    "MV2_COMM_",
)


def _set_environment() -> None:
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # Otherwise transformers asks a service of the Hub's to convert a model that has no safetensors file.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"


def _seed(seed: int) -> None:
    import numpy as np
    import torch

    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _reply(task: str, function: str, request: dict[str, Any], folder: str) -> dict[str, Any]:
    try:
        module = importlib.import_module(f"{__package__}.{task.replace('-', '_')}")
        if "seed" in request:
            _seed(request["seed"])
        return {"result": getattr(module, function)(request, Path(folder))}
    except JobError as error:
        return {"error": str(error)}
    except ModuleNotFoundError as error:
        if error.name not in _PACKAGES:
            raise
        package = _PACKAGES[error.name]
        return {"error": f"task={task} needs {package}. Install it with: {sys.executable} -m pip install {package}"}


def _main() -> None:
    with os.fdopen(os.dup(0), "r+", encoding="utf-8", errors="replace") as file, Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)  # A library that asks a question gets no answer.
        file.seek(0)
        call = json.load(file)
        _set_environment()
        gc.set_threshold(100_000)  # Imports and exports make millions of objects, nearly all of which last.
        reply = json.dumps(_reply(**call), ensure_ascii=False, allow_nan=False)
        file.seek(0)
        file.truncate()
        file.write(reply)
    gc.freeze()  # Python would look through them all again as it ends.


if __name__ == "__main__":
    _main()
