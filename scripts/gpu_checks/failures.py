"""Jobs that must end, and say why."""

import re

from .machine import Machine, require


def _expect_failure(machine: Machine, ranks: int, case: str, *patterns: str) -> None:
    timeout = 2 if machine.simulated else 10
    output = machine.run(*machine.launcher(ranks), "gpu_scenario", "--case", case, "--timeout", timeout, fails=True)
    for pattern in ("looping", *patterns):
        require(re.search(pattern, output), f"{case} on {ranks} ranks did not say {pattern!r}")
    require("terminate called" not in output, f"{case} on {ranks} ranks ended in std::terminate")
    machine.say(f"{case} ended a job of {ranks}")


def two_nccl_ranks_on_one_gpu(machine: Machine) -> str:
    output = machine.run("lockstep", "launch", "-n", machine.gpus + 1, "gpu_scenario", "--case", "place", fails=True)
    require("would share one GPU" in output, "the error does not name the cause")
    return "refused"


def failures_end_the_job(machine: Machine) -> str:
    _expect_failure(machine, 2, "throw", "out of cheese")
    _expect_failure(machine, 2, "crash", "rank 1 died")
    _expect_failure(machine, 2, "freeze", "rank 1 stopped responding")
    _expect_failure(machine, 2, "other-size", "the ranks disagree")
    return "an exception, a crash, a freeze and a mismatch"


def gpu_faults_end_the_job(machine: Machine) -> str:
    assertion = "out of bounds" if machine.simulated else "device-side assert"
    _expect_failure(machine, 1, "bad-label", assertion)
    # The program's own next call may meet the fault first, or a collective.
    _expect_failure(machine, 2, "bad-label", r"\[rank 1\] error|failed on rank 1", assertion)
    _expect_failure(machine, 1, "stuck-gpu", "its GPU did not reach")
    _expect_failure(machine, 2, "stuck-gpu", "failed on rank 1", "its GPU did not reach")
    return "an assertion and a stall"
