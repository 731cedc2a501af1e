"""Trains a LoRA on chats with `lockstep train`, in turns with TRL's SFTTrainer. See docs/performance.md."""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from chats_data import RECIPE, needed_operations, read_samples, write_chats
from contest import (
    ALLOCATOR,
    HUGE_PAGES,
    LAUNCH,
    RANKS,
    STARTS,
    Report,
    describe_machine,
    in_turns,
    progress,
    summed_mebibytes,
)
from findings import Target, markdown, number, ratios, spread

VALIDATION_CHATS = 8

# The report's answers are no part of the steps.
OTHER_KEYS = {"task": "language-model", "device": "cpu", "ranks": RANKS, "max_new_tokens": 1}

# The contenders shuffle differently. Their losses may differ by this share of what TRL has learnt.
LOSS_TOLERANCE = 0.25

LIBTORCH = {"LOCKSTEP_OPERATORS": "libtorch"}
EVERYONE = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


@dataclass
class Trainer:
    """A command that trains in `out`, and leaves a summary.json there."""

    name: str
    command: list[str]
    variables: dict[str, str]
    out: Path
    prepared: Path | None = None
    summaries: list[Report] = field(default_factory=list)

    @contextlib.contextmanager
    def running(self) -> Iterator[subprocess.Popen[bytes]]:
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir()
        if self.prepared:
            shutil.copytree(self.prepared, self.out / "prepared", copy_function=os.link)
        log = self.out.with_suffix(".log")
        environment = os.environ | EVERYONE | self.variables
        with log.open("w") as file, subprocess.Popen(self.command, env=environment, stdout=file, stderr=file) as job:
            yield job
        if job.returncode != 0:
            sys.exit(f"{self.name} failed:\n{log.read_text()}")

    def take_turn(self) -> None:
        with self.running():
            progress(f"Timing {self.name}")
        self.summaries.append(json.loads((self.out / "summary.json").read_text()))

    def peak_mebibytes(self) -> tuple[float, float]:
        """Until the result is written, and in the whole command. Looking slows a job, so this run is not timed."""
        progress(f"Weighing {self.name}")
        training = whole = 0.0
        with self.running() as job:
            while job.poll() is None:
                whole = max(whole, summed_mebibytes([job.pid]))
                training = training if (self.out / "model").exists() else whole
                time.sleep(0.02)
        return training, whole

    def of(self, figure: str = "train_seconds") -> list[float]:
        return [summary[figure] for summary in self.summaries]


def prepare(folder: Path, chats: int) -> list[str]:
    """Returns the job's keys."""
    progress("Preparing")
    write_chats(folder / "train.jsonl", chats, half=0)
    write_chats(folder / "validation.jsonl", VALIDATION_CHATS, half=1)
    job = RECIPE | OTHER_KEYS | {"data": folder / "train.jsonl", "validation": folder / "validation.jsonl"}
    keys = [f"{key}={value}" for key, value in job.items()]
    subprocess.run(["lockstep", "prepare", *keys, f"out={folder / 'job'}"], stdout=sys.stderr, check=True)
    return keys


def trainers_of(folder: Path, keys: list[str]) -> tuple[list[Trainer], list[Trainer]]:
    """Ours, and TRL's."""
    prepared = folder / "job" / "prepared"

    def ours(name: str, out: Path, variables: dict[str, str]) -> Trainer:
        return Trainer(name, ["lockstep", "train", *keys, f"out={out}"], variables, out, prepared)

    def peer(name: str, out: Path, sampling: str, variables: dict[str, str]) -> Trainer:
        address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", *address]
        program = [Path(__file__).with_name("chats_peer.py"), prepared, out, sampling]
        return Trainer(name, [*torchrun, *map(str, program)], variables, out)

    return (
        [ours("Lockstep", folder / "ours", {}), ours("With LibTorch's kernels", folder / "libtorch", LIBTORCH)],
        [
            peer("TRL, random batches", folder / "random", "random", ALLOCATOR | HUGE_PAGES),
            peer("TRL, grouped by length", folder / "grouped", "group_by_length", ALLOCATOR | HUGE_PAGES),
            # Lockstep's settings cost Python memory, and do not save it time on every machine.
            peer("Grouped, default allocator", folder / "default", "group_by_length", {}),
        ],
    )


