"""Exports an image classifier from timm, transformers or the user's own code, with rates that suit it."""

import json
from pathlib import Path
from typing import Any

import torch

import lockstep_export

from . import factories
from .errors import JobError
from .hub import loading
from .image_preprocessing import ImageModel, Preprocessing

_USUAL_SIDE = 224


def export(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    source, classes, side = request["model"], request["classes"], request.get("image_size")
    if source.rpartition(":")[0].endswith(".py") or source.endswith(".py"):
        model = _build(source, len(classes), side)
    elif given := [key for key in ("mean", "std") if key in request]:
        raise JobError(
            f"{given[0]} is for a model of your own. The model {source!r} comes with its own, so leave it out"
        )
    elif in_timm := _find_in_timm(source):
        from . import image_timm

        model = image_timm.load(*in_timm, classes, side, folder / "model")
    else:
        from . import image_transformers

        model = image_transformers.load(source, classes, side, folder / "model")

    steps = model.preprocessing
    _check_scores(model, len(classes), source)
    try:
        lockstep_export.export(model.module, steps.example(), folder / "model.pt2")
    except lockstep_export.ExportError as error:
        raise JobError(f"cannot export the model {source!r}: {error}") from error

    defaults = _rates_for(model)
    if model.own_size[0] == model.own_size[1]:
        defaults["image_size"] = model.own_size[0]
    return {
        "preprocessing": vars(steps),
        "head": model.head or [],
        "pretrained": model.head is not None,
        "defaults": defaults,
        "notes": [f"The model sees pictures at {steps.size[1]} x {steps.size[0]} pixels."],
    }


def _find_in_timm(source: str) -> tuple[str, dict[str, Any]] | None:
    """Its name for `timm.create_model` and its arguments, unless it is a model of transformers."""
    source = source.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
    with loading(source):
        if Path(source).exists():
            name, file = f"local-dir:{source}", Path(source, "config.json")
            if not file.is_file():
                raise JobError(
                    f"the model {source!r} must be a folder with a config.json, such as a run's model/, or a .pt2 "
                    "file. To start from other weights, load them in a function, and name it as model=file.py:function"
                )
        elif "/" in source:
            from huggingface_hub import hf_hub_download

            name, file = f"hf-hub:{source}", Path(hf_hub_download(source, "config.json"))
        else:
            return source, {}
        config = json.loads(file.read_bytes())
        return (name, config.get("model_args") or {}) if "architecture" in config else None


def _build(spec: str, classes: int, side: int | None) -> ImageModel:
    """Unless it comes from timm, nothing tells how it was trained, so it is shown the whole of each picture."""
    module: Any = factories.build(spec, num_classes=classes, image_size=side or _USUAL_SIDE)

    def describe(channels: int, side: int | None) -> Preprocessing:
        if hasattr(module, "pretrained_cfg"):
            from . import image_timm

            return image_timm.describe(module.pretrained_cfg, channels, side)
        size = (side or _USUAL_SIDE,) * 2
        return Preprocessing(channels, size, resize=size)

    grey, colour = (ImageModel(module, describe(count, side), describe(count, None).size) for count in (1, 3))
    return grey if isinstance(_try(colour), Exception) and not isinstance(_try(grey), Exception) else colour


def _try(model: ImageModel) -> object:
    """Its output, or why it gives none."""
    try:
        with torch.no_grad():
            return model.module.eval()(model.preprocessing.example())
    except Exception as error:
        return error


def _check_scores(model: ImageModel, classes: int, source: str) -> None:
    output = _try(model)
    if isinstance(output, Exception):
        height, width = model.preprocessing.size
        raise JobError(
            f"the model {source!r} fails on pictures of {width} x {height} pixels. If it needs another size, give that "
            f"as image_size. It says: {output}"
        )
    scores = getattr(output, "logits", output)
    if not isinstance(scores, torch.Tensor) or scores.shape != (2, classes):
        found = f"has the shape {list(scores.shape)}" if isinstance(scores, torch.Tensor) else "is no tensor"
        raise JobError(
            f"the model {source!r} must give a score for each of the data's {classes} classes, but for 2 pictures its "
            f"output {found}. A function that has a parameter num_classes is given their number"
        )


def _rates_for(model: ImageModel) -> dict[str, Any]:
    """A layer before a batch norm can take large steps, as its scale does not matter. Other models, such as ViTs and
    ConvNeXts, forget their pretraining at such a rate."""
    modules = list(model.module.modules())
    batch_norms = sum(isinstance(each, torch.nn.modules.batchnorm._BatchNorm) for each in modules)
    other_norms = sum(isinstance(each, torch.nn.LayerNorm | torch.nn.GroupNorm | torch.nn.RMSNorm) for each in modules)
    is_robust = batch_norms > other_norms
    if model.head is None:
        lr = head_lr = 3e-4 if other_norms > batch_norms else 1e-3
    else:
        lr, head_lr = (5e-4, 2e-3) if is_robust else (3e-5, 1e-3)
    return {"lr": lr, "head_lr": head_lr, "weight_decay": 0.05, "clip": 0.0 if is_robust else 1.0}
