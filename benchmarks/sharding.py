"""A GPT of 85 million parameters on 4 ranks, under each choice of sharding and under FSDP2."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contest import ALLOCATOR, BUILD, OURS, TEXT, Contender, summed_mebibytes, take_turns
from findings import Findings, Target, number, ratios, spread

RANKS = 4
LAUNCH = ["lockstep", "launch", "-n", str(RANKS)]
CHOICES = ("optimizer", "gradients", "parameters")
FSDP = [sys.executable, str(Path(__file__).with_name("fsdp_peer.py")), "--text", str(TEXT)]


def peak_mebibytes(*command: object) -> float:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    peak = 0.0
    with tempfile.TemporaryFile("w+") as output:
        job = subprocess.Popen([*LAUNCH, *map(str, command)], env=environment, stdout=output, stderr=output)
        while job.poll() is None:
            peak = max(peak, summed_mebibytes([job.pid]))
            time.sleep(0.02)
        if job.returncode != 0:
            output.seek(0)
            sys.exit(f"{command[0]} failed:\n{output.read()}")
    return peak


def peak_through_resume(name: str) -> float:
    """Of a run of 4 steps that saves every second one, and of one that resumes it."""
    with tempfile.TemporaryDirectory(prefix="checkpoints-", dir=BUILD) as folder:
        if name not in CHOICES:  # Our allocator settings trade memory for speed, so it does better without them.
            steps = ["--batch-size", RANKS, "--warm-up", 2, "--turns", 1, "--steps", 2]
            return max(peak_mebibytes(*FSDP, *steps, "--checkpoints", f"{folder}/state") for _ in range(2))
        text = Path(folder, "text")
        text.write_bytes(TEXT.read_bytes()[:3000])
        shape = ["--layers", 12, "--heads", 12, "--width", 768, "--context", 16, "--batch-size", RANKS]
        run = ["train_gpt", "--text", text, *shape, "--checkpoint-every", 2, "--shard", name, "--out", folder]
        return max(peak_mebibytes(*run, "--resume", "--max-iters", limit) for limit in (4, 8))


def beside_fsdp(rounds: int) -> Findings:
    contenders = [
        Contender(name, [*OURS, "--model", "deep", "--no-test", "--shard", name], {}, [LAUNCH], RANKS)
        for name in CHOICES
    ]
    contenders.append(Contender("FSDP2", FSDP, ALLOCATOR, [LAUNCH], RANKS))
    scores = take_turns(contenders, rounds, "--batch-size", RANKS, "--warm-up", 2, "--steps", 2)
    times = {name: score.of() for name, score in scores.items()}
    peaks = {name: peak_through_resume(name) for name in times}
    return Findings(
        [
            ["Sharding", "ms per step", "Peak MiB"],
            *([name, spread(times[name]), number(peaks[name])] for name in times),
        ],
        [
            Target("Sharded parameters: memory over 2,900 MiB", [peaks["parameters"] / 2900], most=1),
            Target("Sharded parameters: memory over FSDP2's", [peaks["parameters"] / peaks["FSDP2"]], most=1),
            Target("Sharded parameters: speed over FSDP2's", ratios(times["FSDP2"], times["parameters"]), least=1),
        ],
        times | {f"{name}, MiB": [peak] for name, peak in peaks.items()},
    )
