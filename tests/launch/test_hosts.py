"""Two hosts of two ranks each, in network namespaces that share a host name and /dev/shm."""

import json
import shlex
import shutil
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file

from idx_files import write_subset
from jobs import MPIRUN, Job, launch, name_of, succeed, wait_until
from namespaces import ADDRESSES, NoNamespacesError, inside, ip, linked_hosts


class Hosts:
    def __init__(self, names, folder):
        self.names = names
        # It stands in for ssh, and is called with a host and a command.
        self.agent = folder / "agent"
        # Open MPI names its shared memory by host name, so the two hosts' files would collide in one /dev/shm.
        own_memory = "export " + " ".join(
            f"OMPI_MCA_btl_{name}_backing_directory={shlex.quote(str(folder))}" for name in ("sm", "vader")
        )
        self.agent.write_text(f'#!/bin/sh\nshift\n{own_memory}\nexec ip netns exec {names[1]} sh -c "$*"\n')
        self.agent.chmod(0o755)

    def inside(self, host, *command):
        return [*inside(self.names[host]), *command]

    def commands(self, launcher, *program):
        """What to start for one job: a launcher on each host, or one mpirun."""
        if launcher == "launch":
            flags = ["--nnodes", 2, "--master-addr", ADDRESSES[0]]
            return [self.inside(host, *launch(2, *flags, "--node-rank", host), *program) for host in range(2)]
        hosts = ",".join(f"{address}:2" for address in ADDRESSES[:2])
        flags = ["--bind-to", "none", "--host", hosts, "-np", 4]
        agents = [f"PRTE_MCA_plm_ssh_agent={self.agent}", f"OMPI_MCA_plm_rsh_agent={self.agent}"]  # Open MPI 5, and 4.
        return [self.inside(0, "env", *agents, *MPIRUN, *flags, shutil.which(program[0]), *program[1:])]

    def cut(self):
        ip("-n", self.names[0], "link", "set", "wire", "down")


@pytest.fixture
def hosts(tmp_path):
    with ExitStack() as cleanup:
        try:
            names = cleanup.enter_context(linked_hosts())
        except NoNamespacesError as error:
            pytest.skip(str(error))
        for name in names:
            # mpirun itself gives up on a host only when TCP does, which by default takes a quarter of an hour.
            ip("netns", "exec", name, "sh", "-c", "echo 5 >/proc/sys/net/ipv4/tcp_retries2")
        yield Hosts(names, tmp_path)


@pytest.mark.parametrize(("launcher", "backend"), [("launch", "gloo"), ("mpirun", "mpi"), ("mpirun", "gloo")])
def test_two_hosts_train_as_one_process_does(hosts, tmp_path, launcher, backend):
    flags = [
        "--data",
        write_subset(tmp_path / "data", 301, 50),
        "--model",
        "mlp",
        "--optimizer",
        "sgd",
        "--max-iters",
        20,
    ]
    succeed(["train_images", *flags, "--out", tmp_path / "alone"])
    with ExitStack() as stack:
        commands = hosts.commands(
            launcher, "train_images", *flags, "--backend", backend, "--out", tmp_path / "hosts", "--timeout", 30
        )
        jobs = [stack.enter_context(Job(command)) for command in commands]
        for job in jobs:
            assert job.finish().status == 0, job.output
    assert f"4 ranks on 2 nodes, over {backend} and shared memory" in jobs[0].output
    assert json.loads((tmp_path / "hosts/summary.json").read_text())["test_samples"] == 50
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("hosts", "alone")), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("launcher", ["launch", "mpirun"])
def test_cutting_the_link_ends_both_sides(hosts, tmp_path, launcher):
    # The far side's output has no way to mpirun, so each rank keeps its own.
    # mpirun would kill a rank that is still inside MPI when its neighbour exits, so each waits for the other's status.
    script = """
        rank=${RANK:-$OMPI_COMM_WORLD_RANK}; exec 2>"$0/rank-$rank"
        scenario --case loop --timeout 5; status=$?; echo "status $status" >&2
        until grep -qs '^status' "$0/rank-$((rank ^ 1))"; do sleep 0.1; done; exit $status
    """
    program = ["sh", "-c", script, tmp_path]
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job(command)) for command in hosts.commands(launcher, *program)]
        jobs[0].wait_for("looping")
        hosts.cut()
        wait_until(
            lambda: not any(name_of(process) == "scenario" for job in jobs for process in job.processes()),
            "the ranks to end",
            5 + 10,
        )
        for job in jobs:
            wait_until(lambda job=job: not job.processes(), "the launchers to end", 90)
            # Having lost a host, mpirun may exit with 0 whatever its ranks did.
            assert job.finish().status != 0 or launcher == "mpirun"
    for speaker in ("rank-0", "rank-2"):
        assert "status 76" in (tmp_path / speaker).read_text()
    assert "error: rank 2, rank 3 stopped responding" in (tmp_path / "rank-0").read_text()
    assert "error: rank 0 stopped responding" in (tmp_path / "rank-2").read_text()
    assert "network to it is cut" in (tmp_path / "rank-2").read_text()
