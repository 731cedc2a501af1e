"""The task image-classification. C++ reads the pictures, and this exports the model."""

import unicodedata
from pathlib import Path
from typing import Any

from .labels import fold


def normalize_names(request: dict[str, Any], _folder: Path) -> dict[str, Any]:
    """Each of the `names` in Unicode's composed form, and also without its case."""
    composed = [unicodedata.normalize("NFC", name).lstrip("\ufeff") for name in request["names"]]
    return {"composed": composed, "folded": [fold(name) for name in composed]}


def export_model(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Writes model.pt2 for the `classes`, and what the model's library needs in model/."""
    from . import image_models  # It imports torch, which takes seconds.

    return image_models.export(request, folder)
