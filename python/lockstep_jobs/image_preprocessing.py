"""What the exports of image models have in common."""

from dataclasses import dataclass, field

import torch

from .errors import JobError

_README = """# A classifier of pictures

This gives the predictions of `lockstep predict`, which sees a picture as a viewer does: turned as its EXIF data says,
and on white where it is transparent.

```python
import torch
from PIL import Image, ImageOps

folder, file = "path/to/this/folder", "picture.jpg"

picture = ImageOps.exif_transpose(Image.open(file))
if picture.mode == "I;16":
    picture = picture.point(lambda value: value / 256)
picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("{mode}")

{code}
print(classes[scores.argmax()], scores.max().item())
```
"""


@dataclass
class Preprocessing:
    """A resize, a crop of the centre, and a normalisation. jobs/tasks/images/preprocessing.h says more."""

    channels: int
    size: tuple[int, int]
    resize: tuple[int, int]
    keeps_proportions: bool = False
    interpolation: str = "bilinear"
    crop_rounds_down: bool = False
    reverses_channels: bool = False
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise JobError(f"the model takes {self.channels} channels, and pictures are read with 1 or 3")
        if self.interpolation not in ("bilinear", "bicubic", "nearest"):
            raise JobError(f"the model's pictures are resized by {self.interpolation!r}, which Lockstep cannot do")

    def example(self) -> torch.Tensor:
        return torch.randn(2, self.channels, *self.size)

    def readme(self, code: str) -> str:
        """`code` gives `scores` and `classes` for a `picture`."""
        return _README.format(mode="RGB" if self.channels == 3 else "L", code=code.strip())


@dataclass
class ImageModel:
    module: torch.nn.Module
    preprocessing: Preprocessing

    # The size that it takes unless the job gives another.
    own_size: tuple[int, int]

    # The parameters that score the classes, if the others have been trained.
    head: list[str] | None = None
