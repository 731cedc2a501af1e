import json
import os
import re
import signal
import socket
import sys
import time
from contextlib import ExitStack

import pytest

from jobs import CORES, MPIRUN, Job, free_port, launch, listening_addresses, run, succeed, wait_until


def python(code):
    return [sys.executable, "-c", "import json, os, signal, sys, time\nrank = int(os.environ['RANK'])\n" + code]


# Each rank leaves a child, and a daemon outside its process group.
FAMILY = ["sh", "-c", "sleep 600 & setsid sleep 600 & echo ready $RANK; wait"]


def test_ranks_get_their_variables_and_arguments_untouched():
    arguments = ["-n", "--help", "--", "a b", "[x,y]", "", "++", "$HOME", "--bind=none"]
    code = "print(json.dumps([rank, os.environ['WORLD_SIZE'], os.environ['LOCAL_RANK'], sys.argv[1:]]))"
    output = succeed(["lockstep", "launch", "--nproc-per-node=2", *python(code), *arguments]).output
    assert sorted(map(json.loads, output.splitlines())) == [[rank, "2", str(rank), arguments] for rank in range(2)]


def test_only_a_job_of_one_node_goes_without_the_memory_hooks_of_ucx(monkeypatch):
    monkeypatch.delenv("UCX_MEM_EVENTS", raising=False)
    show = ["sh", "-c", 'echo "hooks=$UCX_MEM_EVENTS."']
    assert "hooks=no." in succeed([*launch(1), *show]).output
    assert "hooks=yes." in succeed([*launch(1), *show], {"UCX_MEM_EVENTS": "yes"}).output
    with ExitStack() as stack:
        for job in nodes(stack, [["--nnodes", 2], ["--nnodes", 2, "--node-rank", 1]], show):
            assert "hooks=." in job.output


def test_lines_stay_whole_and_on_their_streams(tmp_path):
    code = """
for line in range(300):
    for piece in range(20):
        os.write(1, str(rank).encode() * 500)
    os.write(1, b'\\n')
os.write(2, b'no newline')"""
    with (tmp_path / "out").open("w") as out:
        job = succeed([*launch(3, "--log-dir", tmp_path / "logs"), *python(code)], stdout=out)
    assert sorted((tmp_path / "out").read_text().splitlines()) == [
        digit * 10_000 for digit in "012" for _ in range(300)
    ]
    assert job.output == "no newline\n" * 3
    assert (tmp_path / "logs/rank-2.log").read_text().count("2" * 10_000 + "\n") == 300


def test_the_first_failing_rank_is_reported_and_the_rest_are_ended():
    code = "signal.signal(signal.SIGTERM, signal.SIG_IGN)\nsys.exit(7) if rank == 1 else time.sleep(600)"
    job = run([*launch(3), *python(code)], timeout=10)
    assert job.status == 7
    assert "rank 1 exited with status 7" in job.output


def test_nothing_is_left_after_success():
    assert run([*launch(2), "sh", "-c", "sleep 600 & setsid sleep 600 & sleep 0.2"], timeout=10).status == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_to_the_launcher_leaves_no_worker(number):
    # Only a living launcher can find a daemon.
    command = ["sh", "-c", "sleep 600 & echo ready $RANK; wait"] if number == signal.SIGKILL else FAMILY
    with Job([*launch(2, "--max-restarts", 3), *command]) as job:
        job.wait_for("(?s)ready.*ready")
        job.process.send_signal(number)
        assert job.finish(10).status in (128 + number, -number)
    assert "restarting" not in job.output


def test_signals_are_passed_on_and_a_second_ctrl_c_ends_the_job():
    code = """
for number in (signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: os.write(1, f'got {number}\\n'.encode()))
print('ready', flush=True)
time.sleep(600)"""
    with Job([*launch(2), *python(code)]) as job:
        job.wait_for("(?s)ready.*ready")
        for number in (signal.SIGUSR1, signal.SIGINT):
            job.process.send_signal(number)
            job.wait_for(f"(?s)got {number}\n.*got {number}\n")
        job.process.send_signal(signal.SIGINT)
        assert job.finish(5).status == 130


