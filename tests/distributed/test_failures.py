"""Whatever happens to a rank, the job ends promptly, with the cause, and leaves nothing behind."""

import itertools
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from jobs import MPIRUN, TRANSPORTS, Job, assert_one_error, free_port, launch, name_of, on, run, succeed, torchrun

# Ranks wait for each other in the same way whether or not their data then travels in rank order.
every_way_to_wait = pytest.mark.parametrize("transport", [one for one in TRANSPORTS if "rank-ordered" not in one])
any_culprit = pytest.mark.parametrize("culprit", [0, 1])
LOOP = "waiting in all_reduce(sum, float32[100000]) for the loop"


def every_transport(names, variants):
    """Each transport runs one variant, in turn. Those of our launcher come first, so that it meets every variant."""
    transports = sorted(TRANSPORTS, key=lambda transport: transport.startswith("mpi"))
    assert len(variants) <= sum(not transport.startswith("mpi") for transport in transports)
    cases = [(transport, *variant) for transport, variant in zip(transports, itertools.cycle(variants))]
    return pytest.mark.parametrize(("transport", *names), cases)


def fail(transport, case, *flags, within=10):
    """Runs a job of 3 ranks that must end `within` so many seconds of its first iterations, saying why."""
    with Job(on(transport, 3, "scenario", "--case", case, *flags)) as job:
        job.wait_for("looping")
        job.finish(within)
    assert job.status != 0
    assert 1 <= len(job.errors) <= (2 if transport.endswith("nodes") else 1), job.output
    return job


@every_transport(["culprit"], [[0], [1]])
def test_a_rank_throws(transport, culprit):
    job = fail(transport, "throw", "--culprit", culprit)
    assert f"[rank {culprit}] error: out of cheese" in job.output
    assert f"rank {1 - culprit}, rank 2: {LOOP}" in job.output
    if not transport.startswith("mpi"):
        assert f"lockstep: rank {culprit} exited with status 1" in job.output


@pytest.mark.alone
@every_transport(
    ["culprit", "case", "status", "report"],
    [
        (0, "crash", 137, "was killed by signal 9"),
        (1, "exit", 7, "exited with status 7"),
        (1, "crash", 137, "was killed by signal 9"),
        (0, "exit", 7, "exited with status 7"),
    ],
)
def test_a_rank_dies(transport, culprit, case, status, report):
    files = set(Path("/dev/shm").iterdir())
    job = fail(transport, case, "--culprit", culprit)
    assert job.errors[0].startswith(f"rank {culprit} died")
    assert LOOP in job.output
    assert set(Path("/dev/shm").iterdir()) <= files
    if not transport.startswith("mpi"):
        assert job.status == status
        assert f"lockstep: rank {culprit} {report}" in job.output


@every_transport(
    ["culprit", "case", "verdict"],
    [
        (0, "freeze", "stopped responding"),
        (1, "stuck", "did not reach the collective"),
        (1, "freeze", "stopped responding"),
        (0, "stuck", "did not reach the collective"),
    ],
)
def test_a_rank_freezes(transport, culprit, case, verdict):
    job = fail(transport, case, "--culprit", culprit, "--timeout", 3, within=3 + 10)
    assert job.errors[0].startswith(f"rank {culprit} {verdict}")
    assert LOOP in job.output


@every_transport(
    ["case", "call"],
    [
        ("other-collective", "broadcast(float32[100000], root 0)"),
        ("other-size", "all_reduce(sum, float32[7])"),
        ("other-type", "all_reduce(sum, int32[100000])"),
    ],
)
def test_ranks_call_different_collectives(transport, case, call):
    output = fail(transport, case).output
    assert f"rank 1: {call}" in output
    assert "rank 0, rank 2: all_reduce(sum, float32[100000]) for the loop" in output


@pytest.mark.parametrize(
    ("transport", "case", "verdict"),
    [
        ("gloo", "crash-within", "died"),
        ("gloo-nodes", "freeze-within", "stopped responding"),
        ("mpi", "freeze-within", "stopped responding"),
        ("mpi-nodes", "crash-within", "died"),
    ],
)
def test_a_rank_is_lost_within_the_back_ends_collective(transport, case, verdict):
    job = fail(transport, case, "--timeout", 3, within=3 + 12)
    assert job.errors[0].startswith(f"rank 1 {verdict}")


@pytest.mark.parametrize("transport", ["gloo", "mpi"])
@pytest.mark.parametrize(
    ("case", "calls"),
    [
        ("send-other-size", ["rank 0: receive(float32[3], from rank 1)", "rank 1: send(float32[7], to rank 0)"]),
        ("send-unreceived", ["rank 1: waiting in send(float32[7], to rank 0)", "rank 0: waiting in barrier()"]),
    ],
)
def test_a_send_without_its_receive_is_named(transport, case, calls):
    job = run(on(transport, 2, "scenario", "--case", case, "--timeout", 2), timeout=20)
    assert job.status != 0
    for call in calls:
        assert call in job.output