def best_gigaflops() -> float:
    """Of all ranks together, with the better of the two kinds of kernel."""
    command = [*LAUNCH, "bench_large_product"]
    return max(float(subprocess.check_output(command, env=os.environ | EVERYONE | it)) for it in ({}, LIBTORCH))


def check_same_work(trainers: list[Trainer], peer: Trainer) -> None:
    steps = {trainer.name: set(trainer.of("steps")) for trainer in trainers}
    if len(set.union(*steps.values())) > 1:
        sys.exit(f"The numbers of steps differ, so the times do not compare: {steps}")
    untrained, expected = peer.of("untrained_loss")[0], peer.of("validation_loss")[0]
    losses = {trainer.name: trainer.of("validation_loss") for trainer in trainers}
    if not all(abs(it - expected) < LOSS_TOLERANCE * (untrained - expected) for each in losses.values() for it in each):
        sys.exit(f"The validation losses differ, so the times do not compare. From {untrained} they came to {losses}")


def largest_checkpoint_megabytes(out: Path) -> float:
    checkpoints = [folder for folder in (out / "checkpoints").iterdir() if folder.is_dir()]
    return max(sum(file.stat().st_size for file in folder.rglob("*")) for folder in checkpoints) / 1e6


def compare(folder: Path, chats: int, rounds: int) -> None:
    machine = f"{describe_machine()} for TRL {version('trl')}"
    ours, peers = trainers_of(folder, prepare(folder, chats))
    trainers = [*ours, *peers]
    memory = {trainer.name: trainer.peak_mebibytes() for trainer in trainers}
    rate = best_gigaflops()
    for trainer in in_turns(trainers, rounds):
        trainer.take_turn()
    rate = max(rate, best_gigaflops())

    samples = read_samples(folder / "job" / "prepared" / "train")
    lengths = [len(sample["labels"]) for sample in samples]
    learnt = sum(label != -100 for sample in samples for label in sample["labels"])
    limit = needed_operations(lengths, learnt) / rate / 1e9
    faster = min(peers, key=lambda peer: statistics.median(peer.of()))
    least_memory = min(memory[peer.name][1] for peer in peers)
    table = [["", "Seconds", "Speed over TRL's fastest", "% of the limit", "Peak MiB in training", "In all", "Loss"]]
    for trainer in trainers:
        figures = (trainer.of(), ratios(faster.of(), trainer.of()), [100 * limit / it for it in trainer.of()])
        loss = f"{trainer.of('validation_loss')[0]:.4f}"
        table.append([trainer.name, *map(spread, figures), *map(number, memory[trainer.name]), loss])
    targets = [
        Target("Speed over TRL's fastest setting", ratios(faster.of(), ours[0].of()), least=2.3),
        Target("Peak memory over TRL's least", [memory[ours[0].name][1] / least_memory], most=0.5),
        Target("MB in a checkpoint", [largest_checkpoint_megabytes(ours[0].out)], most=20),
    ]
    print(
        markdown(table),
        markdown([["Target", "Median (range)", "Bound", ""], *(target.row() for target in targets)]),
        f"{len(lengths)} chats have a mean of {statistics.mean(lengths):.0f} tokens and at most {max(lengths)}, of "
        f"which {learnt / sum(lengths):.0%} are learnt. The untrained loss is {faster.of('untrained_loss')[0]:.4f}.\n"
        f"The limit is {number(limit)} s, at {number(rate / RANKS)} GFLOP/s a core.\n"
        f"On {machine}",
        sep="\n\n",
    )
    check_same_work(trainers, peers[0])


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench chats", description=__doc__)
    parser.add_argument("--chats", type=int, default=64, choices=range(8, 4097, 8), metavar="N", help="64, in eights")
    parser.add_argument("--rounds", type=int, default=STARTS, choices=range(1, 100), metavar="N")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="in which the data and the runs stay")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="lockstep-bench-") as scratch:
        folder = (arguments.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        compare(folder, arguments.chats, arguments.rounds)


if __name__ == "__main__":
    main()
