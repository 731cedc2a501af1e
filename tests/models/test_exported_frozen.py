"""An exported model's frozen weights: one copy on a node, and none in a checkpoint."""

import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.export import Dim

from exported import save_stock
from jobs import Job, assert_one_error, launch, name_of, run, succeed

WIDTH = 256


def export(path, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3))
    model[2].weight = model[0].weight
    model[:3].requires_grad_(False)
    return save_stock(model, path, (torch.ones(4, WIDTH),), dynamic_shapes=({0: Dim.AUTO},))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    export(folder / "first.pt2")
    export(folder / "other.pt2", seed=1)
    save_file({"0": torch.randn(24, WIDTH), "1": torch.arange(24) % 3}, folder / "data.safetensors")
    return folder


@pytest.fixture
def model(files, tmp_path):
    return Path(shutil.copy(files / "first.pt2", tmp_path / "model.pt2"))


def command(ranks, files, model, out, *flags):
    job = ["exported_job", "--model", model, "--data", files / "data.safetensors", "--batch-size", 6, "--checkpoints"]
    return [*launch(ranks), *job, "--out", out, *flags]


def test_an_exact_run_resumes_and_exports_from_a_checkpoint_that_only_names_them(files, model, tmp_path):
    out, whole = tmp_path / "run", tmp_path / "whole"
    # Sharded parameters are not mapped.
    succeed(command(2, files, model, whole, "--exact", 2, "--shard", "parameters"))
    succeed(command(3, files, model, out, "--exact", 2, "--max-iters", 2))
    for folder in (out, whole):
        assert sum(file.stat().st_size for file in folder.glob("checkpoints/**/*.safetensors")) < WIDTH * WIDTH
    assert f"2.weight  float32[256, 256], left in '{model}'" in succeed(["lockstep", "inspect", out]).output

    moved = model.rename(tmp_path / "moved.pt2")
    shutil.copy(files / "other.pt2", model)
    job = run(command(2, files, model, out, "--exact", 2))
    assert_one_error(job, "does not fit")
    assert f"the frozen '0.bias' of 'model' has other values in '{model}'" in job.output
    assert f"left out, and no longer in '{model}'" in succeed(["lockstep", "inspect", out]).output
    refused = run(["lockstep", "export", whole, tmp_path / "exported"])
    assert (refused.status, (tmp_path / "exported").exists()) == (1, False)
    assert "--frozen-from" in refused.output

    succeed(command(1, files, moved, out, "--exact", 2))
    succeed(["lockstep", "export", "--frozen-from", moved, whole, tmp_path / "exported"])
    expected = (whole / "model.safetensors").read_bytes()
    assert (out / "model.safetensors").read_bytes() == expected
    torch.testing.assert_close(load_file(tmp_path / "exported"), load_file(whole / "model.safetensors"), rtol=0, atol=0)


def kib_mapped(process, path, field):
    mappings = re.findall(
        rf"{re.escape(str(path))}\n(?:.*\n)*?{field}: +(\d+)", Path(f"/proc/{process}/smaps").read_text()
    )
    return sum(map(int, mappings))


def test_four_ranks_hold_one_copy_and_stop_if_it_is_overwritten(files, model, tmp_path):
    save_file({"0": torch.randn(20_000, WIDTH), "1": torch.arange(20_000) % 3}, tmp_path / "data.safetensors")
    with Job(command(4, tmp_path, model, tmp_path)) as job:
        job.wait_for("Stepped")
        ranks = [process for process in job.processes() if name_of(process) == "exported_job"]
        assert len(ranks) == 4
        matrix = WIDTH * WIDTH * 4 // 1024
        assert all(kib_mapped(rank, model, "Rss") >= matrix for rank in ranks)
        assert sum(kib_mapped(rank, model, "Pss") for rank in ranks) <= 1.3 * matrix
        assert sum(kib_mapped(rank, model, "Anonymous") for rank in ranks) == 0

        shutil.copyfile(files / "other.pt2", model)
        job.finish()
    assert job.status in (1, 128 + signal.SIGBUS)
    assert re.search("was written to.* while|file of frozen weights", job.output)
    assert not any(tmp_path.glob("checkpoints/checkpoint-*"))
    assert not (tmp_path / "model.safetensors").exists()
