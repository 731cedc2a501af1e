"""Image classifiers from timm."""

import difflib
import json
import logging
import math
from pathlib import Path
from typing import Any

import timm
import torch

from .errors import JobError
from .heads import start_head
from .hub import loading
from .image_preprocessing import ImageModel, Preprocessing
from .labels import rows_for

_USE = """
import timm

model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
classes = model.pretrained_cfg["label_names"]
with torch.no_grad():
    scores = model(transform(picture)[None])[0].softmax(0)
"""


# What a result keeps of its source's configuration. The rest tells of the first weights: where they lay, their labels,
# and a larger size and crop to test them at, with which timm would score differently.
_KEPT = ("fixed_input_size", "interpolation", "crop_pct", "crop_mode", "first_conv", "classifier", "license")


def load(name: str, arguments: dict[str, Any], classes: list[str], side: int | None, template: Path) -> ImageModel:
    """The pretrained model with a head for the classes. Writes what `local-dir:` needs beside the weights.

    `arguments` are the `model_args` of the model's config.json.
    """
    logging.getLogger("timm").setLevel(logging.ERROR)
    if ":" not in name and not timm.is_model(name):
        nearest = difflib.get_close_matches(name, timm.list_pretrained(), 1)
        hint = f"Did you mean 'timm/{nearest[0]}'?" if nearest else "A name on the Hugging Face Hub is OWNER/NAME"
        raise JobError(f"there is no file or folder {name!r}, and timm has no such model. {hint}")
    arguments = {key: value for key, value in arguments.items() if key != "num_classes"}
    with loading(name.split(":", 1)[-1]):
        module = timm.create_model(name, pretrained=True, num_classes=len(classes))
        own = module.pretrained_cfg
        channels, height, width = own["input_size"]
        if side and (side, side) != (height, width) and own.get("fixed_input_size"):
            arguments["img_size"] = side  # timm resamples the embeddings of the positions.
            module = timm.create_model(name, pretrained=True, num_classes=len(classes), img_size=side)

    steps = describe(own, arguments.get("in_chans", channels), side)
    followed = {"input_size": [steps.channels, *steps.size], "mean": steps.mean, "std": steps.std}
    config = {
        "architecture": own["architecture"],
        "num_classes": len(classes),
        "label_names": classes,
        "model_args": arguments,
        "pretrained_cfg": {key: own[key] for key in _KEPT if key in own} | followed,
    }
    template.mkdir()
    (template / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (template / "README.md").write_text(steps.readme(_USE))
    return ImageModel(module, steps, (height, width), _settle_head(module, classes, own.get("label_names")))


def describe(pretrained_cfg: dict[str, Any], channels: int, side: int | None) -> Preprocessing:
    """What `timm.data.create_transform` does."""
    config = timm.data.resolve_data_config({"img_size": side}, pretrained_cfg)
    if config["crop_mode"] not in ("center", "squash"):
        raise JobError(f"the model's pictures have the crop_mode {config['crop_mode']!r}, which Lockstep cannot follow")
    height, width = config["input_size"][1:]
    mean, std = (
        list(values) if len(values) == channels else [sum(values) / len(values)] * channels
        for values in (config["mean"], config["std"])
    )
    return Preprocessing(
        channels,
        size=(height, width),
        resize=(math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])),
        keeps_proportions=config["crop_mode"] == "center",
        interpolation=config["interpolation"],
        mean=mean,
        std=std,
    )


def _settle_head(module: Any, classes: list[str], trained: object) -> list[str]:
    """timm keeps any head of the right size, and starts some new ones with weights too large for a few classes."""
    heads = module.get_classifier()
    layers = [
        layer
        for head in (heads if isinstance(heads, tuple) else [heads])  # A distilled model has two.
        for layer in head.modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and len(layer.weight) == len(classes)
    ]
    rows = rows_for(classes, trained) if isinstance(trained, list | tuple) else None
    weights = {weight for layer in layers for weight in layer.parameters()}
    head = {name: weight for name, weight in module.named_parameters() if weight in weights}
    start_head(head.values(), rows)
    return list(head)
