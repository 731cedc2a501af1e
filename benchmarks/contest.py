"""Keeps several training jobs alive and lets them run in turns, so that a machine's drift touches them all alike."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

RANKS = 2
STARTS = 3  # A process can be slow or quick for all its life.
LONGEST_WAIT_SECONDS = 900

BUILD = Path(__file__).resolve().parent.parent / "build"

# Any text serves, and every Python has this one: its manual's help topics, of about half a megabyte.
TEXT = Path(os.__file__).parent / "pydoc_data" / "topics.py"

LAUNCH = ["lockstep", "launch", "-n", str(RANKS)]
OURS = ["bench_training", "--text", str(TEXT)]
PEER = [sys.executable, str(Path(__file__).with_name("peer.py")), "--text", str(TEXT)]

# What Lockstep gives itself.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # Only for models with tensors of 32 MiB, since it slows the others.

# Contenders start from the same weights but shuffle differently, so their test losses differ by chance.
LOSS_TOLERANCE = 0.1

Report = dict[str, float]
Item = TypeVar("Item")


def processor() -> dict[str, str]:
    return dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))


def widest_vectors() -> str:
    return next((name for name in ("avx512f", "avx2") if name in processor().get("flags", "").split()), "no avx2")


def describe_machine() -> str:
    model = f"{processor().get('model name')} (family {processor().get('cpu family')}, {widest_vectors()})"
    return f"{len(os.sched_getaffinity(0))} cores of {model}, LibTorch {version('torch')}"


def progress(text: str) -> None:
    print(f"==> {text}", file=sys.stderr, flush=True)


@dataclass
class Contender:
    name: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)

    # What goes before the command on each host.
    launchers: Sequence[list[str]] = (LAUNCH,)
    ranks: int = RANKS


class Job:
    """A contender's processes. Each rank runs a turn for each byte on its pipe, and rank 0 reports it."""

    def __init__(self, contender: Contender, flags: list[str], folder: Path) -> None:
        self.name = contender.name
        self.errors = folder / "errors"
        self.pipes = []
        for rank in range(contender.ranks):
            os.mkfifo(folder / str(rank))
            self.pipes.append(os.open(folder / str(rank), os.O_RDWR))
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | contender.variables
        command = [*contender.command, *flags, "--pipes", str(folder)]
        with self.errors.open("a") as errors:
            self.processes = [
                subprocess.Popen(
                    [*launcher, *command],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                )
                for launcher in contender.launchers
            ]

    def report(self) -> Report:
        assert self.processes[0].stdout
        alarm = threading.Timer(LONGEST_WAIT_SECONDS, self.stop)
        alarm.start()
        try:
            line = self.processes[0].stdout.readline()
        finally:
            alarm.cancel()
        if not line:
            sys.exit(f"{self.name} failed:\n{self.errors.read_text()}")
        report: Report = json.loads(line)
        return report

    def take_turn(self) -> Report:
        for pipe in self.pipes:
            os.write(pipe, b".")
        return self.report()

    def finish(self) -> Report:
        report = self.take_turn()
        if any(process.wait(LONGEST_WAIT_SECONDS) != 0 for process in self.processes):
            sys.exit(f"{self.name} failed:\n{self.errors.read_text()}")
        return report

    def stop(self) -> None:
        while self.pipes:
            os.close(self.pipes.pop())
        for process in self.processes:
            process.send_signal(signal.SIGTERM)
        for process in self.processes:
            process.wait()

    def mebibytes(self) -> float:
        return summed_mebibytes([process.pid for process in self.processes])


def summed_mebibytes(launchers: list[int]) -> float:
    """The proportional set size of these processes and their descendants, in which shared pages count once."""
    total = 0
    waiting = list(launchers)
    while waiting:
        folder = Path("/proc", str(waiting.pop()))
        with contextlib.suppress(OSError):
            total += sum(map(int, re.findall(r"^Pss: +(\d+)", (folder / "smaps_rollup").read_text(), re.MULTILINE)))
            waiting += [int(child) for file in folder.glob("task/*/children") for child in file.read_text().split()]
    return total / 1024


@contextlib.contextmanager
def started(contender: Contender, *flags: object) -> Iterator[Job]:
    """The job's first report comes when it has warmed up."""
    with tempfile.TemporaryDirectory(prefix="lockstep-bench-") as folder:
        job = Job(contender, [str(flag) for flag in flags], Path(folder))
        try:
            yield job
        finally:
            job.stop()


@dataclass
class Score:
    turns: list[Report] = field(default_factory=list)
    end: Report = field(default_factory=dict)

    def of(self, figure: str = "ms_per_step") -> list[float]:
        return [report[figure] for report in self.turns]


def in_turns(items: Sequence[Item], rounds: int) -> Iterator[Item]:
    for number in range(rounds):
        yield from items if number % 2 == 0 else reversed(items)


def take_turns(
    contenders: list[Contender], rounds: int, *flags: object, settle: Callable[[Job], Report] = lambda _job: {}
) -> dict[str, Score]:
    """`settle` is called whenever a job has paused, and adds to its report."""
    scores = {contender.name: Score() for contender in contenders}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool, contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(started(contender, *flags, "--turns", rounds)) for contender in contenders]
        for job in jobs:
            job.report()
            settle(job)
        for job in in_turns(jobs, rounds):
            scores[job.name].turns.append(job.take_turn() | settle(job))
        for job, end in zip(jobs, pool.map(Job.finish, jobs), strict=True):
            scores[job.name].end = end
    return scores


def check_losses(scores: dict[str, Score]) -> None:
    losses = {name: score.end["test_loss"] for name, score in scores.items() if "test_loss" in score.end}
    if not all(abs(one - other) <= LOSS_TOLERANCE for one in losses.values() for other in losses.values()):
        sys.exit(f"The test losses differ by more than {LOSS_TOLERANCE}, so the times do not compare: {losses}")


def hold_contest(
    contenders: list[Contender],
    rounds: int,
    *flags: object,
    starts: int = 1,
    settle: Callable[[Job], Report] = lambda _job: {},
) -> dict[str, Score]:
    """Turns on one workload, which all must learn equally well. They take `rounds` after each of their `starts`."""
    scores = {contender.name: Score() for contender in contenders}
    for _ in range(starts):
        for name, score in take_turns(contenders, rounds, *flags, settle=settle).items():
            scores[name] = Score(scores[name].turns + score.turns, score.end)
        check_losses(scores)
    return scores
