"""Small datasets cut from Fashion-MNIST."""

import gzip
import os
import struct
from pathlib import Path

from workloads import read_bytes


def real_data():
    assert "FASHION_MNIST_DIR" in os.environ, "run the tests through ./run test, or set FASHION_MNIST_DIR"
    return Path(os.environ["FASHION_MNIST_DIR"])


def idx(shape, data):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + data


def write_subset(folder, train, test, compressed=False):
    images = read_bytes(real_data(), "t10k-images-idx3-ubyte", 16).view(-1, 28, 28)
    labels = read_bytes(real_data(), "t10k-labels-idx1-ubyte", 8)
    folder.mkdir(parents=True, exist_ok=True)
    for part, rows in {"train": slice(train), "t10k": slice(train, train + test)}.items():
        for kind, values in {"images-idx3": images[rows], "labels-idx1": labels[rows]}.items():
            contents = idx(values.shape, values.numpy().tobytes())
            name = f"{part}-{kind}-ubyte{'.gz' if compressed else ''}"
            (folder / name).write_bytes(gzip.compress(contents) if compressed else contents)
    return folder
