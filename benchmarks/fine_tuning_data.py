"""Small public data sets for fine_tuning.py, each with a split of its own."""

import csv
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from PIL import Image

Item = TypeVar("Item")

# Folders of the Open Clip Art Library, and files of Debian's fortunes.
PICTURE_CLASSES = ("animals", "computer", "food", "people", "recreation", "transportation")
TEXT_CLASSES = ("computers", "drugs", "men-women", "politics", "science", "startrek")

# Of each class.
TRAINING, VALIDATION = 64, 64


def split(items: list[Item]) -> dict[str, list[Item]]:
    """The same for every seed, so that the seeds' scores differ only by their training."""
    chosen = random.Random(0).sample(items, min(len(items), TRAINING + VALIDATION))
    return {"train": chosen[:TRAINING], "validation": chosen[TRAINING:]}


def is_small(picture: Path) -> bool:
    if picture.stat().st_size > 100_000:
        return False
    with Image.open(picture) as image:
        return bool(image.width * image.height <= 500_000)


def link_pictures(folder: Path) -> None:
    """As train/ and validation/, with a folder for each class."""
    Image.MAX_IMAGE_PIXELS = None
    for name in PICTURE_CLASSES:
        files = sorted(Path(os.environ["CLIP_ART_DIR"], name).resolve().rglob("*.png"))
        for part, pictures in split([file for file in files if not file.is_symlink() and is_small(file)]).items():
            (folder / part / name).mkdir(parents=True)
            for picture in pictures:
                link = f"{picture.parent.name}-{picture.name}"
                (folder / part / name / link).symlink_to(picture)


def write_texts(folder: Path, is_wanted: Callable[[str], bool]) -> None:
    """As train.csv and validation.csv."""
    rows: dict[str, list[tuple[str, str]]] = {"train": [], "validation": []}
    for name in TEXT_CLASSES:
        fortunes = Path(os.environ["FORTUNES_DIR"], name).read_text().split("\n%\n")
        texts = sorted({" ".join(fortune.split()) for fortune in fortunes} - {""})
        for part, chosen in split([text for text in texts if is_wanted(text)]).items():
            rows[part] += [(text, name) for text in chosen]
    folder.mkdir(parents=True)
    for part, table in rows.items():
        with (folder / f"{part}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *table])
