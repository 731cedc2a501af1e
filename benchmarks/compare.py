"""Times Lockstep beside its Python peers, taking turns, and prints the median ratios. See docs/performance.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
STEPS = {"mlp": 400, "cnn": 100, "gpt": 100}

# Any text serves, and every Python has this one: its manual's help topics, of about half a megabyte.
TEXT = Path(os.__file__).parent / "pydoc_data" / "topics.py"

# The contenders start from the same weights but shuffle differently, so their test losses differ by chance.
LOSS_TOLERANCE = 0.1

# What Lockstep gives itself.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@dataclass
class Contender:
    name: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)
    loss: float | None = None

    def run(self) -> None:
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | self.variables
        finished = subprocess.run(
            self.command, env=environment, capture_output=True, text=True, timeout=900, check=False
        )
        if finished.returncode != 0:
            sys.exit(f"{self.name} failed:\n{finished.stderr}")
        result = json.loads(finished.stdout.splitlines()[-1])
        self.times.append(result["ms_per_step"])
        self.loss = result.get("test_loss")


def contenders(workload: str) -> list[Contender]:
    flags = ["--model", workload, "--steps", str(STEPS[workload]), "--text", str(TEXT)]
    peer = [sys.executable, str(HERE / "peer.py"), *flags]
    bound = ["lockstep", "launch", "-n", "2"]
    unbound = [*bound, "--bind", "none"]
    return [
        Contender("Lockstep", [*bound, "bench_training", *flags]),
        Contender("Lockstep, LibTorch matmul", [*bound, "bench_training", *flags], {"LOCKSTEP_MATMUL": "libtorch"}),
        Contender("floor", [*bound, "bench_training", *flags, "--floor"]),
        # Binding helps or hurts Gloo's threads depending on the machine, so the tuned peer runs both ways.
        Contender("Python, tuned", [*unbound, *peer, "--tuned"], ALLOCATOR),
        Contender("Python, tuned and bound", [*bound, *peer, "--tuned"], ALLOCATOR),
        Contender("Python, compiled and bound", [*bound, *peer, "--tuned", "--compiled"], ALLOCATOR),
        Contender("Python, default", [*unbound, *peer]),
    ]


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare(workload: str, rounds: int) -> list[Contender]:
    everyone = contenders(workload)
    for number in range(rounds):
        print(f"{workload}: round {number + 1} of {rounds}", file=sys.stderr, flush=True)
        for contender in everyone if number % 2 == 0 else reversed(everyone):
            contender.run()

    lockstep = everyone[0]
    print(f"\n{workload:<28}{'ms per step':<26}{'time over Lockstep':<24}test loss")
    for contender in everyone:
        ratios = [theirs / ours for theirs, ours in zip(contender.times, lockstep.times, strict=True)]
        loss = "" if contender.loss is None else f"{contender.loss:.3f}"
        print(f"{contender.name:<28}{spread(contender.times):<26}{spread(ratios):<24}{loss}", flush=True)
    losses = [contender.loss for contender in everyone if contender.loss is not None]
    if not all(abs(loss - losses[0]) <= LOSS_TOLERANCE for loss in losses):
        sys.exit(
            f"The contenders did not reach the same loss, to within {LOSS_TOLERANCE}, so their times do not compare."
        )
    return everyone


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=list(STEPS), help="all of them, by default")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    arguments = parser.parse_args()
    results = {
        workload: {
            one.name: {"ms_per_step": one.times, "test_loss": one.loss} for one in compare(workload, arguments.rounds)
        }
        for workload in arguments.workloads or STEPS
    }
    report = HERE.parent / "build" / "benchmarks.json"
    report.write_text(json.dumps(results, indent=2) + "\n")
    print(f"\nMedians, with the range over {arguments.rounds} rounds. Every figure is in {report}")


if __name__ == "__main__":
    main()
