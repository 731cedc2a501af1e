"""torchvision's side of images.py. For each line of its input, it prints the images per second of one turn."""

import argparse
import itertools
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torchvision import datasets, io
from torchvision.transforms import v2

MEAN, DEVIATION = (255 * torch.tensor(each).view(3, 1, 1) for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def jpeg_folder(root: Path, side: int, augmented: bool = True, pillow: bool = False) -> Any:
    steps = [v2.RandomResizedCrop(side), v2.RandomHorizontalFlip()] if augmented else [v2.Resize((side, side))]
    loader = datasets.folder.pil_loader if pillow else lambda path: io.decode_jpeg(io.read_file(path))
    return datasets.ImageFolder(root, v2.Compose([*steps, *([v2.PILToTensor()] if pillow else [])]), loader=loader)


def normalised(images: torch.Tensor) -> torch.Tensor:
    return images.float().sub_(MEAN).div_(DEVIATION)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--batches", type=int, required=True)
    parser.add_argument("--normalize", action="store_true")
    parser.add_argument("--pillow", action="store_true")
    arguments = parser.parse_args()

    pictures = jpeg_folder(arguments.data, 224, pillow=arguments.pillow)
    # For each core, no workers is the fastest: they add the cost of sending batches between processes.
    batches = torch.utils.data.DataLoader(pictures, 32, shuffle=True, drop_last=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        for images, _ in itertools.islice(batches, arguments.batches):
            if arguments.normalize:
                normalised(images)
        print(32 * arguments.batches / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main()
