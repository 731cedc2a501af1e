"""`lockstep train`, on a small convolutional network and made-up pictures."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .machine import Machine, require
from .tensor_files import Tensors, load_tensors, save_tensors

CLASSES = 4


def _model_and_data(machine: Machine) -> tuple[Path, Path]:
    import lockstep_export  # Its folder joins the path only once the arguments are read.

    model, data = machine.scratch / "job.pt2", machine.scratch / "job.safetensors"
    if not model.exists():
        torch.manual_seed(0)
        labels = torch.randint(CLASSES, (400,))
        pictures = torch.randn(CLASSES, 3, 8, 8)[labels] + torch.randn(len(labels), 3, 8, 8)
        save_tensors({"targets": labels, "pictures": pictures}, data)
        layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(288, CLASSES)]
        lockstep_export.export(nn.Sequential(*layers), pictures[:2], model)
    return model, data


def _train(machine: Machine, out: str, *keys: str, ranks: int | None = None) -> tuple[dict[str, Any], Tensors]:
    """The summary and the weights. Without `ranks`, the command starts its own."""
    model, data = _model_and_data(machine)
    folder = machine.scratch / out
    program = machine.programs / "simulated/lockstep-job" if machine.simulated else "lockstep"
    job = ["task=supervised", f"model={model}", f"data={data}", f"out={folder}", "epochs=2", "batch_size=32", *keys]
    machine.run(*(machine.launcher(ranks) if ranks else []), program, "train", *job)
    return json.loads((folder / "summary.json").read_text()), load_tensors(folder / "model/model.safetensors")


def job_matches_the_cpu(machine: Machine) -> str:
    _, expected = _train(machine, "job-cpu", "optimizer=sgd", "device=cpu", "ranks=1")
    summary, actual = _train(machine, "job-gpu", "optimizer=sgd")
    require(summary["device"] != "cpu", "it trained on the CPU")
    require(summary["ranks"] == machine.gpus, f"it took {summary['ranks']} ranks for {machine.gpus} GPUs")
    difference = max((actual[name] - tensor).abs().max().item() for name, tensor in expected.items())
    require(difference <= 1e-3, f"the weights differ by {difference}")  # Convolutions may use TF32.
    return f"the weights differ by {difference:.1e}"


def job_learns_in_16_bits(machine: Machine) -> str:
    accuracies = {}
    for precision in ("bf16", "fp16"):
        summary, _ = _train(machine, f"job-{precision}", f"precision={precision}", "lr=0.01", ranks=machine.gpus)
        accuracies[precision] = summary["validation_accuracy"]
    require(min(accuracies.values()) > 0.9, f"the validation accuracies are only {accuracies}")
    return f"validation accuracy {accuracies}"
