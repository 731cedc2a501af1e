"""The models that stages 1 and 2 train, and their made-up samples. A rehearsal has small ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from .machine import Machine
from .networks import Bert, Llama, ResNet
from .tensor_files import Tensors, save_tensors

NAMES = ("resnet", "bert", "llama")


def _pictures(rows: int, side: int, classes: int) -> Tensors:
    return {"images": torch.randn(rows, 3, side, side), "labels": torch.randint(classes, (rows,))}


def _padded_texts(rows: int, length: int, vocabulary: int) -> Tensors:
    mask = (torch.arange(length) < torch.randint(length // 2, length, (rows, 1))).long()
    tokens = torch.randint(1, vocabulary, (rows, length)) * mask
    return {"input_ids": tokens, "attention_mask": mask, "labels": torch.randint(8, (rows,))}


def _texts_to_continue(rows: int, length: int, vocabulary: int) -> Tensors:
    tokens = torch.randint(vocabulary, (rows, length + 1))
    is_prompt = torch.arange(length) < torch.randint(length // 4, (rows, 1))
    return {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:].masked_fill(is_prompt, -100)}


@dataclass
class Recipe:
    network: Callable[[], torch.nn.Module]
    samples: Callable[[int], Tensors]
    batch_size: int


FULL_SIZE = {
    "resnet": Recipe(partial(ResNet, (3, 4, 6, 3), 64, 1000), partial(_pictures, side=224, classes=1000), 64),
    "bert": Recipe(partial(Bert, 12, 768, 12, 30522, 8), partial(_padded_texts, length=128, vocabulary=30522), 32),
    "llama": Recipe(partial(Llama, 8, 512, 8, 8192), partial(_texts_to_continue, length=1024, vocabulary=8192), 16),
}
SMALL = {
    "resnet": Recipe(partial(ResNet, (1, 1), 8, 10), partial(_pictures, side=32, classes=10), 8),
    "bert": Recipe(partial(Bert, 2, 32, 2, 100, 8), partial(_padded_texts, length=16, vocabulary=100), 8),
    "llama": Recipe(partial(Llama, 1, 32, 2, 100), partial(_texts_to_continue, length=1024, vocabulary=100), 2),
}


class Subject:
    """One model and two batches, which are the same in every process."""

    def __init__(self, name: str, machine: Machine) -> None:
        recipe = (SMALL if machine.simulated else FULL_SIZE)[name]
        torch.manual_seed(0)
        self.name = name
        self.machine = machine
        self.network = recipe.network()
        self.batch_size = recipe.batch_size
        self.samples = recipe.samples(2 * recipe.batch_size)
        self.has_own_loss = not isinstance(self.network, ResNet)
        self.archive = machine.scratch / f"{name}.pt2"

    def batches(self) -> list[Tensors]:
        return [{name: rows.chunk(2)[half] for name, rows in self.samples.items()} for half in range(2)]

    def export(self, check: bool) -> None:
        """On the CPU, as the manual does."""
        import lockstep_export

        example = {name: rows[:2] for name, rows in self.samples.items() if self.has_own_loss or name != "labels"}
        dynamic = [1] if isinstance(self.network, Llama) else []
        lockstep_export.export(self.network, example, self.archive, dynamic=dynamic, check=check)

    def loss(self, forward: Callable[..., torch.Tensor], batch: Tensors, precision: str) -> torch.Tensor:
        device = self.machine.device
        batch = {name: rows.to(device, non_blocking=True) for name, rows in batch.items()}
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            if self.has_own_loss:
                return forward(**batch)
            return torch.nn.functional.cross_entropy(forward(batch["images"]), batch["labels"])

    def run_in_lockstep(self, case: str, out: Path, *flags: object) -> str:
        """The cases are those of tests/scenarios/gpu_models.h."""
        if not self.archive.exists():
            self.export(check=False)
        data = self.archive.with_suffix(".safetensors")
        save_tensors(self.samples, data)
        files = ["--model", self.archive, "--data", data, "--out", out]
        return self.machine.run(
            "gpu_scenario", "--case", case, "--device", "cuda", *files, "--batch-size", self.batch_size, *flags
        )
