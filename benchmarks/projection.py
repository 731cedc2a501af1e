"""A projection of the step on many ranks, from measured figures and a model of the network. It measures nothing."""

import math
import statistics

from findings import Findings, number
from nodes import NODE_COUNTS

RANK_COUNTS = [8, 16, 32, 64, 128, 256, 512]
RANKS_PER_NODE = 8
BUCKET_BYTES = 8 << 20
LATENCY_MS = 0.025
MS_PER_MESSAGE = 0.005
LINK_BYTES_PER_MS = 100e9 / 8 / 1000


def on_nodes(counted: list[float], nodes: int) -> float:
    """One doubling past the counts adds what the last one did, or up to twice that if the additions were growing."""
    if nodes in NODE_COUNTS:
        return counted[NODE_COUNTS.index(nodes)]
    assert nodes == 2 * NODE_COUNTS[-1]
    earlier, latest = counted[-2] - counted[-3], counted[-1] - counted[-2]
    return counted[-1] + max(latest, 0) * (min(max(latest / earlier, 1), 2) if earlier > 0 else 2)


def added_ms(traffic: Findings, route: str, model_bytes: float, node_bytes_per_ms: float, nodes: int) -> float:
    """Each rank keeps its batch, and nothing overlaps."""
    if nodes == 1:
        return 0
    first, further, sizes = (
        on_nodes(traffic.figures[f"{route}, {name}"], nodes)
        for name in ("messages", "messages for a second bucket", "bytes")
    )
    buckets = math.ceil(model_bytes / BUCKET_BYTES)
    # A bucket has a gate, a reduce-scatter and an all-gather, and the step has two more gates.
    latencies = (3 * buckets + 2) * math.log2(nodes) * LATENCY_MS
    messages = (first + (buckets - 1) * further) * MS_PER_MESSAGE
    # The node's reduce-scatter and all-gather, taken as twice an all-reduce of two ranks.
    within_node = 2 * model_bytes / node_bytes_per_ms
    return latencies + messages + sizes * model_bytes / LINK_BYTES_PER_MS + within_node


def project(workloads: dict[str, Findings], all_reduce: Findings, traffic: Findings) -> Findings:
    node_bytes_per_ms = (25 << 20) / statistics.median(all_reduce.figures["25 MiB, refilled, any tensor"]) * 1000
    findings = Findings([["Projected ms per step", *(f"{count} ranks" for count in RANK_COUNTS)]])
    for name, measured in workloads.items():
        one_node = statistics.median(measured.figures["Lockstep"])
        for route in ("MPI", "Gloo"):
            times = [
                one_node + added_ms(traffic, route, 4 * measured.parameters, node_bytes_per_ms, count // RANKS_PER_NODE)
                for count in RANK_COUNTS
            ]
            findings.table.append([f"`{name}`, {route}", *(f"{number(ms)} ({one_node / ms:.0%})" for ms in times)])
            findings.figures[f"{name}, {route}"] = times
    return findings
