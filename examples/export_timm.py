"""Exports a pretrained model of timm's for finetune_images, with a new head for the classes of a folder."""

import argparse
from pathlib import Path

import timm
import torch

import lockstep_export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as for finetune_images")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=160, help="of the images, in pixels")
    arguments = parser.parse_args()

    data = arguments.data
    if (data / "train").is_dir() and any((data / name).is_dir() for name in ("val", "validation", "valid")):
        data /= "train"
    litter = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
    classes = [each for each in data.glob("[!.]*") if each.is_dir() and each.name not in litter]
    if len(classes) < 2:
        parser.error(f"'{data}' needs a folder for each class, and two classes or more")

    torch.manual_seed(0)
    model = timm.create_model(arguments.model, pretrained=True, num_classes=len(classes))
    lockstep_export.export(model, torch.randn(2, 3, arguments.size, arguments.size), arguments.out)
    print(f"Wrote {arguments.model} for {len(classes)} classes to {arguments.out}")


if __name__ == "__main__":
    main()
