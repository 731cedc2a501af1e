"""One rank of a Python peer: Ignite with DistributedDataParallel on Gloo. It prints one line of JSON for compare.py."""

import argparse
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from workloads import fashion_mnist, image_model

WARM_UP = 10
BATCH_SIZE = 128

Batch = tuple[torch.Tensor, torch.Tensor]


def sliced_batches(images: torch.Tensor, labels: torch.Tensor) -> Iterator[Batch]:
    for epoch in itertools.count():
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
        whole = order[: len(order) // BATCH_SIZE * BATCH_SIZE]
        for indices in whole.view(-1, dist.get_world_size(), BATCH_SIZE // dist.get_world_size())[:, dist.get_rank()]:
            yield images.index_select(0, indices), labels.index_select(0, indices)


def loaded_batches(images: torch.Tensor, labels: torch.Tensor) -> Iterable[Batch]:
    dataset = TensorDataset(images, labels)
    return DataLoader(dataset, BATCH_SIZE // dist.get_world_size(), sampler=DistributedSampler(dataset), drop_last=True)


def measure(name: str, tuned: bool, steps: int, data: Path) -> dict[str, float]:
    torch.manual_seed(0)
    module = image_model(name)
    if tuned:
        module = module.to(memory_format=torch.channels_last)
    model = DistributedDataParallel(module, gradient_as_bucket_view=tuned)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=tuned or None)

    def step(_engine: object, batch: Batch) -> None:
        optimizer.zero_grad()
        cross_entropy(model(batch[0]), batch[1]).backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    start: list[float] = []
    trainer = Engine(step)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=WARM_UP), lambda: start.append(time.perf_counter()))
    batches = (sliced_batches if tuned else loaded_batches)(*fashion_mnist(data, "train"))
    trainer.run(batches, epoch_length=WARM_UP + steps)
    milliseconds = (time.perf_counter() - start[0]) * 1000 / steps

    images, labels = fashion_mnist(data, "t10k")
    with torch.no_grad():
        loss = cross_entropy(torch.cat([module(part) for part in torch.split(images, 250)]), labels)
    return {"ms_per_step": milliseconds, "test_loss": loss.item()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["mlp", "cnn"], required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--tuned", action="store_true")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    result = measure(arguments.model, arguments.tuned, arguments.steps, Path(os.environ["FASHION_MNIST_DIR"]))
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
