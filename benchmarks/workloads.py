"""The benchmarks' models and data in Python. The tests use them as an independent reference too."""

import gzip
from pathlib import Path

import torch
from torch import nn


def image_model(name: str) -> nn.Sequential:
    if name == "mlp":
        return nn.Sequential(
            nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
        )
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def read_bytes(folder: Path, name: str, header_bytes: int) -> torch.Tensor:
    plain = folder / name
    contents = plain.read_bytes() if plain.exists() else gzip.decompress((folder / f"{name}.gz").read_bytes())
    return torch.frombuffer(bytearray(contents), dtype=torch.uint8, offset=header_bytes)


def fashion_mnist(folder: Path, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The normalised images and the labels of "train" or "t10k"."""
    images = read_bytes(folder, f"{part}-images-idx3-ubyte", 16).view(-1, 1, 28, 28)
    labels = read_bytes(folder, f"{part}-labels-idx1-ubyte", 8)
    return images.float().div_(255).sub_(0.2860).div_(0.3530), labels.long()
