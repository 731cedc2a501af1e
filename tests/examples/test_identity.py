"""Ranks, newcomers and resumes that are not of the same job are told so, and those that are go on."""

import io
import random
import re
import shutil
import signal
import tarfile

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from jobs import Job, assert_one_error, free_port, launch, run, succeed

GPT = ["train_gpt", "--layers", 1, "--width", 16, "--context", 8, "--batch-size", 4, "--sample", 0, "--exact", 2]


@pytest.fixture
def texts(tmp_path):
    """Two of one size, and a copy of the first."""
    for seed, name in enumerate(("first", "second")):
        (tmp_path / name).write_text("".join(random.Random(seed).choices("abcdefgh ", k=4000)))
    shutil.copy(tmp_path / "first", tmp_path / "copy")
    return tmp_path


def with_odd_rank(command, *odd_flags):
    """Two ranks, of which the second has more flags. The last value of a flag counts."""
    more = " ".join(map(str, odd_flags))
    return [*launch(2), "sh", "-c", f'[ "$RANK" = 0 ] && exec "$@"; exec "$@" {more}', "sh", *command]


@pytest.mark.parametrize(
    ("odd_flags", "difference"),
    [
        (["--text", "second"], "the data: checksum"),
        (["--heads", 2], "--heads: not given on rank 0, but 2 on rank 1"),
        (["--clip", 0.5], "--clip: 1 on rank 0, but 0.5 on rank 1"),
        (["--precision", "bf16"], "--precision: 'fp32' on rank 0, but 'bf16' on rank 1"),
    ],
    ids=["text", "heads", "clip", "precision"],
)
def test_ranks_with_other_data_or_flags_do_not_train(texts, odd_flags, difference):
    job = run(with_odd_rank([*GPT, "--text", "first", "--out", "out", "--max-iters", 2], *odd_flags), cwd=texts)
    assert_one_error(job, "the ranks differ in " + difference)
    assert not (texts / "out").exists()


def test_paths_ranks_and_length_may_differ_but_the_heads_may_not(texts):
    command = [*GPT, "--text", "first", "--out", "out", "--checkpoint-every", 2]
    succeed(
        with_odd_rank([*command, "--max-iters", 2], "--text", "copy", "--out", "elsewhere", "--timeout", 99), cwd=texts
    )
    output = succeed([*command, "--text", "copy", "--max-iters", 4, "--resume"], cwd=texts).output
    assert "after iteration 2" in output
    assert not re.search("warning|change", output)
    refused = run([*command, "--max-iters", 6, "--resume", "--heads", 2], cwd=texts)
    assert_one_error(refused, "the graph of 'model': GPT-2(heads=4", "GPT-2(heads=2")


def test_a_newcomer_with_another_text_is_turned_away_and_changes_nothing(texts):
    # With one name, the launchers admit other arguments, so it is the ranks that find the difference.
    endpoint = ["--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-id", "shared"]
    launcher = launch(1, "--nnodes", "1:2", *endpoint, "--last-call", 0)
    command = [*GPT, "--max-iters", 1_000_000, "--warm-up", 0, "--checkpoint-every", 50]
    with Job([*launcher, *command, "--text", "first", "--out", "a"], cwd=texts) as first:
        first.wait_for("At the checkpoint of iteration")
        second = run([*launcher, *command, "--text", "second", "--out", "b"], cwd=texts, timeout=60)
        assert_one_error(second, "the ranks differ in the data")
        assert not (texts / "b").exists()
        iteration, fingerprint = first.wait_for(
            r"(?s)Resuming.*?iteration (\d+), the weights' fingerprint is (\w+)"
        ).groups()
        first.process.send_signal(signal.SIGTERM)
        assert first.finish().status == 75
    with Job([*command, "--text", "first", "--out", "alone"], cwd=texts) as alone:
        assert alone.wait_for(rf"iteration {iteration}, the weights' fingerprint is (\w+)\n")[1] == fingerprint


def test_shards_are_known_by_their_samples_however_they_are_packed(tmp_path):
    for folder, mode, first in (("plain", "w", 0), ("packed", "w:gz", 0), ("other", "w", 1)):
        (tmp_path / folder).mkdir()
        with tarfile.open(tmp_path / folder / "part.tar", mode) as tar:
            for label in range(first, first + 8):
                member = tarfile.TarInfo(f"{label - first}.cls")
                member.size, member.mtime = 1, len(folder)
                tar.addfile(member, io.BytesIO(str(label).encode()))
    command = ["data_job", "--shards", "plain/part.tar", "--out", "out"]
    assert_one_error(run(with_odd_rank(command, "--shards", "other/part.tar"), cwd=tmp_path), "differ in the data")
    succeed(with_odd_rank(command, "--shards", "packed/part.tar"), cwd=tmp_path)


class Classifier(nn.Module):
    def __init__(self, activation=torch.relu, shift=0.5):
        super().__init__()
        self.head, self.activation = nn.Linear(3, 2), activation
        self.register_buffer("shift", torch.full((3,), shift), persistent=False)

    def forward(self, images):
        return self.head(self.activation(images.mean((2, 3)) + self.shift))


def export(model, path, rows=2):
    example, dynamic = torch.zeros(rows, 3, 8, 8), {0: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=(dynamic,)), path)
    return path


def test_a_resume_follows_a_moved_model_and_refuses_another_graph(tmp_path):
    def resume(iterations, model, seed=0):
        images = torch.rand(12, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
        save_file({"0": images, "1": torch.arange(12) % 2}, tmp_path / "data")
        files = ["--model", model, "--data", tmp_path / "data", "--out", tmp_path / "out"]
        return run(["exported_job", *files, "--batch-size", 2, "--checkpoints", "--max-iters", iterations])

    assert resume(2, export(Classifier(), tmp_path / "first.pt2")).status == 0
    again = export(Classifier(), tmp_path / "again.pt2", rows=5)
    job = resume(3, again)
    assert (job.status, "after iteration 2" in job.output) == (0, True), job.output
    assert re.findall("a change in ([^:]*)", job.output) == ["--max-iters"]

    for other in (Classifier(activation=torch.tanh), Classifier(shift=0.25)):
        assert_one_error(resume(4, export(other, tmp_path / "other.pt2")), "another job", "the graph of 'model'")
    assert "a change in the data: checksum" in resume(4, again, seed=1).output


def test_a_resume_with_another_rate_says_so_and_uses_it(texts):
    command = [*GPT, "--text", "first", "--out", "out", "--warm-up", 0, "--checkpoint-every", 4]
    succeed([*command, "--max-iters", 4, "--lr", 0.001], cwd=texts)
    output = succeed([*command, "--max-iters", 6, "--lr", 0.004, "--resume"], cwd=texts).output
    assert "a change in --lr: 0.001 in the saved run, and 0.004 in this one" in output
    # The fifth step of six, on a cosine from the new peak to a tenth of it.
    assert float(re.search(r"The learning rate in use is ([\d.]+)", output)[1]) == pytest.approx(0.0004 + 0.0036 / 4)
