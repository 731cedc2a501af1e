"""The task image-classification. C++ reads the pictures, and this exports the model."""

import unicodedata
from pathlib import Path
from typing import Any

from .labels import fold


def spell_classes(request: dict[str, Any], _folder: Path) -> dict[str, Any]:
    """For each of the `names`, a tidy spelling, and a key that all spellings of its class have."""
    tidy = [" ".join(unicodedata.normalize("NFC", name).lstrip("\ufeff").split()) for name in request["names"]]
    # In a set of letters, 'a' and 'A' are two classes.
    return {"tidy": tidy, "keys": [name if len(name) == 1 else fold(name.replace("_", " ")) for name in tidy]}


def export_model(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Writes model.pt2 for the `classes`, and what the model's library needs in model/."""
    from . import image_models  # It imports torch, which takes seconds.

    return image_models.export(request, folder)
