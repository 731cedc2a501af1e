"""The time of a training step beside the Python peers: on one machine, and on two hosts."""

import os
import statistics
import subprocess
import sys

from contest import ALLOCATOR, LAUNCH, OURS, PEER, Contender, Score, hold_contest
from findings import Findings, Target, ratios, spread
from namespaces import ADDRESSES, inside, linked_hosts

# The steps of a turn, the least speed over the fastest peer's, and the most time over the floor's.
WORKLOADS = {"mlp": (100, 2.8, 1.15), "cnn": (15, 1.3, 1.05), "gpt": (12, 1.2, 1.05)}

# Turns are short, so there are more of them.
TURNS_PER_ROUND = 3

LINK_RATE = "1gbit"
PLAIN_OPERATORS = {"LOCKSTEP_OPERATORS": "libtorch"}
UNBOUND = [[*LAUNCH, "--bind", "none"]]


def over_fastest_peer(scores: dict[str, Score], ours: str = "Lockstep") -> list[float]:
    peers = [score.of() for name, score in scores.items() if name.startswith("Python")]
    return ratios(min(peers, key=statistics.median), scores[ours].of())


def findings_of(title: str, scores: dict[str, Score], targets: list[Target]) -> Findings:
    table = [[title, "ms per step", "Over Lockstep's", "Test loss"]]
    for name, score in scores.items():
        ratio = "" if name == "Lockstep" else spread(ratios(score.of(), scores["Lockstep"].of()))
        table.append(
            [name, spread(score.of()), ratio, f"{score.end['test_loss']:.3f}" if "test_loss" in score.end else ""]
        )
    figures = {name: score.of() for name, score in scores.items()}
    return Findings(table, targets, figures, scores["Lockstep"].end["parameters"])


def on_one_machine(workload: str, rounds: int) -> Findings:
    steps, least_speed, most_over_floor = WORKLOADS[workload]
    contenders = [
        Contender("Lockstep", OURS),
        Contender("The floor", [*OURS, "--floor"]),
        Contender("Lockstep, LibTorch's operators", OURS, PLAIN_OPERATORS),
        # Binding helps or hurts Gloo's threads depending on the machine, so the tuned peer runs both ways.
        Contender("Python, tuned", [*PEER, "--tuned"], ALLOCATOR),
        Contender("Python, tuned, unbound", [*PEER, "--tuned"], ALLOCATOR, UNBOUND),
        Contender("Python, compiled", [*PEER, "--tuned", "--compiled"], ALLOCATOR),
        Contender("Python, default", PEER, launchers=UNBOUND),
    ]
    scores = hold_contest(contenders, rounds * TURNS_PER_ROUND, "--model", workload, "--steps", steps)
    over_floor = ratios(scores["Lockstep"].of(), scores["The floor"].of())
    targets = [
        Target(f"`{workload}`: speed over the fastest peer's", over_fastest_peer(scores), least=least_speed),
        Target(f"`{workload}`: time over the floor's", over_floor, most=most_over_floor),
    ]
    return findings_of(f"`{workload}`", scores, targets)


def beside_a_busy_process(rounds: int) -> Findings:
    contenders = [
        Contender("Lockstep", OURS),
        Contender("Lockstep, over Gloo", [*OURS, "--no-shared-memory"]),
        Contender("Python, tuned", [*PEER, "--tuned"], ALLOCATOR),
        Contender("Python, tuned, unbound", [*PEER, "--tuned"], ALLOCATOR, UNBOUND),
    ]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            scores = hold_contest(contenders, rounds * TURNS_PER_ROUND, "--model", "mlp", "--steps", 50)
        finally:
            busy.kill()
    title = "`mlp` beside a busy process"
    targets = [
        Target(f"{title}: speed over the fastest peer's", over_fastest_peer(scores), least=2),
        Target(f"{title}, over Gloo", over_fastest_peer(scores, "Lockstep, over Gloo"), least=1.2),
    ]
    return findings_of(title, scores, targets)


def on_two_hosts(rounds: int) -> Findings:
    cores = sorted(os.sched_getaffinity(0))
    wire = {"GLOO_SOCKET_IFNAME": "wire"}
    buckets = ["--bucket-bytes", str(256 << 10)]  # The usual size would hold this whole model.
    settings = {
        "Lockstep": ([*OURS, *buckets, "--overlap-parameters"], wire | PLAIN_OPERATORS),
        "Lockstep, only gradients overlapped": ([*OURS, *buckets], wire | PLAIN_OPERATORS),
        "Lockstep, no overlap": ([*OURS, *buckets, "--no-overlap"], wire | PLAIN_OPERATORS),
        "Lockstep, its own operators": ([*OURS, *buckets, "--overlap-parameters"], wire),
        "Python, tuned": ([*PEER, "--tuned", *buckets], wire | ALLOCATOR),
        "Python, tuned, usual buckets": ([*PEER, "--tuned"], wire | ALLOCATOR),
    }
    with linked_hosts(LINK_RATE) as hosts:

        def launcher(node: int, port: int) -> list[str]:
            place = [
                "--nnodes",
                "2",
                "--node-rank",
                str(node),
                "--master-addr",
                ADDRESSES[0],
                "--master-port",
                str(port),
            ]
            return [*inside(hosts[node]), "taskset", "-c", str(cores[node % len(cores)]), "lockstep", "launch", *place]

        contenders = [
            Contender(name, command, variables, [launcher(node, 29500 + 10 * number) for node in range(2)])
            for number, (name, (command, variables)) in enumerate(settings.items())
        ]
        scores = hold_contest(contenders, rounds * TURNS_PER_ROUND, "--model", "gpt", "--steps", 8)
    target = Target("`gpt` on two hosts: speed over the fastest peer's", over_fastest_peer(scores), least=1.15)
    return findings_of("`gpt` on two hosts", scores, [target])
