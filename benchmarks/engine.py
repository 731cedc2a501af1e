"""Times an empty iteration beside Ignite's, and what the default handlers add to a step. See docs/performance.md."""

import argparse
import statistics
import sys
import tempfile
import time

from ignite.engine import Engine

from findings import spread
from turns import HEADING, LIMIT_PERCENT, output_of, report_added_time

LEAST_RATIO = 50


def ignite_nanoseconds() -> float:
    iterations = 100_000
    engine = Engine(lambda _engine, _batch: None)
    start = time.perf_counter()
    engine.run(range(iterations))
    return (time.perf_counter() - start) * 1e9 / iterations


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench engine", description=__doc__)
    parser.add_argument("--pairs", type=int, default=40, choices=range(1, 1000), metavar="N")
    arguments = parser.parse_args()

    rounds = [(float(output_of(["bench_engine"])), ignite_nanoseconds()) for _ in range(7)]
    ratios = [theirs / ours for ours, theirs in rounds]
    ours, theirs = (spread(list(times)) for times in zip(*rounds, strict=True))
    print(
        f"An empty iteration, in ns: Lockstep {ours}, Ignite {theirs}. Ratio: {spread(ratios)}\n\n{HEADING}", flush=True
    )
    with tempfile.TemporaryDirectory() as folder:
        added = report_added_time("default set", ["bench_engine", "--out", folder, "--pairs", str(arguments.pairs)])
    if statistics.median(ratios) < LEAST_RATIO or added >= LIMIT_PERCENT:
        sys.exit(f"The targets are a ratio of {LEAST_RATIO} and under {LIMIT_PERCENT}% added.")


if __name__ == "__main__":
    main()
