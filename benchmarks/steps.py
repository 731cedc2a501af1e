"""The time of a training step beside the Python peers: on one machine, and on two hosts."""

import os
import statistics
import subprocess
import sys

from contest import ALLOCATOR, LAUNCH, OURS, PEER, STARTS, Contender, Score, hold_contest
from findings import Findings, Target, ratios, spread
from namespaces import ADDRESSES, inside, linked_hosts

# The steps of a turn, and the least speed over the fastest peer's.
WORKLOADS = {"mlp": (100, 2.2), "cnn": (15, 1.3), "gpt": (12, 1.4)}

LINK_RATE = "1gbit"
PLAIN_OPERATORS = {"LOCKSTEP_OPERATORS": "libtorch"}
UNBOUND = [[*LAUNCH, "--bind", "none"]]


def speed_target(title: str, scores: dict[str, Score], least: float, ours: str = "Lockstep") -> Target:
    peers = [score.of() for name, score in scores.items() if name.startswith("Python")]
    speeds = ratios(min(peers, key=statistics.median), scores[ours].of())
    return Target(f"{title}: speed over the fastest peer's", speeds, least=least)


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
    steps, least_speed = WORKLOADS[workload]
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
    scores = hold_contest(contenders, rounds, "--model", workload, "--steps", steps, starts=STARTS)
    return findings_of(f"`{workload}`", scores, [speed_target(f"`{workload}`", scores, least_speed)])


def beside_a_busy_process(rounds: int) -> Findings:
    contenders = [
        Contender("Lockstep", OURS),
        Contender("Lockstep, over Gloo", [*OURS, "--no-shared-memory"]),
        Contender("Python, tuned", [*PEER, "--tuned"], ALLOCATOR),
        Contender("Python, tuned, unbound", [*PEER, "--tuned"], ALLOCATOR, UNBOUND),
    ]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            scores = hold_contest(contenders, rounds, "--model", "mlp", "--steps", 50, starts=STARTS)
        finally:
            busy.kill()
    title = "`mlp` beside a busy process"
    targets = [speed_target(title, scores, 2), speed_target(f"{title}, over Gloo", scores, 1.2, "Lockstep, over Gloo")]
    return findings_of(title, scores, targets)


def on_two_hosts(rounds: int) -> Findings:
    cores = sorted(os.sched_getaffinity(0))
    wire = {"GLOO_SOCKET_IFNAME": "wire"}
    buckets = ["--bucket-bytes", str(512 << 10)]  # The usual size would hold this whole model.
    settings = {
        "Lockstep": ([*OURS, *buckets, "--overlap-parameters"], wire | PLAIN_OPERATORS),
        "Lockstep, only gradients overlapped": ([*OURS, *buckets], wire | PLAIN_OPERATORS),
        "Lockstep, no overlap": ([*OURS, *buckets, "--no-overlap"], wire | PLAIN_OPERATORS),
        "Lockstep, its own operators": ([*OURS, *buckets, "--overlap-parameters"], wire),
        "Python, tuned": ([*PEER, "--tuned", *buckets], wire | ALLOCATOR),
        "Python, tuned, smaller buckets": ([*PEER, "--tuned", "--bucket-bytes", str(256 << 10)], wire | ALLOCATOR),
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
        scores = hold_contest(contenders, rounds, "--model", "gpt", "--steps", 8, starts=STARTS)
    target = speed_target("`gpt` on two hosts", scores, 1.15)
    return findings_of("`gpt` on two hosts", scores, [target])
