"""Jobs as Slurm, Kubeflow and scripts written for torchrun start them."""

import os
import re
import socket
from contextlib import ExitStack

import pytest

from jobs import CORES, MPIRUN, Job, free_port, listening_addresses, run, succeed, wait_until

LAUNCH = ["lockstep", "launch"]
DOCTOR = ["lockstep", "doctor"]
PRINT_PLACE = ["sh", "-c", "echo place $GROUP_RANK $RANK $WORLD_SIZE"]


def together(commands_and_variables):
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job(*each)) for each in commands_and_variables]
        for job in jobs:
            assert job.finish(60).status == 0, job.output
    return "".join(job.output for job in jobs)


def c10d(nodes, port, *flags):
    return [*LAUNCH, "--nnodes", nodes, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"localhost:{port}", *flags]


def test_slurm_tasks_join_when_the_script_exports_only_the_world_size():
    shared = {"WORLD_SIZE": 2, "SLURM_STEP_NUM_TASKS": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert "2 ranks, over gloo" in together((DOCTOR, shared | {"SLURM_PROCID": task}) for task in range(2))


def test_another_mpis_mpiexec_inside_a_slurm_step_is_refused():
    job = run(DOCTOR, {"PMI_RANK": 3, "PMI_SIZE": 8, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1})
    assert job.status == 1
    assert "MPI" in job.errors[0]


def test_a_program_typed_into_sruns_shell_says_what_it_waits_for():
    step = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_PTY_PORT": 1}
    keyboard, terminal = os.openpty()
    with Job(DOCTOR, step | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}, stdin=terminal) as job:
        job.wait_for("waiting for the 4 tasks of an 'srun --pty' step")
    os.close(keyboard)
    os.close(terminal)
    assert succeed([*LAUNCH, *PRINT_PLACE], step | {"PMI_SIZE": 4}).output == "place 0 0 1\n"


def test_kubeflows_pods_make_one_job():
    shared = {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 2, "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port()}
    pods = [shared | {"PET_NODE_RANK": node, "LOCKSTEP_NODE": node} for node in range(2)]
    assert "4 ranks on 2 nodes" in together(([*LAUNCH, *DOCTOR], pod) for pod in pods)
    for alone in ("--nnodes=1", "--standalone"):
        assert succeed([*LAUNCH, alone, "-n", 1, *PRINT_PLACE], pods[1]).output == "place 0 0 1\n"
    assert "PET_NNODES is '2', so this process is one of several" in run(DOCTOR, pods[0]).output


def test_several_launchers_do_not_each_start_a_job_unasked():
    job = run([*MPIRUN, "-np", 2, *LAUNCH, *PRINT_PLACE])
    assert job.status != 0
    assert "this launcher is one of several" in job.output
    assert succeed([*MPIRUN, "-np", 2, *LAUNCH, "--standalone", *PRINT_PLACE]).output == "place 0 0 1\n" * 2


@pytest.mark.parametrize("choice", ["auto", "cpu"])
def test_a_rank_for_each_core(choice):
    threads = int(re.search(r"threads (\d+)", succeed(["env", "-u", "OMP_NUM_THREADS", *DOCTOR]).output)[1])
    assert 1 <= threads <= CORES
    output = succeed([*LAUNCH, "--standalone", f"--nproc-per-node={choice}", *PRINT_PLACE]).output
    assert sorted(output.splitlines()) == sorted(f"place 0 {rank} {threads}" for rank in range(threads))


def test_a_static_endpoint_is_the_master_address():
    flags = ["--nnodes", "2:2", "--rdzv_endpoint", f"127.0.0.1:{free_port()}", "--rdzv_id", "a b"]
    output = together(([*LAUNCH, *flags, "--node_rank", node, *PRINT_PLACE],) for node in range(2))
    assert output == "place 0 0 2\nplace 1 1 2\n"


def test_c10d_numbers_the_nodes_in_each_attempt():
    fails_once = ["sh", "-c", '[ "$LOCKSTEP_RESTART_COUNT" = 1 ] && echo place $GROUP_RANK $RANK && exec "$@"', "sh"]
    output = together([([*c10d(3, free_port(), "--max-restarts", 1), *fails_once, *DOCTOR],)] * 3)
    assert sorted(re.findall("place (.*)", output)) == ["0 0", "1 1", "2 2"]
    assert "3 ranks, over gloo" in output


def test_an_endpoint_that_nobody_can_take_is_named():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        job = run([*c10d(2, holder.getsockname()[1], "--join-timeout", 0.5), "true"])
    assert job.status == 1
    assert "no launcher listened at 'localhost'" in job.output


def test_a_node_of_another_job_is_turned_away_alone():
    port = free_port()
    ours = [*c10d(2, port, "--rdzv-id", "ours"), *PRINT_PLACE]
    with Job(ours) as first:
        wait_until(lambda: listening_addresses(first.processes()), "the launcher to listen")
        stranger = run([*c10d(2, port, "--rdzv-id", "theirs"), *PRINT_PLACE])
        assert stranger.status == 2
        assert "another --rdzv-id" in stranger.output
        assert succeed(ours).output == "place 1 1 2\n"
        assert first.finish().status == 0


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["-n", "gpu"], {"CUDA_VISIBLE_DEVICES": ""}, "is gpu, but there is none"),
        (["--nnodes", "1:4"], {}, "needs --master-addr or --rdzv-endpoint"),
        (["--nnodes", "4:1"], {}, "or MIN:MAX"),
        (["--nnodes", "2:"], {}, "--nnodes must be a number"),
        (["--nnodes", 2, "--standalone"], {}, "--standalone is for one node"),
        (["--rdzv-backend", "etcd"], {}, "--rdzv-backend"),
        (["--rdzv-conf", "timeout=5"], {}, "must be is_host=1 or is_host=0"),
        (["--rdzv-conf", "is_host=1"], {}, "is for --rdzv-backend c10d"),
        (["--rdzv-endpoint", "::1"], {}, "in brackets"),
        (["--rdzv-endpoint", "localhost:http"], {}, "HOST:PORT"),
        ([], {"PET_NODE_RANK": "first"}, "count as flags: PET_NODE_RANK"),
        ([], {"SLURM_STEP_NUM_TASKS": 2}, "one of several"),
        ([], {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 1, "SLURM_PTY_PORT": 1}, "one of several"),
        ([], {"PALS_RANKID": 1}, "one of several"),
    ],
)
def test_a_mistake_gives_one_line(flags, variables, message):
    job = run([*LAUNCH, *flags, "true"], variables)
    assert job.status == 2
    assert message in job.output
    assert len(job.output.splitlines()) == 1