def test_ranks_that_ignore_sigterm_are_killed_in_the_end():
    with Job([*launch(1, "--stop-timeout", 0.5), "sh", "-c", "trap '' TERM; echo ready; sleep 600"]) as job:
        job.wait_for("ready")
        job.process.terminate()
        assert job.finish(10).status == 143


def test_restarts_are_counted():
    command = ["sh", "-c", 'echo "attempt $LOCKSTEP_RESTART_COUNT"; [ "$LOCKSTEP_RESTART_COUNT" = 2 ] || exit 9']
    assert succeed([*launch(2, "--max-restarts", 5), *command]).output.count("attempt") == 6
    assert run([*launch(2, "--max-restarts", 1), *command]).status == 9
    assert "restarting" not in run([*launch(2, "--max-restarts", 1), "scenario", "--no-such-flag"]).output


@pytest.mark.skipif(CORES < 2, reason="one core cannot be divided")
def test_ranks_are_bound_to_their_own_cores():
    def masks(*flags):
        output = succeed([*launch(2, *flags), *python("print(sorted(os.sched_getaffinity(0)))")]).output
        return [set(json.loads(line)) for line in output.splitlines()]

    first, second = masks()
    assert first | second == os.sched_getaffinity(0)
    assert not first & second
    assert masks("--bind", "none") == [os.sched_getaffinity(0)] * 2


def test_two_jobs_find_free_ports():
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job([*launch(2), "lockstep", "doctor"])) for _ in range(2)]
        assert [job.finish().status for job in jobs] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-n", 2], 2, "no program"),
        (["-n", 0, "true"], 2, "--nproc-per-node"),
        (["--nproc", 2, "true"], 2, "there is no flag '--nproc'"),
        (["--nnodes", 2, "true"], 2, "--master-addr"),
        (["--node-rank", 1, "true"], 2, "below --nnodes"),
        (["-n", 3, "no-such-program"], 127, "cannot run 'no-such-program'"),
        (["--log-dir", "/dev/null/logs", "true"], 1, "cannot create the folder"),
    ],
)
def test_a_mistake_gives_one_line(arguments, status, message):
    job = run(["lockstep", "launch", *arguments], timeout=10)
    assert job.status == status
    assert message in job.output
    assert len(job.output.splitlines()) == 1


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert f"port {port} is in use" in run([*launch(2, "--master-port", port), "true"]).output


def nodes(stack, flags_by_node, command):
    common = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--join-timeout", 5]
    jobs = [
        stack.enter_context(Job(["lockstep", "launch", *common, *flags, *command], {"LOCKSTEP_NODE": node}))
        for node, flags in enumerate(flags_by_node)
    ]
    return [job.finish(60) for job in jobs]


def test_nodes_may_start_unequal_numbers_of_ranks():
    with ExitStack() as stack:
        first, second = nodes(
            stack, [["--nnodes", 2, "-n", 1], ["--nnodes", 2, "--node-rank", 1, "-n", 2]], ["lockstep", "doctor"]
        )
    assert (first.status, second.status) == (0, 0)
    assert "3 ranks on 2 nodes, over gloo and shared memory" in first.output


def test_all_nodes_restart_together():
    flags = ["--nnodes", 2, "-n", 1, "--max-restarts", 1]
    script = 'exec scenario --case "$([ "$LOCKSTEP_RESTART_COUNT" = 0 ] && echo crash || echo threads)"'
    with ExitStack() as stack:
        for job in nodes(stack, [flags, [*flags, "--node-rank", 1]], ["sh", "-c", script]):
            assert job.status == 0, job.output
            assert "restarting the job (1 of 1)" in job.output
            assert "on 2 ranks on 2 nodes" in job.output


@pytest.mark.parametrize(
    "scripts",
    [["sleep 2; exit 9", "true"], ["true", "sleep 2; exit 9"], ["sleep 600", "true", "sleep 2; exit 9"]],
)
def test_no_node_waits_to_restart_with_one_that_has_succeeded(scripts):
    flags = [
        ["--nnodes", len(scripts), "--node-rank", node, "-n", 1, "--max-restarts", 1, "sh", "-c", script]
        for node, script in enumerate(scripts)
    ]
    with ExitStack() as stack:
        jobs = nodes(stack, flags, [])
    assert [job.status for job in jobs] == [{"true": 0, "sleep 600": 1}.get(script, 9) for script in scripts]
    assert not any("restarting" in job.output for job in jobs)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([["--nnodes", 3], ["--nnodes", 3, "--node-rank", 2, "--join-timeout", 20]], "node 1 did not join"),
        ([["--nnodes", 2], ["--nnodes", 3, "--node-rank", 1]], "node 1 has --nnodes 3, but node 0 has 2"),
        ([["--nnodes", 3], *[["--nnodes", 3, "--node-rank", 1]] * 2], "two launchers have --node-rank 1"),
    ],
)
def test_nodes_that_do_not_add_up_are_all_told(flags, message):
    with ExitStack() as stack:
        for job in nodes(stack, flags, ["true"]):
            assert job.status == 1
            assert message in job.output


