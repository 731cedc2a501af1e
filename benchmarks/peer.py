"""One rank of a Python peer: Ignite with DistributedDataParallel on Gloo or NCCL. It prints one line of JSON."""

import argparse
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from workloads import Gpt, fashion_mnist, image_model, text_windows

WARM_UP = 10

Batch = tuple[torch.Tensor, torch.Tensor]


def sliced_batches(inputs: torch.Tensor, targets: torch.Tensor, size: int) -> Iterator[Batch]:
    for epoch in itertools.count():
        order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(epoch))
        whole = order[: len(order) // size * size]
        for indices in whole.view(-1, dist.get_world_size(), size // dist.get_world_size())[:, dist.get_rank()]:
            yield inputs.index_select(0, indices), targets.index_select(0, indices)


def loaded_batches(inputs: torch.Tensor, targets: torch.Tensor, size: int) -> Iterable[Batch]:
    dataset = TensorDataset(inputs, targets)
    return DataLoader(dataset, size // dist.get_world_size(), sampler=DistributedSampler(dataset), drop_last=True)


def run_with_ignite(step: Callable[[Batch], None], batches: Iterable[Batch], count: int) -> None:
    from ignite.engine import Engine  # A machine for the GPU check need not have it.

    Engine(lambda _engine, batch: step(batch)).run(batches, epoch_length=count)


def run_plain_loop(step: Callable[[Batch], None], batches: Iterable[Batch], count: int) -> None:
    for batch in itertools.islice(batches, count):
        step(batch)


def measure(arguments: argparse.Namespace, device: torch.device) -> dict[str, float]:
    torch.manual_seed(0)
    on_gpu = device.type == "cuda"
    if arguments.model == "gpt":
        module: torch.nn.Module = Gpt()
        batch_size, train_set, test_set = 16, *(text_windows(arguments.text, part) for part in ("train", "validation"))
    else:
        module = image_model(arguments.model)
        data = Path(os.environ["FASHION_MNIST_DIR"])
        batch_size, train_set, test_set = 128, *(fashion_mnist(data, part) for part in ("train", "t10k"))
    module = module.to(device)
    if arguments.tuned:
        module = module.to(memory_format=torch.channels_last)
    model = DistributedDataParallel(module, gradient_as_bucket_view=arguments.tuned)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=arguments.tuned or None)
    forward = torch.compile(model) if arguments.compiled else model
    marks: list[float] = []
    numbers = itertools.count(1)

    def step(batch: Batch) -> None:
        inputs, targets = (part.pin_memory().to(device, non_blocking=True) for part in batch) if on_gpu else batch
        optimizer.zero_grad()
        cross_entropy(forward(inputs), targets.flatten()).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if next(numbers) in (WARM_UP, WARM_UP + arguments.steps):
            if on_gpu:
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

    batches = (sliced_batches if arguments.tuned else loaded_batches)(*train_set, batch_size)
    (run_plain_loop if arguments.plain_loop else run_with_ignite)(step, batches, WARM_UP + arguments.steps)

    inputs, targets = (part.to(device) for part in test_set)
    with torch.no_grad():
        loss = cross_entropy(torch.cat([module(part) for part in torch.split(inputs, 250)]), targets.flatten())
    return {"ms_per_step": (marks[1] - marks[0]) * 1000 / arguments.steps, "test_loss": loss.item()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["mlp", "cnn", "gpt"], required=True)
    parser.add_argument("--text", type=Path, help="for gpt")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--plain-loop", action="store_true", help="without Ignite")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    result = measure(arguments, device)
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
