"""What is the same for every task: the recipe, the best weights, and a job that is killed and run again."""

import json
import math
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import jobs
import lockstep_export

ROWS = 40


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(6, 8, bias=False), torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
    )


def save_rows(folder, features, targets):
    folder.mkdir(parents=True)
    np.save(folder / "features.npy", features.numpy())
    np.save(folder / "targets.npy", targets.numpy())
    return folder


@pytest.fixture(scope="module")
def rows():
    features = torch.randn(ROWS, 6, generator=torch.Generator().manual_seed(1))
    return features, features[:, :2] * 2 + 1


@pytest.fixture(scope="module")
def keys(tmp_path_factory, rows):
    """A job whose every batch is all its data, so that the order does not matter."""
    folder = tmp_path_factory.mktemp("whole")
    lockstep_export.export(network(), rows[0][:4], folder / "model.pt2", check=False)
    splits = {name: save_rows(folder / name, *rows) for name in ("data", "validation")}
    return {"model": folder / "model.pt2", "batch_size": ROWS} | splits


def eager_run(rows, make_optimizer, factors, clip, frozen=False):
    """The weights and the validation loss after each step."""
    model = network()
    by_decay = [[each for each in model.parameters() if (each.dim() > 1) == decays] for decays in (True, False)]
    optimizer = make_optimizer([{"params": by_decay[0]}, {"params": by_decay[1], "weight_decay": 0}])
    peak = optimizer.param_groups[0]["lr"]
    course = []
    for factor in factors:
        for group in optimizer.param_groups:
            group["lr"] = peak * factor
        model.train(not frozen).zero_grad()
        torch.nn.functional.mse_loss(model(rows[0]), rows[1]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        optimizer.step()
        loss = torch.nn.functional.mse_loss(model.eval()(rows[0]), rows[1]).item()
        course.append(({name: tensor.clone() for name, tensor in model.state_dict().items()}, loss))
    return course


COSINE = [0, 0.5, *((1 + math.cos(math.pi * step / 6)) / 2 for step in range(6))]
RECIPES = {
    "adamw": (
        {"ranks": 3, "lr": 0.03, "weight_decay": 0.5, "warmup": 0.25},
        lambda groups: torch.optim.AdamW(groups, lr=0.03, weight_decay=0.5),
        COSINE,
    ),
    "sgd": (
        {"optimizer": "sgd", "lr": 0.1, "weight_decay": 0.01, "schedule": "linear", "warmup": 4, "clip": 0.5},
        lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.01),
        [0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25],
    ),
    "adam": (
        {"ranks": 2, "optimizer": "adam", "lr": 0.02, "schedule": "constant", "warmup": 0}
        | {"batch_norm": "frozen", "micro_batch_size": 7, "shard": "parameters"},
        lambda groups: torch.optim.Adam(groups, lr=0.02),
        [1] * 8,
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_the_recipe_is_that_of_eager_pytorch(tmp_path, train, keys, rows, name):
    recipe, make_optimizer, factors = RECIPES[name]
    run = train(tmp_path / "out", epochs=8, **keys, **recipe)
    course = eager_run(rows, make_optimizer, factors, recipe.get("clip"), frozen="batch_norm" in recipe)

    curves = run.summary["curves"]
    assert [point["loss"] for point in curves["validation"]] == pytest.approx([loss for _, loss in course], rel=1e-4)
    assert [point["lr"] for point in curves["training"]] == pytest.approx([recipe["lr"] * each for each in factors])
    weights, loss = min(course, key=lambda step: step[1])
    torch.testing.assert_close(load_file(run.weights), weights, rtol=1e-3, atol=1e-5)
    assert run.summary["validation_loss"] == pytest.approx(loss, rel=1e-4)
    assert run.summary["steps"] == 8


def test_the_result_has_the_best_weights_and_not_the_last(tmp_path, train, keys, rows):
    halfway = save_rows(tmp_path / "validation", rows[0], rows[1] * 0.3)
    job = keys | {"validation": halfway, "epochs": 20, "lr": 0.05, "schedule": "constant"}
    run = train(tmp_path / "out", **job)
    losses = [point["loss"] for point in run.summary["curves"]["validation"]]
    assert 1 < run.summary["best_step"] == 1 + np.argmin(losses) < 20

    model = network().eval()
    model.load_state_dict(load_file(run.weights))
    loss = torch.nn.functional.mse_loss(model(rows[0]), rows[1] * 0.3).item()
    assert (min(losses), run.summary["validation_loss"]) == pytest.approx((loss, loss), rel=1e-5)
    last = max((tmp_path / "out/checkpoints").glob("checkpoint-*"))
    assert json.loads((last / "manifest.json").read_text())["iteration"] == 20

    # Without that checkpoint, it ends with the best weights that it still has, and keeps a model/ that it finds.
    (best,) = run.out.glob(f"checkpoints/*-iteration-{run.summary['best_step']}")
    shutil.rmtree(best)
    (run.out / "summary.json").unlink()
    (run.out / "model/card.md").write_text("mine")
    run = train(run.out, **job)
    assert run.summary["validation_loss"] == pytest.approx(losses[run.summary["best_step"] - 1], rel=1e-5)
    assert (run.out / "model.former/card.md").read_text() == "mine"


def test_preparing_under_a_launcher_leaves_the_dropout_masks_alone(
    tmp_path, train, train_command, small_model, class_data
):
    job = {"model": small_model, "data": class_data, "epochs": 2, "ranks": 2}
    jobs.succeed([*jobs.launch(2), *train_command(tmp_path / "joined", **job)])
    alone = train(tmp_path / "alone", **job)
    assert (tmp_path / "joined/model/model.safetensors").read_bytes() == alone.weights.read_bytes()


def test_a_run_that_ends_within_an_epoch_is_validated_there(tmp_path, train, keys):
    summary = train(tmp_path / "out", **(keys | {"batch_size": 8}), max_steps=7, warmup=100, log="csv").summary
    assert [point["step"] for point in summary["curves"]["validation"]] == [5, 7]
    assert (summary["steps"], summary["epochs"]) == (7, 2)
    assert "validation/loss" in next((tmp_path / "out").rglob("scalars.csv")).read_text()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"micro_batch_size": 4}, "batch_norm=frozen"),
        ({"exact": 8, "batch_norm": "synchronized"}, "Choose local or frozen"),
        ({"exact": 8, "micro_batch_size": 4}, "lower 'exact'"),
        ({"head_lr": 0.5}, "no new head"),
        ({"optimizer": "sgd", "lr": 1e6, "epochs": 50}, "has diverged"),
    ],
)
def test_a_job_that_cannot_work_gives_no_model(tmp_path, train_command, keys, wrong, message):
    job = jobs.run(train_command(tmp_path / "out", **keys, **wrong))
    assert job.status != 0
    assert message in job.output
    assert not (tmp_path / "out/model").exists()


