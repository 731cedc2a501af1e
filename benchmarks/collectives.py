"""All-reduce between two ranks, beside Open MPI's."""

import json
import os
import statistics

from contest import RANKS
from findings import Findings, Target, number, ratios, spread
from turns import output_of

LEAST_SPEED = {"allocated": 3.5, "any tensor": 1.2}


def size_text(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"


def all_reduce(rounds: int) -> Findings:
    command = ["mpirun", "--allow-run-as-root", "-np", str(RANKS), "bench_all_reduce", "--rounds", str(2 * rounds + 1)]
    reports = [json.loads(line) for line in output_of(command, os.environ | {"OMP_NUM_THREADS": "1"}).splitlines()]
    findings = Findings([["All-reduce", "Open MPI, µs", "Speed, allocated", "Speed, any tensor"]])
    speeds: dict[str, list[list[float]]] = {way: [] for way in LEAST_SPEED}
    for use in ("repeated", "refilled"):
        for size in sorted({report["bytes"] for report in reports}):
            times = {way: [each[use][way] for each in reports if each["bytes"] == size] for way in reports[0][use]}
            findings.figures |= {f"{size_text(size)}, {use}, {way}": values for way, values in times.items()}
            mpi = min(times["MPI in place"], times["MPI out of place"], key=statistics.median)
            row = [f"{size_text(size)}, {use}", number(statistics.median(mpi))]
            findings.table.append(row + [spread(ratios(mpi, times[way])) for way in LEAST_SPEED])
            for way in LEAST_SPEED if use == "repeated" else ():
                speeds[way].append(ratios(mpi, times[way]))
    for way, least in LEAST_SPEED.items():
        name = f"All-reduce, {way}: speed over Open MPI's, at the worst size"
        findings.targets.append(Target(name, min(speeds[way], key=statistics.median), least=least))
    return findings
