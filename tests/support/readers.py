"""Asks data_job to read files."""

import json
import math
import subprocess

import numpy as np
from PIL import Image, ImageOps


class RefusedError(Exception):
    pass


class Reader:
    def __init__(self, *wrapper):
        self.command = [*wrapper, "data_job"]

    def __enter__(self):
        self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def __call__(self, **request):
        self.process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        self.process.stdin.flush()
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise RefusedError(reply["error"])
        if "shape" not in reply:
            return reply
        kind = np.dtype(reply["type"])
        contents = bytearray(self.process.stdout.read(math.prod(reply["shape"]) * kind.itemsize))
        return np.frombuffer(contents, kind).reshape(reply["shape"])


def as_pillow_shows(path):
    """Turned upright and laid on white, as [3, height, width]."""
    with Image.open(path) as stored:
        picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I;16"):  # Pillow's own conversion clips.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        shown = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.asarray(shown)[..., :3].transpose(2, 0, 1)


def largest_difference(one, other):
    assert one.shape == other.shape
    return (np.maximum(one, other) - np.minimum(one, other)).max()


def scene(height, width, channels=3, seed=0):
    """Smooth colours under some noise, as [height, width, channels]."""
    random = np.random.default_rng(seed)
    coarse = random.integers(256, size=(channels, 5, 6), dtype=np.uint8)
    smooth = np.stack([Image.fromarray(each).resize((width, height), Image.BICUBIC) for each in coarse], -1)
    return (smooth + random.normal(0, 6, smooth.shape)).clip(0, 255).astype(np.uint8)
