"""Measures Lockstep beside its peers, and prints the figures and the targets. See docs/performance.md."""

import argparse
import dataclasses
import json
from collections.abc import Callable
from functools import partial

import chart
import collectives
import costs
import exact_mode
import exported_models
import nodes
import sharding
import steps
from contest import BUILD, describe_machine, progress
from findings import Findings, markdown
from namespaces import NoNamespacesError
from projection import project

PARTS: dict[str, Callable[[int], Findings]] = {
    **{workload: partial(steps.on_one_machine, workload) for workload in steps.WORKLOADS},
    **{name: partial(exported_models.on_two_ranks, name) for name in exported_models.ON_TWO_RANKS},
    "photos": exported_models.on_photos,
    "eager": exported_models.beside_eager,
    "all-reduce": collectives.all_reduce,
    "exact": exact_mode.beside_default,
    "busy": steps.beside_a_busy_process,
    "hosts": steps.on_two_hosts,
    "nodes": nodes.count_traffic,
    "start": costs.start,
    "memory": costs.memory,
    "sharding": sharding.beside_fsdp,
    "checkpoint": costs.checkpoint,
    "growth": costs.growth,
}
CHARTED = (*exported_models.ON_TWO_RANKS, "photos", *steps.WORKLOADS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all, by default")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):  # Before Python 3.12, `choices` refuses an empty list.
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}")

    results: dict[str, Findings] = {}
    report = BUILD / "benchmarks.json"

    def record(part: str, findings: Findings) -> None:
        results[part] = findings
        print(f"\n{markdown(findings.table)}\n", flush=True)
        parts = {name: dataclasses.asdict(each) for name, each in results.items()}
        report.write_text(json.dumps({"machine": describe_machine(), "parts": parts}, indent=2) + "\n")

    for part in arguments.parts or PARTS:
        progress(f"Measuring {part}")
        try:
            record(part, PARTS[part](arguments.rounds))
        except NoNamespacesError as error:
            progress(f"Skipped {part}: {error}")

    if workloads := {name: results[name] for name in CHARTED if name in results}:
        (BUILD / "benchmarks.svg").write_text(chart.draw(workloads))
    if "all-reduce" in results and "nodes" in results:
        projected = {name: results[name] for name in (*steps.WORKLOADS, "resnet18") if name in results}
        record("projection", project(projected, results["all-reduce"], results["nodes"]))
    targets = [target.row() for findings in results.values() for target in findings.targets]
    print(markdown([["Ratio", "Median (range)", "Target", ""], *targets]))
    print(f"\nOn {describe_machine()}. Every round is in {report}")


if __name__ == "__main__":
    main()
