"""Jobs that are killed, stopped or moved to another rank count end where an uninterrupted one does."""

import json
import os
import random
import re
import shutil
import signal
import time
import zlib
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from jobs import MPIRUN, Job, free_port, launch, run, succeed, torchrun, wait_until

FIXTURES = Path(__file__).parent.parent / "fixtures"


def command(ranks, out, *flags):
    return [*launch(ranks), "resumable", "--out", out, *flags]


def samples_by_iteration(out):
    """Each iteration's samples over all ranks, and the files are removed."""
    samples = defaultdict(list)
    for file in sorted(out.glob("samples-*.txt")):
        for line in file.read_text().splitlines():
            iteration, *indices = map(int, line.split())
            samples[iteration] += indices
        file.unlink()
    return dict(samples)


def assert_same_result(out, expected, tolerance=0):
    torch.testing.assert_close(
        load_file(out / "model.safetensors"), load_file(expected / "model.safetensors"), rtol=0, atol=tolerance
    )
    assert (out / "accuracy.txt").read_text() == (expected / "accuracy.txt").read_text()


@pytest.mark.alone
def test_twenty_kills_change_no_bit(tmp_path):
    flags = ["--epochs", 100, "--checkpoint-every", 3, "--per-rank"]
    succeed(command(2, tmp_path / "whole", *flags, "--checkpoint-every", 10_000))
    out = tmp_path / "killed"
    chance = random.Random(11)
    starts, kills_during_a_save = [], 0
    for kill in range(20):
        with Job(command(2, out, *flags, "--resume", "--pause", 0.01, "--ballast", 8 << 20)) as job:
            ranks = [job.wait_for(rf"rank {rank} is process (\d+) from iteration (\d+)\n") for rank in range(2)]
            starts.append(int(ranks[0][2]))
            time.sleep(chance.uniform(0, 0.3))
            if kill % 2 == 0:
                wait_until(lambda: any(out.glob("checkpoints/.partial-*")), "a save")
                time.sleep(chance.uniform(0, 0.005))
            victims = [job.process.pid, *(int(rank[1]) for rank in ranks)]
            os.kill(chance.choice(victims), signal.SIGKILL)
            assert job.finish(15).status != 0
        assert "damaged" not in job.output
        kills_during_a_save += any(out.glob("checkpoints/.partial-*"))
    assert kills_during_a_save >= 3
    assert starts == sorted(starts)
    assert len(set(starts)) >= 10

    succeed(["lockstep", "inspect", out])
    succeed(command(2, out, *flags, "--resume", "--checkpoint-every", 10_000))
    assert_same_result(out, tmp_path / "whole")
    assert not any(out.glob("checkpoints/.partial-*"))


@pytest.mark.parametrize("optimizer", ["sharded", "torch"])
def test_a_restarted_job_resumes_by_itself(tmp_path, optimizer):
    succeed(command(2, tmp_path / "whole", "--optimizer", optimizer))
    flags = ["resumable", "--out", tmp_path / "revived", "--optimizer", optimizer, "--crash-at", 19, "--pause", 0.02]
    output = succeed([*launch(2, "--max-restarts", 1), *flags]).output
    assert "rank 1 was killed by signal 9" in output
    assert "from iteration 16" in output
    assert_same_result(tmp_path / "revived", tmp_path / "whole")

    # A restart must not turn the refusal to reuse a folder into a resume.
    again = run([*launch(2, "--max-restarts", 1), *flags])
    assert again.status != 0
    assert again.output.count("holds checkpoints of an earlier run") == 2


def test_torchrun_restarts_resume_their_own_run_and_no_other(tmp_path):
    program = ["resumable", "--out", tmp_path, "--crash-at", 19, "--pause", 0.02]
    assert "from iteration 16" in succeed([*torchrun(2, "--max-restarts", 1), *program]).output
    again = run([*torchrun(2, "--max-restarts", 1), *program])
    assert again.status != 0
    assert "from iteration" not in again.output


@pytest.mark.parametrize("counts", [(0, 1), (1, 0)])
def test_nodes_whose_torchruns_count_restarts_differently_meet_and_resume(tmp_path, counts):
    store = torch.distributed.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)
    agent = {"TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_USE_AGENT_STORE": True, "WORLD_SIZE": 2}
    agent |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}

    def attempt(restarts, *flags):
        with ExitStack() as stack:
            program = ["resumable", "--out", tmp_path, "--timeout", 20, *flags]
            places = [{"RANK": rank, "TORCHELASTIC_RESTART_COUNT": count} for rank, count in enumerate(restarts)]
            ranks = [stack.enter_context(Job(program, agent | place)) for place in places]
            assert [rank.finish().status for rank in ranks] == [0, 0], ranks[0].output + ranks[1].output
        return ranks[0].output

    attempt((0, 0), "--max-iters", 8)
    assert "from iteration 8" in attempt(counts)


