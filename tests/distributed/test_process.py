"""What a rank does to its own process: logs, threads, sockets and shared memory."""

import os
import platform
import pty
import resource
from contextlib import ExitStack, suppress

import pytest

from jobs import CORES, MPIRUN, Job, free_port, launch, listening_addresses, name_of, run, succeed, torchrun


@pytest.fixture(autouse=True)
def _no_thread_setting(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def test_info_is_printed_once_and_errors_whole_with_their_rank():
    lines = succeed([*launch(4), "scenario", "--case", "log"]).output.splitlines()
    assert sorted(lines) == ["[rank 3] error: trouble " + "x" * 100_000, "news {} of 100%"]


def test_a_job_without_a_network_prints_nothing_about_it():
    offline = ["unshare", "--map-root-user", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
    if run([*offline, "true"]).status != 0:
        pytest.skip("network namespaces are not allowed here")
    assert succeed([*offline, *launch(2), "scenario", "--case", "log"]).output == "news {} of 100%\n"


def test_every_rank_can_log():
    lines = succeed([*launch(3), "scenario", "--case", "log", "--log-all-ranks"]).output.splitlines()
    assert sorted(lines) == [f"[rank {rank}] news {{}} of 100%" for rank in range(3)]


@pytest.mark.parametrize("launcher", [[], launch(2), [*MPIRUN, "-np", 2]], ids=["alone", "launch", "mpirun"])
def test_progress_in_a_file_is_a_few_plain_lines(launcher):
    output = succeed([*launcher, "scenario", "--case", "progress"]).output
    assert "\r" not in output
    assert "\x1b" not in output
    assert output.endswith("\n")
    assert len(output.splitlines()) <= 3
    assert output.splitlines()[-1].startswith("Epoch 1/1  10000/10000 100%")


@pytest.mark.parametrize("launcher", [[], launch(2)], ids=["alone", "launch"])
def test_progress_on_a_terminal_is_a_live_bar(launcher):
    ours, theirs = pty.openpty()
    screen = b""
    with Job([*launcher, "scenario", "--case", "progress"], {"TERM": "xterm"}, stderr=theirs) as job:
        os.close(theirs)
        with suppress(OSError):  # The end of a terminal's output.
            while block := os.read(ours, 4096):
                screen += block
        assert job.finish().status == 0
    assert b"Epoch 1/1 [---" in screen
    assert screen.count(b"\n") == 1
    assert b"10000/10000 100%" in screen.split(b"\r")[-2]


def threads(job):
    return [int(line.split()[1]) for line in job.output.splitlines() if line.startswith("threads ")]


def test_ranks_share_the_cores_unless_told_otherwise():
    command = [*launch(4, "--bind", "none"), "scenario", "--case", "threads"]
    counts = threads(succeed(command))
    assert len(counts) == 4
    assert all(1 <= count <= max(1, CORES // 4) for count in counts)
    assert threads(succeed(command, {"OMP_NUM_THREADS": min(2, CORES)})) == [min(2, CORES)] * 4
    assert threads(succeed(["taskset", "-c", min(os.sched_getaffinity(0)), "scenario", "--case", "threads"])) == [1]


@pytest.mark.skipif(CORES < 2, reason="one core cannot be divided")
def test_of_a_bound_ranks_threads_only_gloos_socket_thread_may_use_the_other_ranks_cores():
    with Job([*launch(2), "scenario", "--case", "loop"]) as job:
        job.wait_for("looping")
        ranks = [process for process in job.processes() if name_of(process) == "scenario"]
        first, second = map(os.sched_getaffinity, ranks)
        assert not first & second
        for rank in ranks:
            masks = {thread: os.sched_getaffinity(thread) for thread in map(int, os.listdir(f"/proc/{rank}/task"))}
            others = [(name_of(thread), mask) for thread, mask in masks.items() if mask != masks[rank]]
            assert others == [("gloo_tcp_loop", first | second)]


@pytest.mark.skipif(CORES < 2, reason="binding wastes nothing on one core")
def test_mpirun_binding_is_followed_with_one_warning():
    if threads(succeed(["scenario", "--case", "threads"])) == [1]:
        pytest.skip("the control group's quota allows one thread")
    bound = succeed([*MPIRUN, "--bind-to", "core", "-np", 1, "scenario", "--case", "threads"])
    assert threads(bound) == [1]
    assert bound.output.count("--bind-to none") == 1
    free = succeed([*MPIRUN, "--bind-to", "none", "-np", 1, "scenario", "--case", "threads"])
    assert threads(free)[0] > 1
    assert "warning" not in free.output


def test_a_program_can_decline_each_change_to_its_process_under_mpirun(tmp_path):
    def changed(*flags):
        output = succeed([*MPIRUN, "--bind-to", "none", "-np", 2, "guest", *flags], cwd=tmp_path).output
        return set(output.split("changed:")[1].split())

    parts = changed()
    kernels = {"kernels"} if platform.machine() == "x86_64" else set()
    assert parts == {"allocator", "files", "generators", "signals", "threads", "variables"} | kernels
    for part in parts:
        assert changed("--decline", part) == parts - {part}
    assert changed("--decline", "all") == set()


def test_a_bound_rank_that_declines_thread_settings_keeps_gloo_on_its_own_cores(tmp_path):
    output = succeed([*launch(2), "guest", "--decline", "threads"], cwd=tmp_path).output
    assert "threads" not in output.split("changed:")[1].split()


def test_shared_memory_steps_aside_with_one_line_when_there_is_no_room():
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))

    output = succeed([*launch(3), "scenario", "--case", "threads"], preexec_fn=limit_files).output
    assert output.count("not using shared memory") == 1
    assert output.count("on 3 ranks, over gloo\n") == 3


def test_a_job_on_one_machine_listens_on_loopback_only():
    with Job([*launch(3), "scenario", "--case", "loop"]) as job:
        job.wait_for("looping")
        assert set(listening_addresses(job.processes())) == {"0100007F"}


def test_slurm_variables_start_a_job():
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        ranks = [stack.enter_context(Job(["lockstep", "doctor"], step | {"SLURM_PROCID": rank})) for rank in range(2)]
        assert [job.finish().status for job in ranks] == [0, 0]
    assert "srun" in ranks[0].output
    assert "2 ranks, over gloo" in ranks[0].output


def test_torchruns_one_thread_is_told_of():
    (alone,) = threads(succeed(["scenario", "--case", "threads"]))
    job = succeed([*torchrun(1), "scenario", "--case", "threads"], {"OMP_NUM_THREADS": 1})
    assert job.output.count(f"Start torchrun with OMP_NUM_THREADS={alone}") == (alone > 1)


def test_nodes_on_one_machine_share_its_cores():
    as_nodes = ["sh", "-c", "LOCKSTEP_NODE=$RANK exec scenario --case threads"]
    job = succeed([*launch(2, "--bind", "none"), *as_nodes])
    assert "on 2 nodes" in job.output
    assert sum(threads(job)) <= max(2, CORES)


def test_a_program_without_flags_of_its_own_has_all_of_lockstep_s():
    assert "in exact pieces of 4" in succeed([*launch(2), "scenario", "without-flags", "--exact", 4]).output
    assert succeed([*launch(2), "scenario", "without-flags", "--help"]).output.count("--exact-threads") == 1
    assert "1 rank" in succeed(["scenario", "without-flags", "--epochs", 3, "-v", "--", "--exct"]).output


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--exct", "--exact"),
        ("-exact", "--exact"),
        ("--no_shared_memory", "--no-shared-memory"),
        ("--sede=1", "--seed"),
    ],
)
def test_such_a_program_refuses_a_misspelt_one(typed, meant):
    job = run(["scenario", "without-flags", typed, 4])
    assert job.status == 2
    assert f"Did you mean {meant}?" in job.output


@pytest.mark.parametrize(
    ("flags", "settings"),
    [([], "010"), (["--cuda-tf32", "on", "--cuda-autotune"], "111"), (["--cuda-tf32=off"], "000")],
)
def test_flags_set_tf32_and_cudnns_benchmark_mode(flags, settings):
    assert succeed(["scenario", "--case", "cuda-settings", *flags]).output == settings + "\n"
