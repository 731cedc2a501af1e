"""Sends signals to jobs at seeded moments, from their start-up to their exit. `./run faults [COUNT]` runs it.

A fault holds if the job ends by its deadline, names the rank, leaves no process, and resumes to the same bits.
Then an elastic job loses and gains nodes at random.
"""

import argparse
import contextlib
import itertools
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from elastic_campaign import run_elastic_campaign

from jobs import MPIRUN, Job, launch, name_of, succeed
from namespaces import NoNamespacesError

RANKS = 2
TIMEOUT = 3
DEADLINE = TIMEOUT + 15
LAUNCHERS = {"lockstep launch": launch(RANKS), "mpirun": [*MPIRUN, "--bind-to", "none", "-np", RANKS]}
KINDS = [
    ("rank", signal.SIGKILL),
    ("rank", signal.SIGSTOP),
    ("launcher", signal.SIGKILL),
    ("launcher", signal.SIGTERM),
]
SHARDINGS = ["optimizer", "gradients", "parameters"]

# Start-up and exit are short, so each phase gets its share of faults. One begins when the output matches its pattern.
PHASES = {"start-up": "", "training": "from iteration", "exit": "has finished"}

# The words in which a rank or a launcher names the one at fault.
BLAMES = [
    r"{} (died|stopped responding|was killed|is frozen|with PID|of \d+ did not join)",
    r"(ending|connection to|reach) {}",
    r"{}\] warning: this rank was frozen",
]


@dataclass
class Fault:
    launcher: str
    target: str
    signal: signal.Signals
    rank: int
    phase: str
    fraction: float
    sharding: str = "optimizer"

    @classmethod
    def draw(cls, seed, number):
        chance = random.Random(f"{seed} {number}")
        launcher = list(LAUNCHERS)[number // len(KINDS) % len(LAUNCHERS)]
        phase = chance.choices(list(PHASES), [3, 5, 2])[0]
        return cls(
            launcher,
            *KINDS[number % len(KINDS)],
            chance.randrange(RANKS),
            phase,
            chance.random(),
            SHARDINGS[number % len(SHARDINGS)],
        )

    def __str__(self):
        victim = f"rank {self.rank} under" if self.target == "rank" else "the launcher,"
        moment = f"{self.fraction:.0%} into {self.phase}"
        return f"{self.signal.name} of {victim} {self.launcher}, {moment}, with sharded {self.sharding}"


def command(launcher, sharding, out):
    """Each rank has much to write, so that many faults strike in a save."""
    flags = ["--epochs", 5, "--pause", 0.01, "--ballast", 1 << 20, "--timeout", TIMEOUT, "--resume"]
    return [*LAUNCHERS[launcher], "resumable", "--out", out, *flags, "--per-rank", "--shard", sharding]


def result_in(out):
    return (out / "model.safetensors").read_bytes(), (out / "accuracy.txt").read_text()


def rehearse(launcher, sharding, out):
    """The length of each phase of an undisturbed job."""
    with Job(command(launcher, sharding, out)) as job:
        moments = [job.wait_for(pattern) and time.monotonic() for pattern in PHASES.values()]
        job.process.wait(60)
        moments.append(time.monotonic())
        assert job.finish().status == 0, job.output
    return {phase: moments[index + 1] - moments[index] for index, phase in enumerate(PHASES)}


def process_of(job, rank):
    marks = {f"RANK={rank}".encode(), f"OMPI_COMM_WORLD_RANK={rank}".encode()}
    for process in job.processes():
        with contextlib.suppress(OSError):
            if name_of(process) == "resumable" and marks & set(
                Path(f"/proc/{process}/environ").read_bytes().split(b"\0")
            ):
                return process
    return None


def strike(job, fault):
    """Returns false if the victim has already ended."""
    while job.process.poll() is None:
        if victim := job.process.pid if fault.target == "launcher" else process_of(job, fault.rank):
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim, fault.signal)
                return True
        time.sleep(0.001)
    return False


def try_fault(fault, lengths, expected, out):
    """Raises unless the fault holds. Returns false if it came too late to touch the job."""
    with Job(command(fault.launcher, fault.sharding, out)) as job:
        job.wait_for(PHASES[fault.phase])
        time.sleep(fault.fraction * lengths[fault.phase])
        has_struck = strike(job, fault)
        job.finish(DEADLINE)
    # The job is short, so ranks that trained on would end by the deadline too.
    work_left = {"start-up": 1, "training": 1 - fault.fraction, "exit": 0}[fault.phase] * lengths["training"]
    if work_left > max(1, lengths["training"] / 2):
        assert job.status != 0, f"it ended with 0:\n{job.output}"
        assert not (out / "model.safetensors").exists(), f"the ranks trained on to the end:\n{job.output}"
    if job.status == 0:
        assert result_in(out) == expected, f"it ended with 0, and without its result:\n{job.output}"
    if fault.target == "rank" and job.status == 0 and "frozen" not in job.output:
        has_struck = False
    elif fault.target == "rank":
        assert has_struck, job.output
        assert any(re.search(blame.format(f"rank {fault.rank}"), job.output) for blame in BLAMES), (
            f"the rank is not named:\n{job.output}"
        )
    resumed = succeed(command(fault.launcher, fault.sharding, out), timeout=60)
    assert "damaged" not in resumed.output, resumed.output
    assert result_in(out) == expected, "the resumed run has other bits"
    return has_struck


def run_campaign(numbers, seed):
    """Prints each fault, and returns how many held."""
    held = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        rehearse("lockstep launch", SHARDINGS[0], Path(scratch, "cold"))
        kinds = list(itertools.product(LAUNCHERS, SHARDINGS))
        lengths = {kind: rehearse(*kind, Path(scratch, *kind)) for kind in kinds}
        expected = {sharding: result_in(Path(scratch, "lockstep launch", sharding)) for sharding in SHARDINGS}
    for number in numbers:
        fault = Fault.draw(seed, number)
        try:
            while True:
                with tempfile.TemporaryDirectory() as out:
                    if try_fault(fault, lengths[fault.launcher, fault.sharding], expected[fault.sharding], Path(out)):
                        break
                assert fault.fraction > 0.001, "the job always ends before it"
                fault.fraction /= 2
            held[fault.phase] += 1
            print(f"{number:>4} held    {fault}", flush=True)
        except (AssertionError, OSError) as reason:
            print(f"{number:>4} FAILED  {fault}: {reason}", flush=True)
    by_phase = ", ".join(f"{held[phase]} in {phase}" for phase in PHASES)
    print(f"{held.total()} of {len(numbers)} faults held: {by_phase}")
    return held.total()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="./run faults", description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first fault, to try one again")
    parser.add_argument("--events", type=int, default=20, help="changes of the elastic job's nodes")
    arguments = parser.parse_args()
    if min(arguments.count, arguments.events) < 0 or arguments.count + arguments.events == 0:
        parser.error("count or --events must be 1 or more, and neither negative")
    numbers = range(arguments.first, arguments.first + arguments.count)
    held = run_campaign(numbers, arguments.seed) if numbers else 0
    try:
        if arguments.events:
            run_elastic_campaign(arguments.events, arguments.seed)
    except NoNamespacesError as error:
        print(f"Skipped the elastic job: {error}")
    sys.exit(held != arguments.count)