@pytest.mark.parametrize(
    ("launcher", "job"),
    [([], "1 rank, over gloo"), (launch(2), "2 ranks, over gloo"), ([*MPIRUN, "-np", 2], "2 ranks, over mpi")],
    ids=["alone", "launch", "mpirun"],
)
def test_doctor_describes_the_job(launcher, job):
    output = succeed([*launcher, "lockstep", "doctor"]).output
    for pattern in [
        r"LibTorch +2\.",
        "Back ends +gloo",
        f"Job +{job}",
        "Interfaces",
        "Shared memory +\\d+ MiB",
        "Rank 0 +device cpu; cores \\d",
        "All-reduce +ok",
    ]:
        assert len(re.findall(pattern, output)) == 1, output


def test_a_failure_before_the_ranks_meet_ends_the_other_nodes():
    flags = ["--nnodes", 2, "-n", 1]
    script = '[ "$RANK" = 1 ] && exit 9; exec scenario --case loop'
    with ExitStack() as stack:
        first, second = nodes(stack, [flags, [*flags, "--node-rank", 1]], ["sh", "-c", script])
    assert (first.status, second.status) == (1, 9)
    assert "on node 1, rank 1 exited with status 9" in first.output


@pytest.mark.parametrize(("program", "status"), [(["sh", "-c", "exit 2"], 2), (["no-such-program"], 127)])
def test_no_node_waits_to_restart_with_one_that_has_a_mistake(program, status):
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "--max-restarts", 1]
    with Job([*launch(1, *flags), "sleep", 600]) as first:
        assert run([*launch(1, *flags, "--node-rank", 1), *program]).status == status
        assert first.finish(15).status == 1
    assert "on node 1" in first.output
    assert "restarting" not in first.output


def test_a_containers_first_process_can_be_stopped_while_it_waits_for_nodes():
    first_process = ["unshare", "--map-root-user", "--pid", "--fork"]
    if run([*first_process, "true"]).status != 0:
        pytest.skip("process namespaces are not allowed here")
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    with Job([*first_process, *launch(1, *flags), "true"]) as job:
        wait_until(lambda: listening_addresses(job.processes()), "the launcher to listen")
        (launcher,) = set(job.processes()) - {job.process.pid}
        os.kill(launcher, signal.SIGTERM)
        assert job.finish(10).status == 143


def test_a_replaced_node_joins_the_restarted_job():
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "--max-restarts", 1]
    second = [*launch(1, *flags, "--node-rank", 1), "scenario", "--case", "loop"]
    with Job([*launch(1, *flags), "scenario", "--case", "loop"]) as first:
        with Job(second):
            first.wait_for("looping")
        with Job(second):
            first.wait_for("(?s)looping.*restarting.*looping")


def two_nodes(*flags):
    """The launchers of a fixed job, by node, for a shell script."""
    common = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), *flags]
    return [[*launch(1, *common, "--node-rank", node), "sh", "-c"] for node in range(2)]


UNTIL_FILE = 'echo ready; until [ -e "$0" ]; do sleep 0.05; done'


