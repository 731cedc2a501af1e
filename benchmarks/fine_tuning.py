"""Fine-tunes pretrained models with `lockstep train`, and with the same recipe in Python. See docs/performance.md."""

import argparse
import contextlib
import json
import os
import pty
import re
import statistics
import subprocess
import sys
import tempfile
import termios
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml  # type: ignore[import-untyped]
from safetensors.torch import save_file

import fine_tuning_peer as peer
from contest import OURS, Contender, describe_machine, hold_contest, progress
from findings import markdown, number, spread
from fine_tuning_data import link_pictures, write_texts
from real_models import random_samples

MODELS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "vit": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "distilbert": "distilbert/distilbert-base-uncased",
}

# Texts are timed at the length that `./run bench distilbert` has.
TIMED_TOKENS = 64
TIMED_STEPS = 24


@dataclass
class Workload:
    name: str
    task: str
    classifier: type[peer.Pictures | peer.Texts]
    data: Path
    validation: Path

    def command(self, out: Path, keys: list[str]) -> list[str]:
        job = {"task": self.task, "model": MODELS[self.name], "data": self.data, "validation": self.validation}
        return ["lockstep", "train", *(f"{key}={value}" for key, value in job.items()), f"out={out}", *keys]


def workload_of(name: str, folder: Path, long_texts: bool = False) -> Workload:
    data = folder / "data"
    if name == "distilbert":
        write_texts(data, lambda text: len(text) > 5 * TIMED_TOKENS if long_texts else len(text) <= 120)
        return Workload(name, "text-classification", peer.Texts, data / "train.csv", data / "validation.csv")
    link_pictures(data)
    return Workload(name, "image-classification", peer.Pictures, data / "train", data / "validation")


def read_run(out: Path) -> tuple[peer.Job, dict[str, Any]]:
    return yaml.safe_load((out / "job.yaml").read_text()), json.loads((out / "summary.json").read_text())


def accuracies(name: str, folder: Path, seeds: list[int], keys: list[str]) -> list[list[str]]:
    workload = workload_of(name, folder)
    runs = []
    for seed in seeds:
        progress(f"Training {name} with seed {seed}")
        out = folder / f"seed-{seed}"
        subprocess.run(workload.command(out, [f"seed={seed}", *keys]), stdout=sys.stderr, check=True)
        job, summary = read_run(out)
        ours = peer.Score(summary["validation_accuracy"], summary["validation_loss"])
        loaded = peer.score(workload.classifier(job, summary["classes"], out / "model"), workload.validation)
        torch.manual_seed(seed)
        theirs = peer.train(workload.classifier(job, summary["classes"]), workload.data, workload.validation)
        progress(f"Reported {ours}, in its own library {loaded}, trained in Python {theirs}")
        runs.append((ours, loaded, theirs))

    def row(label: str, scores: Any) -> list[str]:
        return [f"`{name}`", label, *(f"{100 * accuracy:.1f}% ({loss:.5f})" for accuracy, loss in scores)]

    means = [map(statistics.mean, zip(*scores, strict=True)) for scores in zip(*runs, strict=True)]
    return [*(row(str(seed), scores) for seed, scores in zip(seeds, runs, strict=True)), row("mean", means)]


def seconds_to_first_step(command: list[str]) -> float:
    """On a terminal, the progress bar appears when the first step has ended. The job is then told to save and stop."""
    terminal, its_end = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 160))
    start = time.monotonic()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=its_end, stderr=its_end) as job:
        os.close(its_end)
        shown, seconds = b"", None
        with contextlib.suppress(OSError):  # That is how a terminal ends.
            while more := os.read(terminal, 4096):
                shown += more
                if seconds is None and re.search(rb"Epoch \d+/\d+ \[", shown):
                    seconds = time.monotonic() - start
                    job.terminate()
    os.close(terminal)
    if seconds is None:
        sys.exit(f"The job took no step:\n{shown.decode(errors='replace')}")
    return seconds


def bare_steps(name: str, out: Path) -> list[float]:
    """The milliseconds that `./run bench` gives a step of this run's model, on two ranks and random samples."""
    job, _ = read_run(out)
    size = job["batch_size"]
    if name == "distilbert":
        samples = random_samples(name, 4 * size, TIMED_TOKENS, tokens=30_000, classes=2)
    else:
        samples = {"x": torch.randn(4 * size, 3, *[job["image_size"]] * 2), "labels": torch.randint(2, [4 * size])}
    model = out.with_name("bare.pt2")
    model.symlink_to(out / "prepared" / "model.pt2")
    save_file(samples, model.with_suffix(".safetensors"))
    flags = ["--exported", model, "--batch-size", size, "--warm-up", 2, "--steps", 3, "--no-test"]
    return hold_contest([Contender(name, OURS)], 5, *flags)[name].of()


def times(name: str, folder: Path, keys: list[str]) -> list[list[str]]:
    progress(f"Timing {name}")
    workload = workload_of(name, folder, long_texts=True)
    length = [f"max_length={TIMED_TOKENS}"] if name == "distilbert" else []
    command = workload.command(folder / "run", [f"max_steps={TIMED_STEPS}", *length, *keys])
    fresh, resumed = seconds_to_first_step(command), seconds_to_first_step(command)
    subprocess.run(command, stdout=sys.stderr, check=True)
    _, summary = read_run(folder / "run")
    step = [1000 * summary["seconds"][part] / summary["steps"] for part in ("loading", "computing")]
    return [
        [
            f"`{name}`",
            str(summary["ranks"]),
            *map(number, (fresh, resumed, *step)),
            spread(bare_steps(name, folder / "run")),
        ]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench jobs", description=__doc__)
    parser.add_argument("--only", choices=("times", "accuracy"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1], metavar="SEED")
    parser.add_argument("--epochs", type=int, default=4, help="4, or 0 for the job's own default, which is longer")
    parser.add_argument("--keys", nargs="+", default=[], metavar="KEY=VALUE", help="for every job, such as ranks=1")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder, in which the data and the runs stay")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="lockstep-bench-") as scratch:
        folder = (arguments.keep or Path(scratch)).absolute()
        if arguments.only != "times":
            keys = ([f"epochs={arguments.epochs}"] if arguments.epochs else []) + arguments.keys
            table = [["Accuracy (loss)", "Seed", "Lockstep", "Its model in its own library", "Trained in Python"]]
            for name in arguments.models:
                table += accuracies(name, folder / name, arguments.seeds, keys)
            print(f"\n{markdown(table)}\n", flush=True)
        if arguments.only != "accuracy":
            table = [["Times", "Ranks", "s to first step", "Resumed", "ms loading", "ms computing", "Bare step"]]
            for name in arguments.models:
                table += times(name, folder / f"{name}-timed", arguments.keys)
            print(f"\n{markdown(table)}\n\nOn {describe_machine()}")


if __name__ == "__main__":
    main()
