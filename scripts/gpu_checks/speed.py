"""The time and the peak memory of a step in bfloat16. In a rehearsal the figures mean nothing."""

import contextlib
import gzip
import itertools
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from .example import images_folder
from .machine import ROOT, FailedError, Machine, SkippedError, require
from .subjects import Subject

RATE = 1e-6


@dataclass
class Figures:
    seconds: float
    peak_bytes: float
    loss: float

    def __str__(self) -> str:
        return (
            f"{1000 * self.seconds:.2f} ms a step, {self.peak_bytes / 2**20:,.0f} MiB at the peak, loss {self.loss:.3f}"
        )


def _steps(machine: Machine) -> int:
    """So many warm up, and as many are timed."""
    return 1 if machine.simulated else 30


@contextlib.contextmanager
def _trace_file(subject: Subject, contender: str) -> Iterator[Path]:
    """What is written there ends up in the logs, compressed."""
    trace = subject.machine.scratch / f"{subject.name}.{contender}.trace.json"
    yield trace
    (subject.machine.logs / f"{trace.name}.gz").write_bytes(gzip.compress(trace.read_bytes()))


def _time_lockstep(subject: Subject) -> Figures:
    with _trace_file(subject, "lockstep") as trace:
        flags = ["--precision", "bf16", "--lr", RATE, "--steps", _steps(subject.machine)]
        output = subject.run_in_lockstep("time-exported", trace, *flags)
    if not (found := re.search(r"seconds (\S+), peak (\S+), loss (\S+)", output)):
        raise FailedError("Lockstep printed no figures")
    return Figures(*map(float, found.groups()))


def _time_python(subject: Subject, contender: str, wrap: Callable[..., Callable[..., torch.Tensor]]) -> Figures:
    """At its best: a fused optimizer, channels last, and batches that are pinned already."""
    is_real, steps = not subject.machine.simulated, _steps(subject.machine)
    network = subject.network.to(subject.machine.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    forward = wrap(network)
    optimizer = torch.optim.AdamW(network.parameters(), RATE, fused=True)
    batches = itertools.cycle(
        [
            {name: rows.contiguous().pin_memory() if is_real else rows for name, rows in batch.items()}
            for batch in subject.batches()
        ]
    )

    def train(count: int) -> float:
        for batch in itertools.islice(batches, count):
            optimizer.zero_grad()
            loss = subject.loss(forward, batch, "bf16")
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        return loss.item()  # It waits for the GPU.

    train(steps)
    if is_real:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    loss = train(steps)
    seconds = (time.perf_counter() - start) / steps
    peak = torch.cuda.memory_stats()["active_bytes.all.peak"] if is_real else 0
    with _trace_file(subject, contender) as trace:
        with torch.profiler.profile() as profile:
            train(1)
        profile.export_chrome_trace(str(trace))
    return Figures(seconds, peak, loss)


def steps_beside_eager(name: str, machine: Machine) -> str:
    subject = Subject(name, machine)
    ours = _time_lockstep(subject)
    machine.say(f"Lockstep: {ours}")
    eager = _time_python(subject, "eager", lambda network: network)
    machine.say(f"eager:    {eager}")
    require(
        math.isclose(ours.loss, eager.loss, rel_tol=0.1, abs_tol=0.3), "the losses differ, so the times do not compare"
    )
    return f"{eager.seconds / ours.seconds:.2f} times eager Python's speed"


def steps_compiled(name: str, machine: Machine) -> str:
    """A rehearsal only captures the graph."""
    if not (machine.simulated or "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        raise SkippedError("torch.compile needs a C compiler")
    backend = "eager" if machine.simulated else "inductor"
    figures = _time_python(Subject(name, machine), "compiled", lambda network: torch.compile(network, backend=backend))
    require(math.isfinite(figures.loss), f"the loss is {figures.loss}")
    return f"compiled Python takes {figures}"


def small_models_beside_python(machine: Machine) -> str:
    """Launches limit their steps, rather than arithmetic."""
    if machine.simulated:
        raise SkippedError("its peers need CUDA")
    machine.environment["FASHION_MNIST_DIR"] = str(images_folder(machine))
    flags = ["--gpus", machine.gpus, "--models", "mlp", "gpt", "--precisions", "bf16", "--starts", 1]
    return "\n" + machine.run(sys.executable, ROOT / "benchmarks/gpu.py", *flags)
