"""The Fashion-MNIST example, as a user would run it."""

import json
import os
import struct
from pathlib import Path

import torch

from .machine import Machine, require
from .tensor_files import bytes_of, load_tensors


def images_folder(machine: Machine) -> Path:
    """Fashion-MNIST if it is here, and otherwise images of its shape: a pattern for each class, under noise."""
    if "FASHION_MNIST_DIR" in os.environ and not machine.simulated:
        return Path(os.environ["FASHION_MNIST_DIR"])
    folder = machine.scratch / "images"
    if folder.exists():
        return folder
    machine.say("made-up images stand in for Fashion-MNIST")
    folder.mkdir()
    generator = torch.Generator().manual_seed(0)
    patterns = torch.randint(0, 64, (10, 28, 28), generator=generator)
    for part, count in (("train", 2048), ("t10k", 250)) if machine.simulated else (("train", 60_000), ("t10k", 10_000)):
        labels = torch.randint(0, 10, (count,), generator=generator)
        images = patterns[labels] + torch.randint(0, 128, (count, 28, 28), generator=generator)
        for kind, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{values.dim()}I", 0, 8, values.dim(), *values.shape)
            (folder / f"{part}-{kind}-ubyte").write_bytes(header + bytes_of(values.byte()))
    return folder


def _train(machine: Machine, ranks: int, out: str, *flags: object) -> Path:
    program = "simulated_train_images" if machine.simulated else "train_images"
    machine.run(
        *machine.launcher(ranks), program, "--data", images_folder(machine), "--out", machine.scratch / out, *flags
    )
    return machine.scratch / out


def example_matches_the_cpu(machine: Machine) -> str:
    flags = ["--model", "mlp", "--optimizer", "sgd", "--resume", "--max-iters"]
    expected = load_tensors(_train(machine, 1, "cpu", *flags, 6, "--device", "cpu") / "model.safetensors")
    _train(machine, 2, "gpu", *flags, 3, "--device", "cuda", "--backend", "gloo")
    actual = load_tensors(_train(machine, machine.gpus, "gpu", *flags, 6, "--backend", "nccl") / "model.safetensors")
    difference = torch.stack([(actual[name] - tensor).abs().max() for name, tensor in expected.items()]).max().item()
    require(difference <= 1e-4, f"the weights differ by {difference}")
    return f"the weights differ by {difference:.1e} after a resume"


def each_precision_learns(machine: Machine) -> str:
    accuracies = {}
    for precision in ("fp32", "bf16", "fp16"):
        flags = ["--model", "mlp" if machine.simulated else "cnn", "--epochs", 1, "--precision", precision]
        out = _train(machine, machine.gpus, precision, *flags, "--backend", "nccl")
        accuracies[precision] = json.loads((out / "summary.json").read_text())["test_accuracy"]
    require(min(accuracies.values()) > 0.83, f"the test accuracies are only {accuracies}")
    return f"test accuracy {accuracies}"


def upload_bandwidth(machine: Machine) -> str:
    flags = ["--benchmark-dataflow", 20, "--batch-size", 512 if machine.simulated else 15_000, "--device", "cuda"]
    report = json.loads((_train(machine, machine.gpus, "dataflow", *flags) / "dataflow.json").read_text())
    require(report["timer"] == ("simulated" if machine.simulated else "cuda"), f"its timer was {report['timer']}")
    own = report["ranks"][0]
    megabytes = own["bytes_per_second"] / own["batches_per_second"] / 1e6
    pinned, pageable = (megabytes / own[key]["median"] for key in ("upload_ms", "pageable_upload_ms"))
    return f"{megabytes:.0f} MB at {pinned:.1f} GB/s pinned, {pageable:.1f} GB/s pageable"
