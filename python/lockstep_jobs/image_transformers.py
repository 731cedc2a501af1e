"""Image classifiers from transformers."""

from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torchvision.transforms.v2 import functional

from . import huggingface
from .errors import JobError
from .hub import loading
from .image_preprocessing import ImageModel, Preprocessing

_USE = """
from transformers import AutoImageProcessor, AutoModelForImageClassification

model = AutoModelForImageClassification.from_pretrained(folder)
inputs = AutoImageProcessor.from_pretrained(folder)(picture, return_tensors="pt")
classes = list(model.config.id2label.values())
with torch.no_grad():
    scores = model(**inputs).logits[0].softmax(0)
"""


def load(source: str, classes: list[str], side: int | None, template: Path) -> ImageModel:
    """The pretrained model with a head for the classes. Writes what `from_pretrained` needs beside the weights."""
    module, head = huggingface.classifier(transformers.AutoModelForImageClassification, source, classes)
    with loading(source, "image processor of"):
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    channels = getattr(module.config, "num_channels", 3)
    steps = describe(processor, channels)
    own_size = steps.size
    if side is not None and (side, side) != own_size:
        _rescale(processor, side, min(own_size))
        steps = describe(processor, channels)
        if steps.size != (side, side):
            raise JobError(f"the image processor of {source!r} cannot give image_size={side}")
    huggingface.save_template(module, template)
    processor.save_pretrained(template)
    (template / "README.md").write_text(steps.readme(_USE))
    return ImageModel(module, steps, own_size, head)


def describe(processor: Any, channels: int) -> Preprocessing:
    """Each class of processor reads its settings in its own way. So this goes by what it makes of some pictures."""
    name = type(processor).__name__

    def process(pixels: torch.Tensor) -> torch.Tensor:
        try:
            return torch.as_tensor(processor(functional.to_pil_image(pixels))["pixel_values"][0]).double()
        except Exception as error:
            raise JobError(f"the model's {name} fails on a picture: {error}") from error

    def plain(*colour: int) -> torch.Tensor:
        return process(torch.tensor(colour[:channels], dtype=torch.uint8).view(-1, 1, 1).expand(-1, 64, 64))

    black = plain(0, 0, 0)
    if black.dim() != 3 or len(black) != channels:
        raise JobError(f"the model's {name} does not give one picture of {channels} channels, as Lockstep needs")
    height, width = black.shape[1:]
    lowest, highest, red = (
        each[:, height // 2, width // 2] for each in (black, plain(255, 255, 255), plain(255, 0, 0))
    )
    resize, keeps_proportions = _resize_of(processor, (height, width))
    steps = Preprocessing(
        channels,
        size=(height, width),
        resize=resize,
        keeps_proportions=keeps_proportions,
        interpolation=Image.Resampling(getattr(processor, "resample", Image.Resampling.BILINEAR)).name.lower(),
        crop_rounds_down=True,
        reverses_channels=bool(red[0] == lowest[0]),
        mean=[float(f"{value:.6g}") for value in -lowest / (highest - lowest)],
        std=[float(f"{value:.6g}") for value in 1 / (highest - lowest)],
    )

    generator = torch.Generator().manual_seed(0)
    for shape in ((height + 75, width + 158), (height + 211, width + 30)):
        noise = torch.randint(256, (channels, *shape), dtype=torch.uint8, generator=generator)
        theirs, ours = process(noise), _apply(steps, noise)
        if theirs.shape != ours.shape or ((theirs - ours).abs().mean((1, 2)) > (highest - lowest) / 255).any():
            raise JobError(
                f"Lockstep cannot do what the model's {name} does to a picture, which is more than to resize it to a "
                "fixed size, crop its centre and normalise it. Choose another model, or timm's version of this one"
            )
    return steps


def _resize_of(processor: Any, size: tuple[int, int]) -> tuple[tuple[int, int], bool]:
    """The size before the crop, and whether the proportions are kept."""
    name, given = type(processor).__name__, dict(getattr(processor, "size", None) or {})
    share = 224 / 256 if name.startswith("Levit") else getattr(processor, "crop_pct", None) or 1
    if not (shorter := given.get("shortest_edge")):
        return (given.get("height") or size[0], given.get("width") or size[1]), False
    if name.startswith("ConvNext") and shorter >= 384:
        return (shorter, shorter), False
    return (int(shorter / share),) * 2, True


def _apply(steps: Preprocessing, pixels: torch.Tensor) -> torch.Tensor:
    """As C++ follows `steps`."""
    size = steps.resize[:1] if steps.keeps_proportions else steps.resize
    picture = functional.resize(functional.to_pil_image(pixels), size, Image.Resampling[steps.interpolation.upper()])
    top, left = (int((now - wanted) / 2) for now, wanted in zip(picture.size[::-1], steps.size, strict=True))
    cropped: torch.Tensor = functional.pil_to_tensor(functional.crop(picture, top, left, *steps.size)) / 255
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (steps.mean, steps.std))
    return ((cropped.flip(0) if steps.reverses_channels else cropped) - mean) / std


def _rescale(processor: Any, side: int, own_side: int) -> None:
    for name in ("size", "crop_size"):
        if given := getattr(processor, name, None):
            sizes = {key: round(value * side / own_side) for key, value in dict(given).items() if value}
            setattr(processor, name, type(given)(**sizes))
