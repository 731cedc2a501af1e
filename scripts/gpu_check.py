"""Runs the GPU tests and benchmarks, in three stages. It needs built programs and PyTorch, and no network."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from gpu_checks.machine import ROOT, Machine
from gpu_checks.runner import Runner
from gpu_checks.stages import STAGES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the checks whose names hold one of these")
    parser.add_argument("--stage", type=int, choices=STAGES, help="run only this one, which takes under 10 minutes")
    parser.add_argument(
        "--logs", type=Path, default=ROOT / "build/gpu-check-logs", help="the folder of logs and traces"
    )
    parser.add_argument("--programs", type=Path, default=ROOT / "bin", help="the folder of the built programs")
    parser.add_argument("--simulate", type=int, default=0, metavar="GPUS", help="rehearse on simulated GPUs")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="for each check, in place of its own")
    arguments = parser.parse_args()
    offered = {stage: checks for stage, checks in STAGES.items() if arguments.stage in (None, stage)}
    known = [check.name for checks in offered.values() for check in checks]
    for name in arguments.names:
        if not any(name in each for each in known):
            parser.error(f"no check matches {name!r}. There are: {', '.join(known)}")

    sys.path.insert(0, str(ROOT / "python"))
    arguments.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        machine = Machine(arguments.programs.resolve(), Path(scratch), arguments.logs.resolve(), arguments.simulate)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check was told to stop"))
        runner = Runner(machine, arguments.limit)
        for stage, checks in offered.items():
            if chosen := [check for check in checks if any(name in check.name for name in arguments.names or [""])]:
                runner.run_stage(stage, chosen)
        return 0 if runner.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
