"""A folder of JPEGs, in two classes."""

import random
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_sample_images


def write_photos(folder: Path, count: int) -> None:
    """Crops of scikit-learn's two photographs, at ImageNet's usual size and quality."""
    choose = random.Random(0)
    for label, pixels in enumerate(load_sample_images().images):
        (folder / str(label)).mkdir()
        for number in range(count // 2):
            width, height = choose.randint(480, 520), choose.randint(360, 390)
            left, top = choose.randrange(640 - width), choose.randrange(427 - height)
            photo = Image.fromarray(pixels).crop((left, top, left + width, top + height))
            photo.save(folder / str(label) / f"{number}.jpg", quality=90)