@pytest.mark.parametrize("optimizer", ["sharded", "torch"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_checkpoint_of_two_ranks_resumes_on_others(tmp_path, ranks, optimizer):
    flags = ["--dropout", 0, "--optimizer", optimizer]
    succeed(command(2, tmp_path / "whole", *flags))
    out = tmp_path / "moved"
    succeed(command(2, out, *flags, "--max-iters", 24))
    before = samples_by_iteration(out)
    succeed(command(ranks, out, *flags, "--resume"))
    after = samples_by_iteration(out)

    assert sorted(before) + sorted(after) == list(range(1, 31))
    assert before | after == samples_by_iteration(tmp_path / "whole")
    assert sorted(index for iteration in range(21, 31) for index in (before | after)[iteration]) == list(range(58))
    assert_same_result(out, tmp_path / "whole", 1e-5)


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        (launch(2), signal.SIGTERM),
        (launch(2), signal.SIGINT),
        (launch(2), signal.SIGUSR1),
        ([*MPIRUN, "-np", 2], signal.SIGUSR1),
    ],
    ids=["SIGTERM", "SIGINT", "SIGUSR1", "mpirun-SIGUSR1"],
)
def test_a_signal_saves_and_stops(tmp_path, launcher, number):
    flags = ["--checkpoint-every", 10_000]
    succeed([*launcher, "resumable", "--out", tmp_path / "whole", *flags])
    out = tmp_path / "stopped"
    with Job([*launcher, "resumable", "--out", out, *flags, "--pause", 0.3]) as job:
        wait_until(lambda: sum(file.stat().st_size > 0 for file in out.glob("samples-*")) == 2, "the first iteration")
        job.process.send_signal(number)
        assert job.finish(15).status == 75, job.output
    stopped_at = int(re.search(r"Stopped by a signal after iteration (\d+)", job.output)[1])
    assert max(samples_by_iteration(out)) == stopped_at < 30
    assert (
        f"from iteration {stopped_at}\n" in succeed([*launcher, "resumable", "--out", out, *flags, "--resume"]).output
    )
    assert_same_result(out, tmp_path / "whole")


def test_a_second_ctrl_c_ends_a_lone_process_at_once(tmp_path):
    with Job(["resumable", "--out", tmp_path, "--pause", 600]) as job:
        wait_until(lambda: any(file.read_text() for file in tmp_path.glob("samples-*")), "the first iteration")
        job.process.send_signal(signal.SIGINT)
        time.sleep(0.3)
        assert job.process.poll() is None
        job.process.send_signal(signal.SIGINT)
        assert job.finish(5).status == 130


# How each was written, on 2 ranks and with --dropout 0 --max-iters 24.
FIXTURE_FLAGS = {
    "sharded": [],
    "torch": ["--optimizer", "torch"],
    "parameters": ["--shard", "parameters", "--per-rank", "--ballast", 8],
    "frozen": ["--frozen", FIXTURES / "frozen.safetensors"],
}


