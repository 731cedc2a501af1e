"""JPEGs of about 500 x 375 into augmented batches of 224 x 224, on one core, beside torchvision."""

import contextlib
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from contest import ALLOCATOR, describe_machine, in_turns
from findings import markdown, ratios, spread
from photos import write_photos

BATCHES, ROUNDS = 20, 11


def measure(flags: list[str]) -> dict[str, list[float]]:
    peer = [os.environ["LOCKSTEP_PYTHON"], str(Path(__file__).with_name("images_peer.py"))]
    commands = {"Lockstep": ["bench_images"], "torchvision, tensors": peer, "torchvision, Pillow": [*peer, "--pillow"]}
    core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    variables = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": "1"}
    rates: dict[str, list[float]] = {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(
                subprocess.Popen(
                    [*core, *command, *flags], env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
                )
            )
            for name, command in commands.items()
        }
        for name, job in in_turns(list(jobs.items()), ROUNDS + 1):
            assert job.stdin
            assert job.stdout
            job.stdin.write(b"\n")
            rates[name].append(float(job.stdout.readline()))
    return {name: turns[1:] for name, turns in rates.items()}  # The first warms up.


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="lockstep-bench-") as folder:
        write_photos(Path(folder), 32 * BATCHES)
        flags = ["--data", folder, "--batches", str(BATCHES)]
        columns = [measure(flags), measure([*flags, "--normalize"])]
    table = [["Images per second", "In uint8", "Normalised"]]
    table += [[name, *(spread(column[name]) for column in columns)] for name in columns[0]]
    gains = [ratios(each.pop("Lockstep"), max(each.values(), key=statistics.median)) for each in columns]
    print(markdown([*table, ["Over the faster route", *map(spread, gains)]]), f"\n\nOn one of {describe_machine()}")


if __name__ == "__main__":
    main()
