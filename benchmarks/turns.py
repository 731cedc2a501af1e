"""What something adds to a training step, from a program that takes turns with it and without. See turns.h."""

import math
import statistics
import subprocess
import sys
from collections.abc import Mapping

from contest import LAUNCH

HEADING = f"{'':<14}{'ms per step':<14}{'with it':<11}added (median of the pairs, and its 95% interval)"
LIMIT_PERCENT = 2


def output_of(command: list[str], variables: Mapping[str, str] | None = None) -> str:
    finished = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900, check=False)
    if finished.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{finished.stderr}")
    return finished.stdout


def median_interval(values: list[float]) -> tuple[float, float]:
    """The order statistics that hold the true median with a confidence of about 95%."""
    ordered = sorted(values)
    margin = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))) - 1)
    return ordered[margin], ordered[-1 - margin]


def report_added_time(name: str, program: list[str], variables: Mapping[str, str] | None = None) -> float:
    """Runs the program on 2 ranks, prints a row under HEADING, and returns the median percentage added."""
    lines = output_of([*LAUNCH, *program], variables).splitlines()
    pairs = [(float(plain), float(loaded)) for plain, loaded in map(str.split, lines)]
    added = [100 * (loaded / plain - 1) for plain, loaded in pairs]
    plain, loaded = (statistics.median(times) / 1000 for times in zip(*pairs, strict=True))
    low, high = median_interval(added)
    median = statistics.median(added)
    print(f"{name:<14}{plain:<14.3f}{loaded:<11.3f}{median:+.2f}% ({low:+.2f} to {high:+.2f})", flush=True)
    return median
