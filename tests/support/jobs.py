"""Starts jobs for tests, and sees to it that nothing of them is left."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe"]

ON_NODES = Path(__file__).with_name("on_nodes.sh")

# The ways in which ranks can talk, each with its launcher. "nodes" are two of unequal sizes.
TRANSPORTS = ["gloo", "mpi", "shared-memory", "gloo-rank-ordered", "mpi-rank-ordered", "gloo-nodes", "mpi-nodes"]

CPUS = [Path(f"/sys/devices/system/cpu/cpu{cpu}") for cpu in os.sched_getaffinity(0)]
CORES = len({(cpu / "topology/thread_siblings_list").read_text() for cpu in CPUS})


def launch(ranks, *flags):
    return ["lockstep", "launch", "-n", ranks, *flags]


def simulated_train():
    """`lockstep train`, with as many simulated GPUs as SIMULATED_GPUS says."""
    return [Path(shutil.which("lockstep")).parent / "simulated/lockstep-job", "train"]


def torchrun(ranks, *flags):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["torchrun", "--no-python", "--nproc-per-node", ranks, *address, *flags]


def on(transport, ranks, *command):
    """`command` as a job of `ranks` that uses nothing but `transport`."""
    launcher = [*MPIRUN, "--bind-to", "none", "-np", ranks] if transport.startswith("mpi") else launch(ranks)
    if transport.endswith("nodes"):
        return [*launcher, ON_NODES, "ab".ljust(ranks, "a"), *command]
    flags = ["--rank-ordered"] if transport.endswith("rank-ordered") else []
    return [*launcher, *command, *flags, *([] if transport == "shared-memory" else ["--no-shared-memory"])]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.002)
    return result


def name_of(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/comm").read_text().strip()


class Job:
    """A command in the background. A mark in its environment identifies every process that descends from it."""

    def __init__(self, command, variables=None, **options):
        self.mark = uuid.uuid4().hex
        self.log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        environment = os.environ | {"LOCKSTEP_TEST_MARK": self.mark} | {k: str(v) for k, v in (variables or {}).items()}
        streams = {"stdin": subprocess.DEVNULL, "stdout": self.log, "stderr": self.log}
        self.process = subprocess.Popen([str(word) for word in command], env=environment, **(streams | options))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return Path(self.log.name).read_bytes().decode(errors="replace")

    @property
    def status(self):
        return self.process.returncode

    @property
    def errors(self):
        """The first line of each error that a rank printed."""
        return re.findall(r"^\[rank \d+\] error: (.*)", self.output, re.MULTILINE)

    def processes(self):
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self.mark.encode() in (path / "environ").read_bytes():
                    found.append(int(path.name))
        return found

    def wait_for(self, pattern):
        return wait_until(lambda: re.search(pattern, self.output), lambda: f"{pattern!r} in:\n{self.output}")

    def finish(self, timeout=120):
        """Waits for the end, and checks that no process outlives it."""
        wait_until(lambda: self.process.poll() is not None, lambda: f"the end of:\n{self.output}", timeout)
        wait_until(lambda: not self.processes(), "the job's last processes to end", 5)
        return self


def run(command, variables=None, timeout=120, **options):
    with Job(command, variables, **options) as job:
        return job.finish(timeout)


def succeed(command, variables=None, timeout=120, **options):
    job = run(command, variables, timeout, **options)
    assert job.status == 0, job.output
    return job


def assert_one_error(job, *fragments):
    assert job.status != 0
    assert len(job.errors) == 1, job.output
    for fragment in fragments:
        assert fragment in job.errors[0]


def listening_addresses(processes):
    """The local addresses of these processes' listening TCP sockets, as /proc writes them."""
    sockets = set()
    for process in processes:
        for descriptor in Path(f"/proc/{process}/fd").iterdir():
            with contextlib.suppress(OSError):
                sockets.add(os.readlink(descriptor))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
