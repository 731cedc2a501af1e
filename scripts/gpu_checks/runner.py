"""Runs each check in a process group of its own, with a log and a time limit."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from .machine import FailedError, Machine, SkippedError

# A stage starts no check that could take it past this, which leaves time to end one that hangs.
STAGE_SECONDS = 570
SECONDS_TO_END = 10
LINES_OF_A_FAILED_LOG = 25


@dataclass(frozen=True)
class Check:
    name: str
    seconds: float

    # Returns what it found, or raises FailedError or SkippedError.
    run: Callable[[Machine], str]


def _run_in_child(check: Check, machine: Machine, log: Path, parent: Connection) -> None:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    machine.say = lambda text: parent.send((None, text))
    try:
        result = "passed", check.run(machine)
    except SkippedError as reason:
        result = "skipped", str(reason)
    except FailedError as reason:
        result = "FAILED", str(reason)
    except Exception as error:
        traceback.print_exc()
        result = "FAILED", f"it raised {type(error).__name__}"
    sys.stdout.flush()
    parent.send(result)


def _end_group(leader: BaseProcess) -> None:
    """A launcher ends its ranks when it is told to stop, and kills those that do not."""
    assert leader.pid
    deadline = time.monotonic() + SECONDS_TO_END
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            leader.join(0)
            os.killpg(leader.pid, 0)
            time.sleep(0.02)
        os.killpg(leader.pid, signal.SIGKILL)
    leader.kill()


class Runner:
    def __init__(self, machine: Machine, limit: float | None) -> None:
        self.machine = machine
        self.limit = limit
        self.counts = Counter(dict.fromkeys(["passed", "skipped", "FAILED", "left"], 0))
        self._show(f"PyTorch {torch.__version__}. GPUs: {', '.join(machine.gpu_names) or 'none'}. Logs: {machine.logs}")

    def run_stage(self, stage: int, checks: list[Check]) -> None:
        self._show(f"Stage {stage}")
        start = time.monotonic()
        for place, check in enumerate(checks):
            limit = self.limit or check.seconds
            if place > 0 and time.monotonic() - start + limit > STAGE_SECONDS:
                self.counts["left"] += len(checks) - place
                rest = " ".join(each.name for each in checks[place:])
                return self._show(f"The stage is out of time. Run the rest with: --stage {stage} {rest}")
            self._run(check, limit)

    def finish(self) -> bool:
        """Whether all went well."""
        self._show(", ".join(f"{count} {outcome}" for outcome, count in self.counts.items() if count))
        return not (self.counts["FAILED"] or self.counts["left"])

    def _run(self, check: Check, limit: float) -> None:
        log = self.machine.logs / f"{check.name}.log"
        start = time.monotonic()
        outcome, note = self._outcome_of(check, limit, log) if self.machine.gpus else ("skipped", "there is no GPU")
        self.counts[outcome] += 1
        self._show(f"{outcome:<8} {check.name} ({time.monotonic() - start:.0f} s): {note}")
        if outcome == "FAILED" and log.exists():
            for line in log.read_text(errors="replace").splitlines()[-LINES_OF_A_FAILED_LOG:]:
                self._show(f"{'':<8} | {line[:200]}")

    def _outcome_of(self, check: Check, limit: float, log: Path) -> tuple[str, str]:
        self._show(f"running  {check.name}, for at most {limit:g} s")
        deadline = time.monotonic() + limit
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_run_in_child, args=(check, self.machine, log, sender))
        child.start()
        sender.close()
        try:
            while receiver.poll(max(deadline - time.monotonic(), 0)):
                outcome, text = receiver.recv()
                if outcome:
                    return outcome, text
                self._show(f"{'':<8} {text}")
            return "FAILED", f"it did not end within {limit:g} s"
        except EOFError:
            child.join(SECONDS_TO_END)
            return "FAILED", f"its Python process ended with {child.exitcode}"
        finally:
            _end_group(child)

    def _show(self, line: str) -> None:
        print(line, flush=True)
        with (self.machine.logs / "results.txt").open("a") as results:
            print(line, file=results)
