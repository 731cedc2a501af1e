"""The GoogleTest suites of gpu_tests, on each back end."""

import re
import shutil
from xml.etree import ElementTree

from .machine import Machine, SkippedError, require

SHARDING = "RanksSharding.*"
SHARDED_CHECKPOINTS = "RanksShardedCheckpoints.*"
PEAKS = "GpuMemory.*"


def _run_suites(machine: Machine, launcher: list[object], backend: str, tests: str = "*", *flags: object) -> str:
    output = machine.run(
        *launcher, "gpu_tests", f"--gtest_filter={tests}", "--device", "cuda", "--backend", backend, *flags
    )
    counts = dict(re.findall(r"^\[ +(PASSED|SKIPPED) +\] (\d+) test", output, re.MULTILINE))
    require(int(counts.get("PASSED", 0)) > 0, "no test ran")
    return f"{counts['PASSED']} tests, and {counts.get('SKIPPED', 0)} that do not apply"


def _over_nccl(machine: Machine, tests: str, *flags: object, sharers: int = 3) -> str:
    """On a GPU each if there are several. Ranks that share one take turns on it in each collective, which is slow."""
    ranks = min(machine.gpus, 4) if machine.gpus > 1 else sharers
    return f"{_run_suites(machine, machine.launcher(ranks), 'nccl', tests, *flags)}, on {ranks} ranks"


def suite_on_one_rank(machine: Machine) -> str:
    return _run_suites(machine, [], "nccl")


def nccl_collectives(machine: Machine) -> str:
    return _run_suites(machine, machine.launcher(2), "nccl", "GpuCollectives.*")


def suite_over_nccl(machine: Machine) -> str:
    timers = ["GpuTimers.*"] if machine.gpus == 1 else []  # The ranks take turns on it.
    return _over_nccl(machine, "-" + ":".join([SHARDING, SHARDED_CHECKPOINTS, PEAKS, *timers]))


def sharding_over_nccl(machine: Machine) -> str:
    return _over_nccl(machine, SHARDING, sharers=2)


def sharded_checkpoints_over_nccl(machine: Machine) -> str:
    return _over_nccl(machine, SHARDED_CHECKPOINTS, sharers=2)


def exact_mode(machine: Machine) -> str:
    return _over_nccl(machine, "Exact.*", "--exact", 3, sharers=2)


def peak_of_sharding(machine: Machine) -> str:
    """Each rank writes its figures to a file of its own."""
    with_report = ["sh", "-c", 'GTEST_OUTPUT="xml:$0.$RANK.xml" exec "$@"', machine.scratch / "peaks"]
    _run_suites(machine, [*machine.launcher(2), *with_report], "nccl", PEAKS)
    peaks = ElementTree.parse(machine.scratch / "peaks.0.xml").iter("property")
    return "in buckets, of a model of 32: " + ", ".join(
        f"{peak.attrib['name']} {float(peak.attrib['value']):.1f}" for peak in peaks
    )


def suite_over_gloo(machine: Machine) -> str:
    return _run_suites(machine, ["lockstep", "launch", "-n", 2], "gloo")


def under_mpirun(machine: Machine) -> str:
    if machine.is_packed or not shutil.which("mpirun"):
        raise SkippedError("the MPI that the programs were built with is not here")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np"]
    machine.say(f"nccl: {_run_suites(machine, [*mpirun, min(machine.gpus, 2)], 'nccl')}")
    return f"mpi: {_run_suites(machine, [*mpirun, 2], 'mpi')}"
