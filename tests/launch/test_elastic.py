"""Jobs whose nodes come and go, on loopback. tests/faults/elastic_campaign.py has hosts, and random events."""

import json
import os
import re
import shutil
import signal

import pytest
import torch
from safetensors.torch import load

from elastic import PROGRAM, ElasticJob, kill, send_to_node, undisturbed
from jobs import Job, free_port, launch, run, succeed, wait_until

STEPS = 400  # They take 40 s until the job is told to hurry.
EXACT = ["--exact", 2, "--epochs", STEPS // 10]
NAMED = ["--rdzv-id", "job"]  # Its nodes may differ in their arguments.


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return undisturbed(tmp_path_factory.mktemp("alone"), *EXACT)


def elastic(folder, nodes, *launcher_flags, program=EXACT):
    return ElasticJob(folder, f"127.0.0.1:{free_port()}", ["--nnodes", nodes, *launcher_flags], program)


def await_copy(folder):
    wait_until(lambda: list(folder.glob("out/checkpoints/copies/*/.lineage")), "a second copy")


def test_planned_changes_lose_no_step_and_trackers_see_one_run(tmp_path, expected):
    with elastic(tmp_path, "1:2", program=[*EXACT, "--log", "jsonl", "--shard", "parameters"]) as job:
        first = job.start_first("a")
        job.await_training(1)
        second = job.start("b", ranks=2)
        job.await_training(2)
        spare = job.start("c")
        await_copy(tmp_path / "b")
        second.process.send_signal(signal.SIGTERM)
        assert second.finish().status == 75
        spare.wait_for("from iteration")
        last_spare = job.start("d")
        last_spare.wait_for("waits as a spare")
        assert job.finish(spare) == expected
        assert last_spare.finish().status == 1
    assert "from iteration" not in last_spare.output
    stops = [int(number) for number in re.findall(r"Stopped by a signal after iteration (\d+)", first.output)]
    assert job.starts == [0, *stops]
    (log,) = tmp_path.glob("a/out/jsonl/*.jsonl")
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [record["step"] for record in records if record.get("name") == "loss"] == list(range(1, STEPS + 1))


def test_in_the_default_mode_only_rounding_differs(tmp_path):
    with elastic(tmp_path, "1:3", program=["--dropout", 0, "--epochs", 20]) as job:
        job.start_first("a")
        second, third = job.start("b"), job.start("c")
        job.await_training(3)
        await_copy(tmp_path / ("b" if second.wait_for(r"rank (\d) is")[1] == "1" else "c"))
        kill(second)
        job.await_training(2)
        weights = load(job.finish(third)[0])
    torch.testing.assert_close(
        weights, load(undisturbed(tmp_path, "--dropout", 0, "--epochs", 20)[0]), rtol=0, atol=1e-3
    )


def test_a_frozen_node_is_dropped_and_joins_again_when_it_thaws(tmp_path, expected):
    with elastic(tmp_path, "1:2") as job:
        first = job.start_first("a")
        second = job.start("b")
        job.await_training(2)
        send_to_node(second, signal.SIGSTOP)
        first.wait_for("node 1 has been silent for 3 s")
        job.await_training(1)
        send_to_node(second, signal.SIGCONT)
        job.await_training(2)
        assert job.finish(second) == expected


@pytest.mark.parametrize("rank", [0, 1])
def test_a_frozen_rank_under_a_live_launcher_costs_a_restart(tmp_path, expected, rank):
    with elastic(tmp_path, "2:3", "--max-restarts", 1, program=[*EXACT, "--timeout", 4]) as job:
        nodes = job.start_first("a"), job.start("b")
        os.kill(int(nodes[rank].wait_for(r"is process (\d+)")[1]), signal.SIGSTOP)
        job.first.wait_for("restarting the job")
        assert job.finish(nodes[1]) == expected


def test_a_node_that_cannot_take_part_is_turned_away_and_the_rest_go_on(tmp_path, expected):
    with elastic(tmp_path, "1:3", *NAMED, program=[*EXACT, "--checkpoint-every", 300]) as job:
        job.start_first("a")
        job.await_training(1)
        misfit = job.start("b", "--exact", 3)
        assert misfit.finish().status == 1
        assert "goes on without it" in misfit.output
        third = job.start("c")
        await_copy(tmp_path / "c")  # Of what the lone node had saved.
        assert job.starts[-1] < 300
        assert job.finish(third) == expected


def test_a_misfit_that_was_there_from_the_start_is_told_from_a_good_node(tmp_path):
    with elastic(tmp_path, "1:3", *NAMED, "--last-call", 60) as job:
        job.start_first("a")
        misfit, good = job.start("b", "--exact", 3), job.start("c")
        assert misfit.finish().status == 1
        good.wait_for("from iteration")
        assert (job.first.process.poll(), good.process.poll()) == (None, None)
    assert "from iteration" not in misfit.output


def test_probation_ends_with_a_checkpoint_and_covers_no_old_nodes_crash(tmp_path):
    def kill_rank(node):
        os.kill(int(re.findall(r"is process (\d+)", node.output)[-1]), signal.SIGKILL)

    def saved():
        return [int(path.name.rsplit("-", 1)[1]) for path in tmp_path.glob("a/out/checkpoints/checkpoint-*")]

    with elastic(tmp_path, "1:2", "--max-restarts", 2, program=["--checkpoint-every", 30]) as job:
        first = job.start_first("a")
        job.await_training(1)
        second = job.start("b")
        job.await_training(2)
        kill_rank(first)
        first.wait_for(r"restarting the job \(1 of 2\)")
        job.await_training(2)
        wait_until(lambda: max(saved()) > job.starts[-1], "a checkpoint with the newcomer")
        kill_rank(second)
        first.wait_for(r"restarting the job \(2 of 2\)")
        assert second.process.poll() is None


# It trains until it is asked to make room, unless $FAULT is a command that ends it.
STAND_IN = """
    trap 'exit 75' URG
    echo "rank $RANK of $WORLD_SIZE"
    eval "$FAULT"
    until [ -e "$0" ]; do sleep 0.05; done
"""
BYSTANDER = '[ "$WORLD_SIZE" = 1 ] || exit 76'


def stand_in(folder, nodes, *flags):
    endpoint = ["--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    return [*launch(1, "--nnodes", nodes, *endpoint, "--last-call", 0, *flags), "sh", "-c", STAND_IN, folder / "done"]


@pytest.mark.parametrize(
    ("old_node", "new_node", "status"),
    [
        (BYSTANDER, "exit 1", 1),
        (BYSTANDER, "kill -KILL $$", 1),
        (BYSTANDER, "exit 2", 2),
        ('[ "$WORLD_SIZE" = 1 ] || exit 1', "exit 76", 1),
        ('[ "$LOCKSTEP_RESTART_COUNT" != 1 ] || exit 1', '[ "$LOCKSTEP_RESTART_COUNT" != 1 ] || exit 76', 0),
    ],
    ids=["throws", "crashes", "wrong-flag", "is-complained-of", "is-innocent"],
)
def test_a_newcomer_costs_no_restart_and_is_turned_away_only_if_it_is_the_cause(tmp_path, old_node, new_node, status):
    command = stand_in(tmp_path, "1:2")
    with Job(command, {"FAULT": old_node}) as first:
        first.wait_for("rank 0 of 1")
        with Job(command, {"FAULT": new_node}) as second:
            if status == 0:
                second.wait_for("(?s)rank 1 of 2.*rank 1 of 2")
            else:
                second.finish()
            (tmp_path / "done").touch()
            assert (first.finish().status, second.finish().status) == (0, status), first.output


def test_a_frozen_endpoint_is_left_and_found_again_when_it_thaws(tmp_path):
    command = stand_in(tmp_path, "2:3", "--node-timeout", 1)
    with Job(command) as first:
        first.wait_for("waiting for nodes")
        with Job(command) as second:
            second.wait_for("rank 1 of 2")
            send_to_node(first, signal.SIGSTOP)
            second.wait_for("(?s)node 0 has been silent for 1 s.*to join the job again")
            send_to_node(first, signal.SIGCONT)
            second.wait_for("(?s)rank 1 of 2.*rank 1 of 2")
            (tmp_path / "done").touch()
            assert (first.finish().status, second.finish().status) == (0, 0)


def test_a_node_that_arrives_while_the_job_stops_does_not_start_it_again(tmp_path):
    command = stand_in(tmp_path, "2:3")
    with Job(command, {"FAULT": "exit 75"}) as first:
        first.wait_for("waiting for nodes")
        with Job(command, {"FAULT": "trap 'exit 75' USR1"}) as second:
            second.wait_for("rank 1 of 2")
            wait_until(lambda: "rank 0" in first.output and len(first.processes()) == 1, "rank 0 to end")
            with Job(command) as late:
                late.wait_for("joining")
                second.process.send_signal(signal.SIGUSR1)
                assert [job.finish(10).status for job in (first, second, late)] == [75, 75, 75]


def test_a_node_can_join_an_elastic_torchrun_job(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # Or torchrun itself hangs at the join.
    flags = ["--nnodes", "1:2", "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    flags += ["--rdzv-conf", "last_call_timeout=1", "--local-addr", "127.0.0.1", "--log-dir", tmp_path / "logs"]
    command = ["torchrun", "--no-python", *flags, *PROGRAM, "--pause", 0.1]
    with Job(command, cwd=tmp_path) as first:
        first.wait_for("from iteration 0")
        with Job(command, cwd=tmp_path) as second:
            wait_until(lambda: re.search("from iteration|error: ", second.output), lambda: first.output + second.output)
            stop = first.wait_for(r"Stopped by a signal after iteration (\d+)")[1]
            assert f"from iteration {stop}\n" in second.output


def test_with_a_secret_the_ranks_store_shows_nothing():
    store = torch.distributed.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)
    agent = {"TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_USE_AGENT_STORE": True, "WORLD_SIZE": 2}
    agent |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "LOCKSTEP_SECRET": "x" * 16}
    command = ["scenario", "--case", "threads", "--no-shared-memory"]
    with Job(command, agent | {"RANK": 0}) as first:
        succeed(command, agent | {"RANK": 1})
        assert first.finish().status == 0
    keys = set(store.list_keys()) - {"lockstep/secret", "init/"}
    assert len(keys) > 10
    for key in keys:
        assert re.fullmatch("[0-9a-f]{64}", key)
        assert not re.search(rb"token|lockstep|127\.0\.0\.1", store.get(key))


def test_the_endpoint_tells_the_others_when_it_is_stopped_while_it_waits(tmp_path):
    with elastic(tmp_path, "3:4") as job:
        nodes = job.start_first("a"), job.start("b"), job.start("c")
        job.await_training(3)
        kill(nodes[2])
        job.first.wait_for("so it waits")
        job.first.process.send_signal(signal.SIGTERM)
        assert [node.finish(10).status for node in nodes[:2]] == [75, 75]


def test_below_the_least_it_waits_and_then_stops_saved(tmp_path, expected):
    with elastic(tmp_path, "2:3", "--join-timeout", 4) as job:
        first = job.start_first("a")
        second = job.start("b")
        job.await_training(2)
        second.process.send_signal(signal.SIGTERM)
        assert first.finish().status == 75
    assert "needs 2 nodes and has 1, so it waits up to 4 s" in first.output
    assert undisturbed(tmp_path / "a", *EXACT, "--resume") == expected


def test_the_loss_of_the_endpoint_and_its_disk_costs_a_resume(tmp_path, expected):
    with elastic(tmp_path, "2:3", "--join-timeout", 3) as job:
        first = job.start_first("a")
        second = job.start("b")
        await_copy(tmp_path / "b")
        kill(first)
        assert second.finish().status == 1
        assert "start the job again with --resume" in second.output
        job.start_first("new", "--resume")
        second = job.start("b", "--resume")
        job.await_training(2)
        assert job.finish(second) == expected
    assert job.starts[0] >= 10
    assert "Fetching the later checkpoints that the node of rank 1 has" in job.first.output

    # A user who goes back to an earlier checkpoint is not overruled by the copies.
    shutil.copytree(tmp_path / "b/out/checkpoints/copies", tmp_path / "new/out/checkpoints/copies")
    for checkpoint in tmp_path.glob(f"new/out/checkpoints/*-iteration-{STEPS}"):
        shutil.rmtree(checkpoint)
    assert f"after iteration {STEPS - 10}" in succeed([*job.program, "--resume"], cwd=tmp_path / "new").output

    # The node that kept the copies can go on alone, and passes over a damaged one.
    newest = max(tmp_path.glob("b/out/checkpoints/copies/*/checkpoint-*"))
    (newest / "engine.safetensors").write_text("damaged")
    assert "passing over the damaged copy" in succeed([*job.program, "--resume"], cwd=tmp_path / "b").output
    assert (tmp_path / "b/out/model.safetensors").read_bytes() == expected[0]


def test_an_endpoint_that_comes_back_empty_goes_on_without_being_told(tmp_path, expected):
    with elastic(tmp_path, "2:3") as job:
        first = job.start_first("a")
        second = job.start("b")
        await_copy(tmp_path / "b")
        kill(first)
        job.start_first("replacement")
        assert job.finish(second) == expected
    assert job.starts[0] >= 10


def test_a_new_run_does_not_take_the_copies_of_an_old_one(tmp_path):
    with elastic(tmp_path, "2:3") as job:
        first = job.start_first("a")
        second = job.start("b")
        await_copy(tmp_path / "b")
        first.process.send_signal(signal.SIGTERM)
        assert (first.finish().status, second.finish().status) == (75, 75)
        assert "the endpoint's node was told to stop" in second.output
        shutil.rmtree(tmp_path / "a/out")
        job.start_first("a", "--checkpoint-every", 1000)
        second = job.start("b", "--checkpoint-every", 1000)
        job.await_training(2)
        third = job.start("c", "--checkpoint-every", 1000)
        job.await_training(3)
        job.finish(second, third)
    assert "Fetching" not in job.first.output
    assert job.starts[0] == 0


def test_a_failing_program_uses_up_the_restarts_and_strangers_are_turned_away():
    flags = ["--nnodes", "2:3", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--max-restarts", 1, "--last-call", 0]
    program = ["sh", "-c", 'echo "attempt $LOCKSTEP_RESTART_COUNT"; exit $((RANK * 7))']
    with Job([*launch(1, *flags), *program]) as first:
        first.wait_for("waiting for nodes")
        stranger = run([*launch(1, *flags, "--rdzv-id", "other"), *program])
        assert stranger.status == 2
        assert "another --nnodes or --rdzv-id" in stranger.output
        second = run([*launch(1, *flags), *program])
        assert (first.finish().status, second.status) == (1, 7)
    assert re.findall(r"attempt (\d)", second.output) == ["0", "1"]
