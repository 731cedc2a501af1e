"""What a check may ask of the machine, and how it runs Lockstep's programs there."""

import multiprocessing
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]

# NCCL lets ranks share a GPU if it takes them for different hosts, which then talk over loopback.
AS_SEPARATE_HOSTS = ["sh", "-c", 'NCCL_HOSTID=host$RANK exec "$@"', "sh"]


class SkippedError(Exception):
    pass


class FailedError(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise FailedError(otherwise)


def _names_of_gpus() -> list[str]:
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


class Machine:
    def __init__(self, programs: Path, scratch: Path, logs: Path, simulated_gpus: int) -> None:
        self.programs = programs
        self.scratch = scratch
        self.logs = logs
        self.simulated = simulated_gpus > 0
        self.is_packed = programs.parent == ROOT
        # Checks are forked from this process, which must therefore not start CUDA.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            self.gpu_names = ["simulated"] * simulated_gpus or pool.apply(_names_of_gpus)
        self.gpus = len(self.gpu_names)

        # Where Python computes. The simulated GPU exists only in Lockstep's programs.
        self.device = torch.device("cpu" if self.simulated else "cuda")

        # Shows a line while the check goes on. The runner replaces it.
        self.say: Callable[[str], None] = print

        self.environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "NCCL_SOCKET_IFNAME": "lo"}
        if self.simulated:
            self.environment["SIMULATED_GPUS"] = str(simulated_gpus)
        if self.is_packed:
            self.environment["LOCKSTEP_FIXTURES"] = str(ROOT / "fixtures")
            packages = Path(torch.__file__).parent.parent
            own = self.environment["PEER_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
            folders = [packages / "torch/lib", *packages.glob("nvidia/*/lib"), ROOT / "lib", own]
            self.environment["LD_LIBRARY_PATH"] = ":".join(str(folder) for folder in folders if folder)

    def run(self, *command: object, fails: bool = False) -> str:
        """Returns its output, each line of which goes to the check's log as it comes."""
        words = [str(word) for word in command]
        print("$", shlex.join(words), flush=True)
        lines = []
        with subprocess.Popen(
            words, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as process:
            for line in process.stdout or ():
                lines.append(line)
                sys.stdout.write(line)
                sys.stdout.flush()
        require((process.returncode != 0) == fails, f"{shlex.join(words)} ended with {process.returncode}")
        return "".join(lines)

    def launcher(self, ranks: int) -> list[object]:
        """With too few GPUs, the ranks share them as separate hosts."""
        return ["lockstep", "launch", "-n", ranks, *(AS_SEPARATE_HOSTS if ranks > self.gpus else [])]

    def need(self, gpus: int) -> None:
        if self.gpus < gpus:
            raise SkippedError("there is no GPU" if self.gpus == 0 else f"it needs {gpus} GPUs")
