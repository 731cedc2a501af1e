"""What a rank sends in a step, counted in jobs of many nodes on this machine, whose results are checked too."""

import json
import os
import subprocess
import sys

from contest import LONGEST_WAIT_SECONDS, progress
from findings import Findings, number

NODE_COUNTS = [2, 4, 8, 16, 32]
ROUTES = {"MPI": ("mpi", []), "Gloo": ("gloo", []), "Gloo, rank-ordered": ("gloo", ["--rank-ordered"])}

# Of the weights' distance from one process's, over how far they moved.
MOST_ERROR = 1e-4


def run_job(backend: str, nodes: int, flags: list[str]) -> list[dict[str, list[float]]]:
    launcher = ["lockstep", "launch", "-n", str(nodes)]
    if backend == "mpi":
        over_tcp = ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]
        launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *over_tcp]
        launcher += ["-np", str(nodes)]
    as_node = ["sh", "-c", 'LOCKSTEP_NODE=${RANK:-$OMPI_COMM_WORLD_RANK} exec bench_nodes "$@"', "sh"]
    output = subprocess.check_output(
        [*launcher, *as_node, *flags], env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=LONGEST_WAIT_SECONDS
    )
    return [json.loads(line) for line in output.splitlines()]


def count_traffic(_rounds: int) -> Findings:
    """The figures are those of the rank that sends most, for each of NODE_COUNTS."""
    findings = Findings([["Messages in a step, and bytes over the model's", *(f"{n} nodes" for n in NODE_COUNTS)]])
    errors = []
    for route, (backend, flags) in ROUTES.items():
        cells = []
        for nodes in NODE_COUNTS:
            progress(f"{route} on {nodes} nodes")
            one_bucket, two_buckets = run_job(backend, nodes, flags)
            errors += one_bucket["errors"] + two_buckets["errors"]
            if len(one_bucket["errors"]) != nodes or not all(error <= MOST_ERROR for error in errors):
                sys.exit(f"{route} on {nodes} nodes did not train as one process does: {errors[-2 * nodes :]}")
            messages = max(one_bucket["messages"])
            figures = {
                "messages": messages,
                "messages for a second bucket": max(two_buckets["messages"]) - messages,
                "bytes": max(one_bucket["model_sizes"]),
            }
            for name, figure in figures.items():
                findings.figures.setdefault(f"{route}, {name}", []).append(figure)
            cells.append(f"{messages:.0f}; {number(figures['bytes'])}")
        findings.table.append([route, *cells])
    progress(f"The weights were within {max(errors):.1e} of one process's, relative to how far they moved")
    return findings