@every_way_to_wait
def test_ranks_wait_in_different_groups(transport):
    output = fail(transport, "other-group", "--timeout", 3, within=3 + 10).output
    assert "rank 1: waiting in barrier() for the twin" in output
    assert f"rank 0, rank 2: {LOOP}" in output


@pytest.mark.parametrize("transport", ["gloo", "mpi", "shared-memory"])
def test_a_long_handler_within_the_timeout_is_no_failure(transport):
    assert not succeed(on(transport, 2, "scenario", "--case", "slow-handler", "--timeout", 4)).errors


@pytest.mark.parametrize(
    ("case", "fragments"),
    [
        ("leave-early", ["rank 1: the end of the program", "rank 0: all_reduce(sum, float32[3])"]),
        ("metric-on-rank-zero", ["all_gather() for Accuracy", "the rank-0 handler 'report'"]),
        ("bad-sample", ["[rank 1] error: sample 17", "bad JPEG"]),
    ],
)
def test_a_mistake_ends_the_job_at_once(case, fragments):
    job = run([*launch(2), "scenario", "--case", case], timeout=15)
    assert job.status == 1
    for fragment in fragments:
        assert fragment in job.output


def by_hand(stack, ranks, *flags, size=None, variables=None):
    """Ranks that no launcher watches, so that they have to end by themselves."""
    common = {"WORLD_SIZE": size or len(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [
        stack.enter_context(Job(["scenario", *flags], common | {"RANK": rank} | (variables or {}))) for rank in ranks
    ]


def test_a_busy_rank_ends_without_a_launcher():
    with ExitStack() as stack:
        busy, thrower = by_hand(stack, [0, 1], "--case", "throw-while-others-compute")
        assert thrower.finish().status == 1
        assert busy.finish(10).status == 76


@pytest.mark.parametrize(
    ("case", "stage"), [("freeze", []), ("freeze", ["--no-shared-memory"]), ("freeze-within", ["--no-shared-memory"])]
)
def test_waiting_ranks_are_woken_when_the_job_fails(case, stage):
    with ExitStack() as stack:
        ranks = by_hand(stack, [0, 1], "--case", case, "--timeout", 3, *stage)
        ranks[0].wait_for("rank 1 stopped responding")
        assert ranks[0].finish(3).status == 76  # Sooner than its process would be ended from within.


def test_a_rank_that_never_starts_is_named():
    with ExitStack() as stack:
        for job in by_hand(stack, [0, 2], "--case", "loop", "--timeout", 3, size=3):
            assert job.finish(20).status == 1
            assert "rank 1 of 3 did not join within 3 s" in job.output, job.output
        (orphan,) = by_hand(stack, [1], "--case", "loop", "--timeout", 1, size=2)
        assert "could not reach rank 0 at '127.0.0.1'" in orphan.finish(20).output


def test_a_suspended_job_goes_on():
    with Job([*launch(2), "scenario", "--case", "loop", "--timeout", 3]) as job:
        job.wait_for("looping")
        job.process.send_signal(signal.SIGTSTP)
        time.sleep(4)
        ranks = [process for process in job.processes() if name_of(process) == "scenario"]
        assert [") T " in Path(f"/proc/{rank}/stat").read_text() for rank in ranks] == [True, True]
        job.process.send_signal(signal.SIGCONT)
        time.sleep(3)
        assert job.process.poll() is None
        assert not job.errors


def test_ranks_with_different_options_are_told():
    job = run([*launch(2), "sh", "-c", 'exec scenario --case loop --seed "$RANK"'], timeout=15)
    assert "rank 1: device cpu, back end gloo, shared memory on, seed 1" in job.output


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": 2, "WORLD_SIZE": 2}, "RANK=2 and WORLD_SIZE=2"),
        ({"RANK": 0, "WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"LOCKSTEP_OPERATORS": "avx"}, "LOCKSTEP_OPERATORS is 'avx', but must be one of auto, libtorch"),
        ({"LOCKSTEP_UPDATE": "fast"}, "LOCKSTEP_UPDATE is 'fast'"),
    ],
)
def test_wrong_variables_are_named(variables, message):
    job = run(["scenario", "--case", "loop"], variables, timeout=15)
    assert job.status == 2
    assert message in job.output


def test_a_wrong_interface_is_named():
    job = run([*launch(2), "scenario", "--case", "loop"], {"GLOO_SOCKET_IFNAME": "nothing0"}, timeout=15)
    assert len(job.errors) == 1
    assert "GLOO_SOCKET_IFNAME='nothing0'" in job.errors[0]


def test_a_program_can_make_its_own_worlds_and_catch_their_failures():
    output = succeed([*launch(2), "scenario", "without-run"], timeout=20).output
    assert output.count("job 0 has 2") == output.count("job 1 has 2") == 2
    assert "threw: out of cheese" in output
    assert "caught: rank 1 failed" in output


@pytest.mark.alone
def test_killing_everything_leaves_no_shared_memory_file():
    files = set(Path("/dev/shm").iterdir())
    with Job([*launch(3), "scenario", "--case", "loop"]) as job:
        job.wait_for("looping")
        for process in job.processes():
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        job.finish()
    assert set(Path("/dev/shm").iterdir()) <= files


@pytest.mark.alone
@pytest.mark.timeout(600)
def test_stress_of_eight_ranks_on_two_cores():
    cores = sorted(os.sched_getaffinity(0))[:2]
    job = succeed(
        [*launch(8), "scenario", "--case", "stress"], timeout=590, preexec_fn=lambda: os.sched_setaffinity(0, cores)
    )
    assert f"100000 collectives, samples adding up to {20 * sum(range(8000))}" in job.output


@any_culprit
def test_a_frozen_rank_that_wakes_blames_no_other(culprit):
    with ExitStack() as stack:
        ranks = by_hand(stack, [0, 1], "--case", "freeze", "--culprit", culprit, "--timeout", 3)
        assert ranks[1 - culprit].finish().status == 76
        ranks[culprit].process.send_signal(signal.SIGCONT)
        assert ranks[culprit].finish(10).status == 1
        assert not ranks[culprit].errors


@every_way_to_wait
def test_a_subgroup_may_work_on_and_log_after_the_others_have_returned(transport):
    output = succeed(on(transport, 4, "scenario", "--case", "subgroup", "--timeout", 3)).output
    assert output == "[rank 2] the pair has finished\n"


@any_culprit
def test_a_rank_that_is_stuck_after_the_others_have_returned_is_named(culprit):
    job = run([*launch(2), "scenario", "--case", "others-return", "--culprit", culprit, "--timeout", 3], timeout=20)
    assert_one_error(job, f"rank {culprit} did not reach")


def test_running_out_of_memory_in_the_optimizer_is_no_failure_of_communication():
    job = run([*launch(2), "scenario", "--case", "out-of-memory"], {"OMP_NUM_THREADS": 1})
    assert_one_error(job, "can't allocate memory")
    assert "[rank 1] error" in job.output
    assert "communication" not in job.output


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; true', "sh"]], ids=["direct", "through-a-script"])
@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
def test_ranks_end_with_their_launcher(launcher, wrapper):
    start = [*MPIRUN, "-np", 2] if launcher == "mpirun" else torchrun(2)
    with Job([*start, *wrapper, "scenario", "--case", "loop"]) as job:
        job.wait_for("looping")
        job.process.kill()
        job.finish()


@pytest.mark.parametrize(("transport", "culprit"), [("mpi", 0), ("shared-memory", 1)])
def test_a_rank_that_freezes_after_its_job_is_woken(transport, culprit):
    flags = ["--case", "freeze-after-run", "--culprit", culprit, "--timeout", 3]
    output = succeed(on(transport, 2, "scenario", *flags), timeout=20).output
    assert f"[rank {culprit}] warning: this rank was frozen" in output


@any_culprit
def test_a_rank_that_freezes_before_mpi_starts_is_named(culprit):
    script = f'[ "$OMPI_COMM_WORLD_RANK" != {culprit} ] || kill -STOP $$; exec scenario --case loop --timeout 1'
    job = run([*MPIRUN, "-np", 2, "sh", "-c", script], timeout=30)
    assert job.status != 0
    assert f"The process of rank {culprit} is frozen" in job.errors[0]


def test_a_rank_that_freezes_while_it_greets_mpirun_does_not_hold_mpirun():
    """mpirun waits without a timeout for the first words of a rank that has connected to it."""
    script = """
import os, signal, socket
host, port = os.environ["PMIX_SERVER_URI4"].split("//")[1].split(":")
with socket.create_connection((host, int(port))):
    os.kill(os.getpid(), signal.SIGSTOP)
"""
    ranks = ["-np", 1, "scenario", "--case", "loop", "--timeout", 1, ":", "-np", 1, sys.executable, "-c", script]
    job = run([*MPIRUN, *ranks], timeout=30)
    assert job.status != 0
    assert "The process of rank 1 is frozen" in job.errors[0]
