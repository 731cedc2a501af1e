"""One rank of a Python peer: Ignite with DistributedDataParallel on Gloo or NCCL.

Its reports, and the flags that have no help here, are those of training.cpp.
"""

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from workloads import Gpt, fashion_mnist, image_model, text_windows

Batch = tuple[torch.Tensor, torch.Tensor]
Item = TypeVar("Item")


def sliced_batches(inputs: torch.Tensor, targets: torch.Tensor, size: int) -> Iterator[Batch]:
    for epoch in itertools.count():
        order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(epoch))
        whole = order[: len(order) // size * size]
        for indices in whole.view(-1, dist.get_world_size(), size // dist.get_world_size())[:, dist.get_rank()]:
            yield inputs.index_select(0, indices), targets.index_select(0, indices)


def loaded_batches(inputs: torch.Tensor, targets: torch.Tensor, size: int) -> Iterable[Batch]:
    dataset = TensorDataset(inputs, targets)
    return DataLoader(dataset, size // dist.get_world_size(), sampler=DistributedSampler(dataset), drop_last=True)


def run_with_ignite(step: Callable[[Item], None], batches: Iterable[Item], count: int) -> None:
    from ignite.engine import Engine  # A machine for the GPU check need not have it.

    Engine(lambda _engine, batch: step(batch)).run(batches, epoch_length=count)


def run_plain_loop(step: Callable[[Item], None], batches: Iterable[Item], count: int) -> None:
    for batch in itertools.islice(batches, count):
        step(batch)


class Stopwatch:
    """Times the turns of a run as training.cpp does, and waits for each as referee.h does."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.total_steps: int = arguments.warm_up + arguments.turns * arguments.steps + 1
        self.pipe = (arguments.pipes / str(dist.get_rank())).open("rb", buffering=0) if arguments.pipes else None
        self.figures: dict[str, float] = {}
        self.done = 0
        self.turn_started = 0.0

    def report(self) -> None:
        if dist.get_rank() == 0:
            print(json.dumps(self.figures), flush=True)

    def end_step(self, save: Callable[[], None]) -> None:
        self.done += 1
        if self.done not in range(self.arguments.warm_up, self.total_steps, self.arguments.steps):
            return
        if self.arguments.device == "cuda":
            torch.cuda.synchronize()
        step_ended = time.perf_counter()
        save()
        if self.done > self.arguments.warm_up:
            now = time.perf_counter()
            self.figures["ms_per_step"] = (now - self.turn_started) * 1000 / self.arguments.steps
            self.figures["ms_between_steps"] = (now - step_ended) * 1000
        self.report()
        if self.pipe and not self.pipe.read(1):
            sys.exit("the contest has been called off")
        dist.barrier()
        self.turn_started = time.perf_counter()


def tune_gloos_socket_thread() -> None:
    """As in Lockstep, it does not pre-empt the others, and may use all the cores that the launcher has."""
    for thread in Path("/proc/self/task").iterdir():
        if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
            os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
            os.sched_setaffinity(int(thread.name), os.sched_getaffinity(os.getppid()))


def graphed(learn: Callable[[Batch], None], device: torch.device) -> Callable[[Batch], None]:
    """The whole step as one CUDA graph, once three have warmed it up on a side stream."""
    graph, aside = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    fixed: list[torch.Tensor] = []
    steps = itertools.count()

    def step(batch: Batch) -> None:
        if not fixed:
            fixed.extend(torch.empty_like(part, device=device) for part in batch)
        for target, part in zip(fixed, batch, strict=True):
            target.copy_(part, non_blocking=True)
        number = next(steps)
        if number < 3:
            torch.cuda.synchronize()
            with torch.cuda.stream(aside):
                learn((fixed[0], fixed[1]))
            torch.cuda.synchronize()
            return
        if number == 3:
            with torch.cuda.graph(graph, stream=aside, capture_error_mode="thread_local"):
                learn((fixed[0], fixed[1]))
        graph.replay()

    return step


def load_workload(arguments: argparse.Namespace) -> tuple[torch.nn.Module, Callable[[str], Batch], int]:
    """The model, what gives the part "train" or "t10k" of its data, and the usual batch size."""
    if arguments.model in ("mlp", "cnn"):
        return image_model(arguments.model), partial(fashion_mnist, Path(os.environ["FASHION_MNIST_DIR"])), 128
    if arguments.model == "gpt":
        return Gpt(), partial(text_windows, arguments.text, context=64), 16
    distilgpt2 = Gpt(layers=6, heads=12, width=768, context=1024, vocabulary=50257)
    return distilgpt2, partial(text_windows, arguments.text, context=128), 16


def wrap(module: torch.nn.Module, arguments: argparse.Namespace, lr: float) -> tuple[Any, torch.optim.Optimizer]:
    """What to call for a forward pass, and the optimizer."""
    if arguments.tuned:
        module = module.to(memory_format=torch.channels_last)
        tune_gloos_socket_thread()
        torch.autograd.set_multithreading_enabled(False)
    bucket_mebibytes = arguments.bucket_bytes and arguments.bucket_bytes / (1 << 20)
    model = module
    if not arguments.no_ddp:
        model = DistributedDataParallel(module, gradient_as_bucket_view=arguments.tuned, bucket_cap_mb=bucket_mebibytes)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=lr, fused=arguments.tuned or None, capturable=arguments.cuda_graph
    )
    return torch.compile(model) if arguments.compiled else model, optimizer


def mebibytes(figure: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(figure)[2].split()[0]) / 1024


def measure_real_model(arguments: argparse.Namespace) -> None:
    """The model that --exported was made from, on the samples beside that file, in order."""
    from safetensors.torch import load_file

    import real_models

    real_models.small(arguments.exported.stem)  # So that its imports count as idle memory.
    idle = mebibytes("VmRSS:")
    samples = load_file(arguments.exported.with_suffix(".safetensors"))
    module = real_models.full_size(arguments.exported.stem)
    forward, optimizer = wrap(module, arguments, lr=2e-5)
    stopwatch = Stopwatch(arguments)
    shares = torch.arange(len(samples["labels"])).view(
        -1, dist.get_world_size(), arguments.batch_size // dist.get_world_size()
    )

    def rows_of(rows: torch.Tensor) -> real_models.Fields:
        return {name: tensor.index_select(0, rows) for name, tensor in samples.items()}

    def step(rows: torch.Tensor) -> None:
        optimizer.zero_grad()
        real_models.loss_of(forward, rows_of(rows)).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        stopwatch.end_step(lambda: None)

    run = run_plain_loop if arguments.plain_loop else run_with_ignite
    run(step, itertools.cycle(shares[:, dist.get_rank()]), stopwatch.total_steps)
    stopwatch.figures |= {"peak_mebibytes": mebibytes("VmHWM:"), "idle_mebibytes": idle}
    if dist.get_rank() == 0:
        with torch.no_grad():
            losses = [real_models.loss_of(module.eval(), rows_of(rows)) for rows in shares.flatten(1)]
        stopwatch.figures["test_loss"] = torch.stack(losses).mean().item()
    stopwatch.report()


def measure_on_photos(arguments: argparse.Namespace) -> None:
    import real_models
    from images_peer import jpeg_folder, normalised

    module = real_models.full_size("resnet18")
    forward, optimizer = wrap(module, arguments, lr=2e-5)
    stopwatch = Stopwatch(arguments)
    photos = jpeg_folder(arguments.photos, 128)
    sampler: DistributedSampler[Batch] = DistributedSampler(photos)
    rows, workers = arguments.batch_size // dist.get_world_size(), arguments.workers
    loader = DataLoader(photos, rows, sampler=sampler, num_workers=workers, persistent_workers=workers > 0)

    def epochs() -> Iterator[Batch]:
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from loader

    def step(batch: Batch) -> None:
        optimizer.zero_grad()
        cross_entropy(forward(normalised(batch[0])), batch[1]).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        stopwatch.end_step(lambda: None)

    run_plain_loop(step, epochs(), stopwatch.total_steps)
    if dist.get_rank() == 0:
        with torch.no_grad():
            whole = DataLoader(jpeg_folder(arguments.photos, 128, augmented=False), arguments.batch_size)
            losses = [cross_entropy(module.eval()(normalised(images)), labels) for images, labels in whole]
        stopwatch.figures["test_loss"] = torch.stack(losses).mean().item()
    stopwatch.report()


def measure(arguments: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(0)
    on_gpu = device.type == "cuda"
    module, data, usual_batch_size = load_workload(arguments)
    train_set, test_set = data("train"), data("t10k")
    forward, optimizer = wrap(module.to(device), arguments, lr=1e-3)
    autocast = torch.autocast(device.type, torch.bfloat16) if arguments.precision == "bf16" else nullcontext()
    stopwatch = Stopwatch(arguments)

    def save() -> None:
        if arguments.checkpoints and dist.get_rank() == 0:
            state = {"model": module.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, arguments.checkpoints / f"{stopwatch.done}.pt")

    def learn(batch: Batch) -> None:
        inputs, targets = (part.to(device, non_blocking=True) for part in batch) if on_gpu else batch
        optimizer.zero_grad()
        with autocast:
            loss = cross_entropy(forward(inputs), targets.flatten())
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    train_on = graphed(learn, device) if arguments.cuda_graph else learn

    def step(batch: Batch) -> None:
        train_on((batch[0].pin_memory(), batch[1].pin_memory()) if on_gpu else batch)
        stopwatch.end_step(save)

    batch_size = arguments.batch_size or usual_batch_size
    batches = (sliced_batches if arguments.tuned else loaded_batches)(*train_set, batch_size)
    (run_plain_loop if arguments.plain_loop else run_with_ignite)(step, batches, stopwatch.total_steps)

    if dist.get_rank() == 0 and not arguments.no_test:
        inputs, targets = (part.to(device) for part in test_set)
        with torch.no_grad():
            parts = zip(torch.split(inputs, 32), torch.split(targets, 32), strict=True)
            sums = [cross_entropy(module(rows), labels.flatten(), reduction="sum") for rows, labels in parts]
        stopwatch.figures["test_loss"] = torch.stack(sums).sum().item() / targets.numel()
    stopwatch.report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["mlp", "cnn", "gpt", "distilgpt2"], default="mlp")
    for flag in ("--text", "--exported", "--photos", "--pipes", "--checkpoints"):
        parser.add_argument(flag, type=Path)
    for flag, usual in {
        "--warm-up": 10,
        "--turns": 1,
        "--steps": 300,
        "--batch-size": None,
        "--bucket-bytes": None,
    }.items():
        parser.add_argument(flag, type=int, default=usual)
    parser.add_argument("--workers", type=int, default=0, help="of each rank's loader, with --photos")
    parser.add_argument("--no-test", action="store_true")
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--plain-loop", action="store_true", help="without Ignite")
    parser.add_argument("--no-ddp", action="store_true", help="the bare model, for one rank")
    parser.add_argument("--cuda-graph", action="store_true", help="the whole step as a graph, with --no-ddp")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if arguments.device == "cuda" and not arguments.no_ddp else "gloo")
    if arguments.photos:
        measure_on_photos(arguments)
    elif arguments.exported:
        measure_real_model(arguments)
    else:
        measure(arguments, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