def test_numbered_nodes_keep_their_places_in_whatever_order_they_come():
    flags = ["--nnodes", 3, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    show = ["sh", "-c", "echo $GROUP_RANK $RANK"]
    with Job([*launch(1, *flags), *show]) as first, Job([*launch(1, *flags, "--node-rank", 2), *show]) as last:
        time.sleep(0.5)
        middle = succeed([*launch(2, *flags, "--node-rank", 1), *show])
        assert (first.finish().output, last.finish().output) == ("0 0\n", "2 3\n")
    assert sorted(middle.output.splitlines()) == ["1 1", "1 2"]


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_rank_that_is_alone_on_its_node_is_ended(frozen):
    script = f'[ "$RANK" = {frozen} ] && kill -STOP $$; exit 76'
    with Job([*(launchers := two_nodes())[0], script]) as first, Job([*launchers[1], script]) as second:
        assert [job.finish(15).status for job in (first, second)] == [1, 1]


@pytest.mark.parametrize("silent", [0, 1])
def test_a_fixed_job_bears_with_a_silent_launcher_until_its_ranks_fail(tmp_path, silent):
    program = [UNTIL_FILE + "; exit 9", tmp_path / "fail"]
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job([*launcher, *program])) for launcher in two_nodes("--node-timeout", 1)]
        for job in jobs:
            job.wait_for("ready")
        jobs.pop(silent).process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        assert jobs[0].output == "ready\n"
        (tmp_path / "fail").touch()
        assert jobs[0].finish(10).status == 9


@pytest.mark.parametrize("early", [0, 1])
def test_a_node_that_has_finished_can_go_on_to_the_next_job_at_that_port(tmp_path, early):
    launchers = two_nodes()
    with Job([*launchers[1 - early], UNTIL_FILE, tmp_path / "done"]) as late:
        succeed([*launchers[early], "true"], timeout=10)
        with Job([*launchers[early], "echo next"]) as waiting:
            time.sleep(1.5)  # Longer than ranks outlive a lost launcher.
            (tmp_path / "done").touch()
            assert (late.finish().status, late.output) == (0, "ready\n")
            assert succeed([*launchers[1 - early], "echo next"], timeout=10).output == "next\n"
            assert (waiting.finish().status, waiting.output) == (0, "next\n")


@pytest.mark.parametrize("lost", [0, 1])
def test_without_restarts_a_fixed_job_does_not_wait_for_a_lost_node(lost):
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job([*launcher, "echo ready; exec sleep 600"])) for launcher in two_nodes()]
        for job in jobs:
            job.wait_for("ready")
        jobs.pop(lost).process.kill()
        assert jobs[0].finish(10).status == 1
    assert f"node {lost} has gone" in jobs[0].output


def test_a_launcher_that_replaces_node_zero_goes_on_with_the_same_job():
    script = 'echo "job $LOCKSTEP_JOB_ID"; [ "$LOCKSTEP_RESTART_COUNT" = 1 ] || exec sleep 600'
    launchers = two_nodes("--max-restarts", 1)
    with Job([*launchers[1], script]) as second:
        with Job([*launchers[0], script]) as first:
            name = first.wait_for(r"job \w+\n")[0]
            second.wait_for(name)
        assert succeed([*launchers[0], script], timeout=20).output == name
        assert second.finish().status == 0


def test_a_wrong_flag_that_shows_after_another_failure_still_prevents_a_restart():
    launchers = two_nodes("--max-restarts", 1)
    with Job([*launchers[0], "exit 9"]) as first:
        assert run([*launchers[1], "sleep 1; exit 2"]).status == 2
        assert first.finish(10).status == 9
    assert "restarting" not in first.output


def test_node_zero_tells_the_others_when_it_is_stopped_while_it_waits():
    flags = ["--nnodes", 3, "--master-addr", "127.0.0.1", "--master-port", free_port(), "--node-timeout", 1]
    with Job([*launch(1, *flags), "true"]) as first, Job([*launch(1, *flags, "--node-rank", 1), "true"]) as second:
        time.sleep(2)  # Heartbeats keep them together past the timeout.
        first.process.terminate()
        assert (first.finish(10).status, second.finish(10).status) == (143, 1)
    assert second.output == "lockstep: the endpoint's node was told to stop, and the job cannot go on without it\n"


def test_signals_get_through_while_nobody_reads_the_output(tmp_path):
    unread, pipe = os.pipe()
    overflow = 'yes | head -n 150000; touch "$0"; exec yes'
    with Job([*launch(1), "sh", "-c", overflow, tmp_path / "full"], stdout=pipe) as job:
        os.close(pipe)
        wait_until((tmp_path / "full").exists, "more output than the pipes hold")
        job.process.terminate()
        wait_until(lambda: job.processes() == [job.process.pid], "the rank to end", 10)
        os.close(unread)
        assert job.finish(10).status == 143
