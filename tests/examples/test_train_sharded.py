"""Models that do not fit a rank's memory."""

import filecmp
import json
import math
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import lockstep_export
from jobs import launch, run, succeed

pytestmark = pytest.mark.timeout(600)

TEXT = " ".join(f"The {number}th café had {number * 7 % 31} chairs." for number in range(8))


@pytest.fixture(autouse=True)
def _remove_gigabytes(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def capped(mebibytes):
    """Four ranks, of which none can have more private memory. Shared memory would not count, so they have none."""
    return [*launch(4), "sh", "-c", f'ulimit -d {mebibytes << 10}; exec "$@" --no-shared-memory', "sh"]


def test_a_gpt_that_cannot_start_unsharded_trains_saves_and_resumes(tmp_path):
    """Its parameters, gradients and moments take 1,300 MiB."""
    (tmp_path / "text").write_text(TEXT)
    shape = ["--layers", 12, "--heads", 12, "--width", 768, "--context", 16, "--batch-size", 4, "--sample", 1]
    command = [*capped(750), "train_gpt", "--text", tmp_path / "text", *shape, "--out", tmp_path, "--resume"]
    refused = run([*command, "--max-iters", 1], timeout=200)
    assert refused.status != 0
    assert re.search("allocate memory|bad_alloc", refused.output)
    assert "Training on" not in refused.output

    command += ["--shard", "parameters", "--lr", 1e-4, "--max-iters", 2, "--checkpoint-every", 1]
    assert "optimizer 813.1, gradients 569.2, parameters 325.3 (in use)" in succeed(command, timeout=250).output
    assert json.loads((tmp_path / "summary.json").read_text())["validation_loss"] < math.log(256) - 0.5
    uninterrupted = (tmp_path / "model.safetensors").rename(tmp_path / "uninterrupted")
    for checkpoint in tmp_path.glob("checkpoints/*-iteration-2"):
        shutil.rmtree(checkpoint)
    assert "after iteration 1" in succeed(command, timeout=250).output
    assert filecmp.cmp(tmp_path / "model.safetensors", uninterrupted, shallow=False)


def test_an_exported_model_larger_than_a_ranks_memory_loads_weights_trains_and_is_exported(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1536, 1536, bias=False) for _ in range(64)), nn.Linear(1536, 3))
    model[:-1].requires_grad_(False)
    data = {"input": torch.randn(8, 1536), "labels": torch.arange(8) % 3}
    lockstep_export.export(model, data["input"], tmp_path / "model.pt2", check=False)
    plan = succeed(["lockstep", "inspect", tmp_path / "model.pt2", "--ranks", 4]).output
    assert re.search(r"gradients +576\.0 +0\.0 +0\.0 +576\.0\nparameters +144\.0 ", plan)
    for layer in model[:-1]:
        layer.weight.mul_(3**0.5)
    save_file(model.state_dict(), tmp_path / "weights")
    save_file(data, tmp_path / "data")

    files = [word for name in ("data", "weights") for word in (f"--{name}", tmp_path / name)]
    command = [*capped(500), "exported_job", "--model", tmp_path / "model.pt2", *files, "--out", tmp_path]
    command += ["--batch-size", 8, "--lr", 0.01, "--checkpoints"]
    assert re.search("allocate memory|bad_alloc", run(command, timeout=200).output)
    succeed([*command, "--shard", "parameters"], timeout=250)
    succeed(["sh", "-c", 'ulimit -d 400000; exec "$@"', "sh", "lockstep", "export", tmp_path, tmp_path / "exported"])

    nn.functional.cross_entropy(model(data["input"]), data["labels"]).backward()
    torch.optim.SGD(model[-1].parameters(), lr=0.01).step()
    assert model[-1].weight.grad.abs().max() > 0.1
    for name in ("model.safetensors", "exported"):
        torch.testing.assert_close(load_file(tmp_path / name), model.state_dict(), rtol=0, atol=1e-5)
