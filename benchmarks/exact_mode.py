"""What exact mode costs, and the losses of one run on three rank counts, with it and without."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import chart
from contest import BUILD, LONGEST_WAIT_SECONDS, OURS, RANKS, STARTS, TEXT, Contender, hold_contest
from findings import Findings, Target, ratios, spread
from steps import WORKLOADS

BATCH_SIZES = {"cnn": 128, "gpt": 16}


def losses_of(ranks: int, *flags: str) -> dict[int, float]:
    """By iteration."""
    model = ["--layers", "2", "--width", "64", "--context", "32", "--dropout", "0.1", "--lr", "0.01"]
    with tempfile.TemporaryDirectory() as out:
        run = ["--text", str(TEXT), "--max-iters", "400", "--sample", "0", "--log", "jsonl", "--out", out]
        command = ["lockstep", "launch", "-n", str(ranks), "train_gpt", *model, *run, *flags]
        subprocess.run(command, check=True, capture_output=True, timeout=LONGEST_WAIT_SECONDS)
        records = map(json.loads, next(Path(out).glob("jsonl/*.jsonl")).read_text().splitlines())
        return {record["step"]: record["value"] for record in records if record.get("name") == "training/loss"}


def smoothed(losses: dict[int, float]) -> dict[int, float]:
    """The mean of each 20 iterations, without the first, steep ones."""
    return {end: statistics.mean(losses[end - back] for back in range(20)) for end in range(40, len(losses) + 1, 20)}


def draw_losses() -> None:
    usual, exact = (
        {f"{ranks} rank{'s' * (ranks > 1)}": losses_of(ranks, *flags) for ranks in (1, 3, 8)}
        for flags in ([], ["--exact", "2"])
    )
    if any(losses != exact["1 rank"] for losses in exact.values()):
        sys.exit(f"The losses differ in exact mode: {exact}")
    panels = {"Loss, by default": usual, "Loss, with --exact 2": exact}
    curves = {title: {name: smoothed(losses) for name, losses in runs.items()} for title, runs in panels.items()}
    (BUILD / "exact.svg").write_text(chart.draw_curves(curves))


def beside_default(rounds: int) -> Findings:
    findings = Findings([["ms per step", "Default", "One piece for each rank", "Speed", "Four pieces", "Speed"]])
    for workload, batch in BATCH_SIZES.items():
        contenders = [Contender("default", OURS)]
        contenders += [Contender(str(each), [*OURS, "--exact", str(batch // RANKS // each)]) for each in (1, 4)]
        flags = ["--model", workload, "--steps", WORKLOADS[workload][0]]
        usual, one, four = (score.of() for score in hold_contest(contenders, rounds, *flags, starts=STARTS).values())
        cells = [usual, one, ratios(usual, one), four, ratios(usual, four)]
        findings.table.append([f"`{workload}`", *map(spread, cells)])
        findings.targets.append(Target(f"`{workload}`: exact mode's speed over the default's", cells[2], least=0.9))
    draw_losses()
    return findings
