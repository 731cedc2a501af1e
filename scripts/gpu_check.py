"""Runs every GPU test and the GPU benchmarks. It needs built programs and PyTorch, and no network. See docs/gpu.md."""

import argparse
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT = 600

# NCCL lets ranks share a GPU if it takes them for different hosts, which then talk over loopback.
AS_SEPARATE_HOSTS = ["sh", "-c", 'NCCL_HOSTID=host$RANK exec "$@"', "sh"]


class SkippedError(Exception):
    pass


class FailedError(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise FailedError(otherwise)


def write_stand_in_data(folder: Path) -> Path:
    """Images of Fashion-MNIST's shape: a pattern for each class, under noise."""
    folder.mkdir()
    generator = torch.Generator().manual_seed(0)
    patterns = torch.randint(0, 64, (10, 28, 28), generator=generator)
    for part, count in (("train", 60_000), ("t10k", 10_000)):
        labels = torch.randint(0, 10, (count,), generator=generator)
        images = patterns[labels] + torch.randint(0, 128, (count, 28, 28), generator=generator)
        for kind, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{values.dim()}I", 0, 8, values.dim(), *values.shape)
            (folder / f"{part}-{kind}-ubyte").write_bytes(header + bytes(values.flatten().tolist()))
    return folder


def read_weights(path: Path) -> torch.Tensor:
    """All the values of a safetensors file of float32 tensors."""
    contents = bytearray(path.read_bytes())
    return torch.frombuffer(contents, dtype=torch.float32, offset=8 + int.from_bytes(contents[:8], "little"))


class Machine:
    def __init__(self, programs: Path, scratch: Path, simulated_gpus: int) -> None:
        self.scratch = scratch
        self.simulated = simulated_gpus > 0
        self.gpus = simulated_gpus or torch.cuda.device_count()
        self.is_packed = programs.parent == ROOT
        self.environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "NCCL_SOCKET_IFNAME": "lo"}
        if self.simulated:
            self.environment["SIMULATED_GPUS"] = str(simulated_gpus)
        if self.gpus > 0 and "FASHION_MNIST_DIR" not in self.environment:
            print("FASHION_MNIST_DIR is not set, so made-up images stand in")
            self.environment["FASHION_MNIST_DIR"] = str(write_stand_in_data(scratch / "data"))
        if self.is_packed:
            self.environment["LOCKSTEP_FIXTURES"] = str(ROOT / "fixtures")
            packages = Path(torch.__file__).parent.parent
            own = self.environment["PEER_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
            folders = [packages / "torch/lib", *packages.glob("nvidia/*/lib"), ROOT / "lib", own]
            self.environment["LD_LIBRARY_PATH"] = ":".join(str(folder) for folder in folders if folder)

    def run(self, *command: object, fails: bool = False) -> str:
        # The launcher ends its ranks when it is told to stop, and kills those that do not.
        words = ["timeout", "--kill-after=30", str(TIMEOUT), *map(str, command)]
        result = subprocess.run(words, env=self.environment, capture_output=True, text=True, check=False)
        output = result.stderr + result.stdout
        require(result.returncode not in (124, 137) or "killed by signal" in output, f"it timed out:\n{output}")
        require((result.returncode != 0) == fails, f"{' '.join(words)} ended with {result.returncode}:\n{output}")
        return output

    def launch(self, ranks: int, *command: object, fails: bool = False) -> str:
        return self.run("lockstep", "launch", "-n", ranks, *command, fails=fails)

    def need(self, gpus: int) -> None:
        if self.gpus < gpus:
            raise SkippedError("there is no GPU" if self.gpus == 0 else f"it needs {gpus} GPUs")

    def need_real(self) -> None:
        if self.simulated:
            raise SkippedError("the GPUs are simulated")

    def train(self, ranks: int, out: str, *flags: object) -> Path:
        program = "simulated_train_images" if self.simulated else "train_images"
        self.launch(ranks, program, "--out", self.scratch / out, *flags)
        return self.scratch / out


def suites(machine: Machine, launcher: list[object], backend: str, *flags: str) -> str:
    output = machine.run(*launcher, "gpu_tests", "--gtest_brief=1", "--device", "cuda", "--backend", backend, *flags)
    counts = dict(re.findall(r"^\[ +(PASSED|SKIPPED) +\] (\d+) test", output, re.MULTILINE))
    require(int(counts.get("PASSED", 0)) > 0, f"no test ran:\n{output}")
    return f"{counts['PASSED']} tests, and {counts.get('SKIPPED', 0)} that do not apply"


def nccl_on_one_rank(machine: Machine) -> str:
    return suites(machine, [], "nccl")


def nccl_on_several_gpus(machine: Machine) -> str:
    machine.need(2)
    return suites(machine, ["lockstep", "launch", "-n", min(machine.gpus, 4)], "nccl")


def nccl_on_ranks_that_share_a_gpu(machine: Machine) -> str:
    machine.need_real()
    return suites(machine, ["lockstep", "launch", "-n", 3, *AS_SEPARATE_HOSTS], "nccl", "--gtest_filter=-GpuTimers*")


def gloo_on_two_ranks(machine: Machine) -> str:
    return suites(machine, ["lockstep", "launch", "-n", 2], "gloo")


def exact_mode_has_one_ranks_bits(machine: Machine) -> str:
    launcher: list[object] = ["lockstep", "launch", "-n", 3]
    if machine.simulated:
        return suites(machine, launcher, "gloo", "--gtest_filter=Exact.*", "--exact", "3")
    return suites(machine, [*launcher, *AS_SEPARATE_HOSTS], "nccl", "--gtest_filter=Exact.*", "--exact", "3")


def under_mpirun(machine: Machine) -> str:
    if machine.is_packed or not shutil.which("mpirun"):
        raise SkippedError("the MPI that the programs were built with is not here")
    mpirun: list[object] = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np"]
    return (
        f"nccl: {suites(machine, [*mpirun, min(machine.gpus, 2)], 'nccl')}. mpi: {suites(machine, [*mpirun, 2], 'mpi')}"
    )


def two_nccl_ranks_on_one_gpu(machine: Machine) -> str:
    output = machine.launch(machine.gpus + 1, "gpu_scenario", "--case", "place", fails=True)
    require("would share one GPU" in output, output)
    return "refused"


def expect_failure(machine: Machine, ranks: int, case: str, *messages: str) -> None:
    hosts = AS_SEPARATE_HOSTS if ranks > machine.gpus else []
    timeout = 2 if machine.simulated else 10
    output = machine.launch(ranks, *hosts, "gpu_scenario", "--case", case, "--timeout", timeout, fails=True)
    require(all(text in output for text in ("looping", *messages)) and "terminate called" not in output, output)


def failures_end_the_job(machine: Machine) -> str:
    if machine.simulated:
        machine.need(2)
    cases = {
        "throw": "out of cheese",
        "crash": "rank 1 died",
        "freeze": "rank 1 stopped responding",
        "other-size": "the ranks disagree",
    }
    for case, message in cases.items():
        expect_failure(machine, 2, case, message)
    return ", ".join(cases)


def gpu_faults_end_the_job(machine: Machine) -> str:
    machine.need_real()
    expect_failure(machine, 1, "bad-label", "device-side assert")
    expect_failure(machine, 2, "bad-label", "failed on rank 1", "device-side assert")
    expect_failure(machine, 1, "stuck-gpu", "its GPU did not reach")
    expect_failure(machine, 2, "stuck-gpu", "failed on rank 1", "its GPU did not reach")
    return "an assertion and a stall, on 1 and 2 ranks"


def the_example_matches_the_cpu(machine: Machine) -> str:
    flags = ["--model", "mlp", "--optimizer", "sgd", "--resume", "--max-iters"]
    expected = read_weights(machine.train(1, "cpu", *flags, 6, "--device", "cpu") / "model.safetensors")
    machine.train(2, "gpu", *flags, 3, "--device", "cuda", "--backend", "gloo")
    actual = read_weights(machine.train(machine.gpus, "gpu", *flags, 6, "--backend", "nccl") / "model.safetensors")
    difference = (actual - expected).abs().max().item()
    require(difference <= 1e-4, f"the weights differ by {difference}")
    return f"the weights differ by {difference:.1e} after a resume"


def each_precision_learns(machine: Machine) -> str:
    machine.need_real()
    accuracies = {}
    for precision in ("fp32", "bf16", "fp16"):
        out = machine.train(machine.gpus, precision, "--epochs", 1, "--precision", precision, "--backend", "nccl")
        accuracies[precision] = json.loads((out / "summary.json").read_text())["test_accuracy"]
    require(min(accuracies.values()) > 0.83, str(accuracies))
    return f"test accuracy {accuracies}"


def upload_bandwidth(machine: Machine) -> str:
    out = machine.train(
        machine.gpus, "dataflow", "--benchmark-dataflow", 20, "--batch-size", 15_000, "--device", "cuda"
    )
    own = json.loads((out / "dataflow.json").read_text())["ranks"][0]
    megabytes = own["bytes_per_second"] / own["batches_per_second"] / 1e6
    pinned, pageable = (megabytes / own[key]["median"] for key in ("upload_ms", "pageable_upload_ms"))
    return f"{megabytes:.0f} MB at {pinned:.1f} GB/s pinned, {pageable:.1f} GB/s pageable"


def steps_beside_python(machine: Machine) -> str:
    machine.need_real()
    return "\n" + machine.run(sys.executable, ROOT / "benchmarks/gpu.py", "--gpus", machine.gpus)


CHECKS: list[Callable[[Machine], str]] = [
    nccl_on_one_rank,
    nccl_on_several_gpus,
    nccl_on_ranks_that_share_a_gpu,
    gloo_on_two_ranks,
    exact_mode_has_one_ranks_bits,
    under_mpirun,
    two_nccl_ranks_on_one_gpu,
    failures_end_the_job,
    gpu_faults_end_the_job,
    the_example_matches_the_cpu,
    each_precision_learns,
    upload_bandwidth,
    steps_beside_python,
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the checks whose names hold one of these")
    parser.add_argument("--programs", type=Path, default=ROOT / "bin", help="the folder of the built programs")
    parser.add_argument("--simulate", type=int, default=0, metavar="GPUS", help="rehearse on simulated GPUs")
    arguments = parser.parse_args()
    chosen = [
        check for check in CHECKS if not arguments.names or any(name in check.__name__ for name in arguments.names)
    ]
    if not chosen:
        parser.error(f"no check matches. There are: {', '.join(check.__name__ for check in CHECKS)}")

    counts = {"passed": 0, "skipped": 0, "FAILED": 0}
    with tempfile.TemporaryDirectory() as scratch:
        machine = Machine(arguments.programs.resolve(), Path(scratch), arguments.simulate)
        kind = "simulated" if machine.simulated else torch.cuda.get_device_name() if machine.gpus else "none"
        print(f"PyTorch {torch.__version__}; GPUs: {machine.gpus} ({kind})", flush=True)
        for check in chosen:
            try:
                machine.need(1)
                outcome, note = "passed", check(machine)
            except SkippedError as reason:
                outcome, note = "skipped", str(reason)
            except FailedError as reason:
                outcome, note = "FAILED", str(reason)
            counts[outcome] += 1
            print(f"{outcome:<8} {check.__name__}: {note}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count))
    return 1 if counts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