@pytest.mark.parametrize(
    "fixture", sorted(FIXTURES.glob("format-*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_checkpoints_of_every_format_still_resume(tmp_path, fixture):
    flags = ["--dropout", 0, *FIXTURE_FLAGS[fixture.name]]
    succeed(command(2, tmp_path / "whole", *flags))
    for ranks, more in [(2, []), (3, [] if fixture.name == "torch" else ["--shard", "parameters"])]:
        out = tmp_path / str(ranks)
        shutil.copytree(fixture, out / "checkpoints")
        assert "from iteration 24" in succeed(command(ranks, out, *flags, *more, "--resume")).output
        assert_same_result(out, tmp_path / "whole", 1e-5)


def test_the_format_is_as_documented_and_has_a_fixture(tmp_path):
    succeed(command(2, tmp_path, "--max-iters", 5))
    checkpoint = tmp_path / "checkpoints/checkpoint-000002-iteration-5"
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    assert manifest.pop("crc32") == zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    assert any((FIXTURES / f"format-{manifest['format']}").iterdir())
    assert set(manifest["parts"]) == {"engine", "generators", "model", "optimizer", "ballast", "Accuracy.accuracy"}
    assert manifest["parts"].pop("optimizer") == {
        "kind": "sharded",
        "ranks": [sum_of(checkpoint / f"rank-{rank}/optimizer.safetensors") for rank in range(2)],
    }
    for name, part in manifest["parts"].items():
        assert part == sum_of(checkpoint / f"{name}.safetensors")
    torch.testing.assert_close(load_file(checkpoint / "model.safetensors"), load_file(tmp_path / "model.safetensors"))


def sum_of(path):
    return {"bytes": path.stat().st_size, "crc32": zlib.crc32(path.read_bytes())}


def join_shares(checkpoint, part):
    """As the manual describes it."""
    whole, pieces = {}, defaultdict(list)
    for path in checkpoint.glob(f"rank-*/{part}.safetensors"):
        with safe_open(path, "pt") as file:
            places = json.loads(file.metadata()["lockstep.shares"])
        for name, values in load_file(path).items():
            if name in places:
                pieces[name].append(places[name] | {"values": values})
            else:
                whole[name] = values
    for name, shares in pieces.items():
        flat = torch.cat([share["values"] for share in sorted(shares, key=lambda share: share["start"])])
        whole[name] = flat.as_strided(shares[0]["shape"], shares[0]["strides"])
    return whole


def test_export_joins_the_shares_for_python(tmp_path):
    succeed(command(3, tmp_path, "--max-iters", 5, "--shard", "parameters", "--per-rank"))
    checkpoint = tmp_path / "checkpoints/checkpoint-000002-iteration-5"
    export = ["lockstep", "export", tmp_path]
    assert "exists" in run(export, cwd=tmp_path).output
    succeed([*export, tmp_path / "exported"])
    for found in (load_file(tmp_path / "exported"), join_shares(checkpoint, "model")):
        torch.testing.assert_close(found, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)

    succeed([*export, "--part", "optimizer"], cwd=tmp_path)
    state = load_file(tmp_path / "optimizer.safetensors")
    assert state["state.head.exp_avg"].shape == (11, 3)
    torch.testing.assert_close(state, join_shares(checkpoint, "optimizer"), rtol=0, atol=0)
    assert "rank-0/ballast.safetensors" in run([*export, "--part", "ballast"], cwd=tmp_path).output
    assert re.search(
        r"model, \d+ bytes, sharded\n.*\n.*head  float32\[11, 3\]", succeed(["lockstep", "inspect", checkpoint]).output
    )

    os.truncate(checkpoint / "rank-1/model.safetensors", 9)
    refused = run([*export, tmp_path / "torn"])
    assert (refused.status, (tmp_path / "torn").exists()) == (1, False)
    assert "rank-1/model.safetensors" in refused.output


def test_a_share_that_one_rank_cannot_write_is_named_and_loses_nothing(tmp_path):
    flags = ["--shard", "parameters", "--per-rank", "--ballast", 1 << 20, "--resume", "--no-shared-memory"]
    succeed(command(2, tmp_path, *flags, "--max-iters", 4))
    limited = ["sh", "-c", '[ "$RANK" = 0 ] || ulimit -f 100; exec "$@"', "sh"]
    job = run([*launch(2), *limited, "resumable", "--out", tmp_path, *flags])
    assert job.status == 1
    assert re.search(r"iteration 8 was not saved, and earlier ones are intact: on rank 1, .*ballast", job.output)
    assert not any(tmp_path.glob("checkpoints/.partial-*"))
    assert "from iteration 4" in succeed(command(2, tmp_path, *flags)).output


def test_damage_is_named_by_inspect_and_on_resume(tmp_path):
    succeed(command(1, tmp_path, "--max-iters", 5))
    newest = tmp_path / "checkpoints/checkpoint-000002-iteration-5"
    listing = succeed(["lockstep", "inspect", newest]).output
    assert ": ok, iteration 5, epoch 1, format 3" in listing
    assert "hidden  float32[6, 11]" in listing
    assert "hidden  float32[6, 11]" in succeed(["lockstep", "inspect", tmp_path / "model.safetensors"]).output

    with (newest / "model.safetensors").open("r+b") as file:
        file.seek(-3, os.SEEK_END)
        file.write(b"???")
    inspected = run(["lockstep", "inspect", tmp_path / "checkpoints"])
    assert inspected.status == 1
    assert re.search(r"iteration-5: damaged: .*model.safetensors.*checksum.*\n.*iteration-4: ok", inspected.output)
    assert run(["lockstep", "inspect", tmp_path / "absent"]).status == 1

    output = succeed(command(1, tmp_path, "--resume")).output
    assert f"passing over the damaged checkpoint '{newest}'" in output
    assert "from iteration 4" in output
    assert (newest / "model.safetensors").exists()


def test_a_full_disk_is_reported_and_loses_nothing(tmp_path):
    if run(["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", tmp_path]).status != 0:
        pytest.skip("a small file system cannot be mounted here")
    # There is room for one checkpoint, and the old one goes only when the new one is whole.
    script = 'mount -t tmpfs -o size=1500k tmpfs "$0" && { "$@"; echo "status $?"; lockstep inspect "$0"; }'
    output = succeed(
        ["unshare", "--mount", "sh", "-c", script, tmp_path, *command(2, tmp_path, "--ballast", 1 << 20)]
    ).output
    assert re.search(r"iteration 8 was not saved, and earlier ones are intact: .*No space left on device", output)
    assert "[rank 0] error: the run's last checkpoint, of iteration 16, could not be saved" in output
    assert "status 1" in output
    assert ": ok, iteration 4," in output
