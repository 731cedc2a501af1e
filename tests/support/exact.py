"""Compares an example's runs in exact mode. With EXACT_EVERYWHERE=1, each rank count runs on each transport."""

import itertools
import json
import os
import re

from jobs import MPIRUN, launch, succeed

ROUTES = [("gloo", True), ("mpi", False), ("gloo", False), ("mpi", True)]
COUNTS = [2, 3, 5, 8]
SHARDINGS = ["optimizer", "parameters", "gradients"]


def layouts(shift):
    """By default each count and each route comes once, and `shift` says which go together."""
    if os.environ.get("EXACT_EVERYWHERE") == "1":
        pairs = itertools.product(COUNTS, ROUTES)
    else:
        pairs = zip(COUNTS, ROUTES[shift:] + ROUTES[:shift], strict=True)
    return [(ranks, *route, SHARDINGS[number % 3]) for number, (ranks, route) in enumerate(pairs)]


def name_of_layout(layout):
    ranks, backend, shares_memory, sharding = layout
    return f"{ranks}-{backend}{'-shared-memory' if shares_memory else ''}-{sharding}"


def outcome(command, out, layout=None):
    """The weight file, the metrics and the logged fingerprints of a run: on one rank, unless it has a `layout`."""
    if layout:
        ranks, backend, shares_memory, sharding = layout
        launcher = [*MPIRUN, "--bind-to", "none", "-np", ranks] if backend == "mpi" else launch(ranks)
        command = [*launcher, *command, "--shard", sharding, *([] if shares_memory else ["--no-shared-memory"])]
    job = succeed([*command, "--out", out], timeout=170)
    summary = json.loads((out / "summary.json").read_text())
    assert (summary.pop("world_size"), summary.pop("backend")) == (layout[:2] if layout else (1, "gloo"))
    del summary["samples_per_second"]
    fingerprints = re.findall(r"After epoch \d+, the weights' fingerprint is (\w{8})", job.output)
    assert fingerprints
    return (out / "model.safetensors").read_bytes(), summary, fingerprints