@pytest.mark.parametrize(
    ("mode", "ranks", "stop"),
    [({}, (2, 2, 2), signal.SIGKILL), ({}, (2, 2, 2), signal.SIGTERM), ({"exact": 2}, (1, 2, 3), signal.SIGKILL)],
)
def test_a_job_that_is_killed_and_run_again_ends_with_the_same_bits(
    tmp_path, train, train_command, small_model, class_data, mode, ranks, stop
):
    job = {"model": small_model, "data": class_data, "batch_size": 6, "epochs": 40, "checkpoint_every": 37} | mode
    whole = train(tmp_path / "whole", **job, ranks=ranks[0])

    out = tmp_path / "out"
    with jobs.Job(train_command(out, **job, ranks=ranks[1])) as first:
        jobs.wait_until(lambda: list(out.glob("checkpoints/checkpoint-*")), lambda: first.output)
        for process in first.processes() if stop == signal.SIGKILL else [first.process.pid]:
            os.kill(process, stop)
        first.finish()
    assert not (out / "summary.json").exists()
    resumed = train(out, **job, ranks=ranks[2])

    assert "Resuming from" in resumed.job.output
    assert resumed.weights.read_bytes() == whole.weights.read_bytes()
    for key in ("curves", "best_step", "validation_loss", "validation_accuracy", "per_class"):
        assert resumed.summary[key] == whole.summary[key]
