"""A projection of the step on many ranks, from measured figures and a model of the network. It measures nothing."""

import statistics

from findings import Findings, number

RANK_COUNTS = [8, 16, 32, 64, 128, 256, 512]
RANKS_PER_NODE = 8
LATENCY_MS = 0.025
MS_PER_MESSAGE = 0.005
LINK_BYTES_PER_MS = 100e9 / 8 / 1000

# With one bucket: four gates (bucket, tally, update and agreement), and the two halves of the tally.
SMALL_EXCHANGES = 6


def step_ms(one_node_ms: float, model_bytes: float, node_bytes_per_ms: float, ranks: int) -> float:
    """Each rank keeps its batch, and nothing overlaps."""
    nodes = ranks // RANKS_PER_NODE
    if nodes == 1:
        return one_node_ms

    def exchange(size: float) -> float:
        return LATENCY_MS + (nodes - 1) * MS_PER_MESSAGE + size * (nodes - 1) / nodes / LINK_BYTES_PER_MS

    # A reduction to the node's first rank and a broadcast from it, each taken as twice an all-reduce of two ranks.
    within_node = 4 * model_bytes / node_bytes_per_ms
    return one_node_ms + within_node + 2 * exchange(model_bytes) + SMALL_EXCHANGES * exchange(0)


def project(workloads: dict[str, Findings], all_reduce: Findings) -> Findings:
    node_bytes_per_ms = (25 << 20) / statistics.median(all_reduce.figures["25 MiB, refilled, any tensor"]) * 1000
    findings = Findings([["Projected ms per step", *(f"{count} ranks" for count in RANK_COUNTS)]])
    for name, measured in workloads.items():
        one_node = statistics.median(measured.figures["Lockstep"])
        times = [step_ms(one_node, 4 * measured.parameters, node_bytes_per_ms, count) for count in RANK_COUNTS]
        findings.table.append([f"`{name}`", *(f"{number(time)} ({one_node / time:.0%})" for time in times)])
        findings.figures[name] = times
    return findings
