"""The task `supervised`: its losses beside plain PyTorch, arrays as people save them, and its results."""

import copy
import csv
import functools
import json
import re
import subprocess
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import jobs
import lockstep_export

ROWS = 20
STEPS = 4
# Each step takes all rows, so their order does not matter.
PLAIN_SGD = {"optimizer": "sgd", "lr": 0.05, "weight_decay": 0, "schedule": "constant", "warmup": 0}
PLAIN_SGD |= {"batch_size": ROWS, "max_steps": STEPS}

torch.manual_seed(0)
X = torch.randn(ROWS, 6)
VALUES = X[:, :3] * 2 + 1
LABELS = X[:, :3].argmax(1)
MASK = (torch.rand(ROWS, 3) < torch.rand(ROWS, 1)).index_fill(0, torch.arange(8), False)  # Empty for a whole share.
PICTURES = torch.randn(ROWS, 2, 4, 5)
IDS = torch.randint(7, (ROWS, 4))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class WithOwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 3)

    def forward(self, x, gain, labels):
        logits = self.linear(x) * gain
        return {"loss": functional.cross_entropy(logits, labels, label_smoothing=0.1), "logits": logits}


class Squeezing(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


def masked_error(predictions, targets, mask):
    return ((predictions - targets.nan_to_num()).square() * mask).sum() / mask.sum()


def weighted_error(predictions, targets, mask):
    count = mask.sum()
    return {"loss": ((predictions - targets).abs() * mask).sum() / count.clamp(min=1), "loss_weight": count}


def two_means(predictions, targets):
    return functional.mse_loss(predictions, targets) + 0.5 * functional.l1_loss(predictions, targets)


def root_of_mean(predictions, targets):
    return functional.mse_loss(predictions, targets).sqrt()


def two_counts(predictions, targets, mask):
    return masked_error(predictions, targets, mask) + predictions.square().mean()


MODULES = {
    "three": (nn.Linear(6, 3), [X]),
    "one": (nn.Linear(6, 1), [X]),
    "squeezing": (Squeezing(6, 1), [X]),
    "pixels": (nn.Conv2d(2, 3, 1), [PICTURES]),
    "tagger": (nn.Embedding(7, 3), [IDS]),
    "with_loss": (WithOwnLoss(), [X, VALUES, LABELS]),
    **{
        each.__name__: (Function(each), [X[:, 3:], VALUES, MASK]) for each in (masked_error, weighted_error, two_counts)
    },
    **{each.__name__: (Function(each), [X[:, 3:], VALUES]) for each in (two_means, root_of_mean)},
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")

    @functools.cache
    def file_of(name):
        module, example = MODULES[name]
        lockstep_export.export(module, example, folder / f"{name}.pt2", check=False)
        return folder / f"{name}.pt2"

    return lambda name: file_of(name) if name in MODULES else name


def save(folder, **arrays):
    folder.mkdir(parents=True)
    for name, values in arrays.items():
        np.save(folder / f"{name}.npy", values)
    return folder


def output_of(*words):
    done = subprocess.run(["lockstep", *words], capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def predictions_for(out, source):
    return list(csv.DictReader(output_of("predict", out, source).splitlines()))


def changed(values, place, value):
    values = np.array(values.numpy(), dtype=np.result_type(values.numpy(), np.array(value)))
    values[place] = value
    return values


@dataclass
class Case:
    model: str
    loss: str | None
    arrays: dict
    reference: object
    accuracy: object = None


def share_right(scores, labels):
    return scores.argmax(1).eq(labels)[labels >= 0].double().mean().item()


PIXEL_LABELS = (PICTURES[:, 0] > 0).long().masked_fill(PICTURES[:, 1] > 0.5, -100)
CASES = {
    "mse_of_doubles_in_fortran_order": Case(
        "three",
        None,
        {"features": np.asfortranarray(X.double()), "targets": VALUES.double()},
        lambda model: functional.mse_loss(model(X), VALUES),
    ),
    "l1_of_flat_targets": Case(
        "one", "l1", {"x": X, "targets": VALUES[:, 0]}, lambda model: functional.l1_loss(model(X), VALUES[:, :1])
    ),
    "labels_as_a_column_of_floats": Case(
        "three",
        None,
        {"x": X, "targets": LABELS.double()[:, None]},
        lambda model: functional.cross_entropy(model(X), LABELS),
        lambda model: share_right(model(X), LABELS),
    ),
    "pixels_of_which_some_are_ignored": Case(
        "pixels",
        None,
        {"x": PICTURES, "targets": PIXEL_LABELS.int()},
        lambda model: functional.cross_entropy(model(PICTURES), PIXEL_LABELS),
        lambda model: share_right(model(PICTURES), PIXEL_LABELS),
    ),
    "tags_with_their_classes_last": Case(
        "tagger",
        None,
        {"ids": IDS.numpy().astype(np.uint16), "targets": (IDS % 3).byte()},
        lambda model: functional.cross_entropy(model(IDS).mT, IDS % 3),
        lambda model: share_right(model(IDS).mT, IDS % 3),
    ),
    "own": Case(
        "with_loss",
        None,
        {"x": X, "gain": VALUES, "targets": LABELS},
        lambda model: model(X, VALUES, LABELS)["loss"],
        lambda model: share_right(model(X, VALUES, LABELS)["logits"], LABELS),
    ),
    "file_that_masks_nan": Case(
        "three",
        "masked_error",
        {"x": X, "targets": VALUES.masked_fill(~MASK, torch.nan), "mask": MASK},
        lambda model: masked_error(model(X), VALUES, MASK),
    ),
    "file_with_its_own_weight": Case(
        "three",
        "weighted_error",
        {"x": X, "targets": VALUES, "mask": MASK.byte()},
        lambda model: weighted_error(model(X), VALUES, MASK)["loss"],
    ),
    "file_of_two_means": Case("three", "two_means", {"x": X, "targets": VALUES}, lambda it: two_means(it(X), VALUES)),
}


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_a_loss_trains_as_in_pytorch(tmp_path, train, exported, name, ranks):
    case = CASES[name]
    for part in ("Train", "val"):
        save(tmp_path / "data" / part, **case.arrays)
    files = {"model": exported(case.model), "loss": exported(case.loss), "data": tmp_path / "data"}
    run = train(tmp_path / "out", **files, ranks=ranks, **PLAIN_SGD)

    model = copy.deepcopy(MODULES[case.model][0])
    optimizer = torch.optim.SGD(model.parameters(), PLAIN_SGD["lr"], momentum=0.9)
    for _ in range(STEPS):
        optimizer.zero_grad()
        case.reference(model).backward()
        optimizer.step()
    torch.testing.assert_close(load_file(run.weights), dict(model.state_dict()), rtol=0, atol=2e-6)
    assert run.summary["validation_loss"] == pytest.approx(case.reference(model).item(), rel=1e-5)
    assert run.summary.get("validation_accuracy") == (case.accuracy and pytest.approx(case.accuracy(model)))


GOOD = {"x": X, "targets": VALUES}
MISTAKES = {
    "no targets": ("three", None, {"x": X, "y": VALUES}, "no array 'targets': .* has the arrays 'x', 'y'"),
    "no input": ("with_loss", None, {"x": X, "targets": LABELS}, "no array 'gain' for the model's input 'gain'"),
    "unused": ("three", None, {"input": X, "targets": VALUES, "mask": MASK}, "nor the loss takes '.*mask.npy'"),
    "unequal rows": ("three", None, GOOD | {"x": X[1:]}, "targets.npy' has 20 rows, but .*x.npy' has 19"),
    "other width": ("three", None, GOOD | {"x": X[:, :5]}, r"x.npy' has the shape \[20, 5\], but \[N, 6\] is needed"),
    "broadcast": ("three", "mse", GOOD | {"targets": X[:, :1]}, r"targets.npy' has the shape \[20, 1\], but \[N, 3\]"),
    "nan": ("three", None, GOOD | {"x": changed(X, (17, 2), np.nan)}, "row 17 of .*x.npy' holds nan"),
    "overflow": ("three", None, GOOD | {"targets": changed(VALUES, (9, 1), 1e300)}, r"row 9 of .* holds 1e\+300"),
    "high label": (
        "three",
        None,
        GOOD | {"targets": changed(LABELS, 11, 3)},
        "row 11 .* holds 3, but labels from 0 to 2",
    ),
    "no label": ("three", None, GOOD | {"targets": changed(LABELS, 5, 0.5)}, "row 5 .* holds 0.5, but labels from 0"),
    "one class": ("one", "cross_entropy", GOOD | {"targets": LABELS * 0}, "two or more classes"),
    "high index": (
        "tagger",
        None,
        {"ids": changed(IDS, (13, 1), 7), "targets": IDS % 3},
        "row 13 of .*ids.npy' holds 7",
    ),
    "big-endian": ("three", None, GOOD | {"x": X.numpy().astype(">f4")}, "x.npy'.*not little-endian"),
    "objects": ("three", None, GOOD | {"targets": np.array([{}] * ROWS)}, "targets.npy'.*astype"),
    "few rows": ("three", None, {"x": X[:2], "targets": VALUES[:2]}, "2 rows are too few"),
    "unknown loss": ("three", "mae", GOOD, "loss=mae.*must be one of mse, l1"),
    "no own loss": ("three", "own", GOOD, "loss=own .*the model returns none"),
    "root": ("three", "root_of_mean", GOOD, "root_of_mean.pt2' would depend on how a batch is divided"),
    "two counts": ("three", "two_counts", GOOD | {"mask": MASK}, "two_counts.pt2' would depend on how a batch"),
}


@pytest.fixture
def assert_refused(tmp_path, train_command):
    def check(message, **keys):
        job = jobs.run(train_command(tmp_path / "out", **keys))
        assert job.status == 2, job.output
        assert re.search(message, job.output), job.output
        assert not (tmp_path / "out/checkpoints").exists()

    return check


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_before_training(tmp_path, assert_refused, exported, name):
    model, loss, arrays, message = MISTAKES[name]
    assert_refused(message, model=exported(model), loss=exported(loss), data=save(tmp_path / "data", **arrays))


def test_so_is_one_in_the_validation_data(tmp_path, assert_refused, exported):
    keys = {"model": exported("three"), "data": save(tmp_path / "data", **GOOD)}
    other = save(tmp_path / "other", x=changed(X, (19, 0), np.nan), targets=VALUES)
    assert_refused("row 19 of .*other/x.npy' holds nan", validation=other, **keys)


def test_a_zip_of_arrays_and_a_fixed_batch_size_get_advice(tmp_path, assert_refused, exported):
    np.savez(tmp_path / "data.npz", **GOOD)
    assert_refused("numpy.savez.*Unzip it", model=exported("three"), data=tmp_path / "data.npz")
    torch.export.save(torch.export.export(nn.Linear(6, 3), (X[:4],)), tmp_path / "fixed.pt2")
    message = "for batches of just 4 rows. Export it with lockstep_export.export"
    assert_refused(message, model=tmp_path / "fixed.pt2", data=save(tmp_path / "data", **GOOD))


def test_a_tenth_is_held_out_by_the_seed(tmp_path, train, exported):
    # The model stays as it is, so the loss tells which rows it is of.
    errors = (MODULES["three"][0](X) - VALUES).square().mean(1).detach()
    pairs = (errors[:, None] + errors) / 2
    save_file({"x": X, "targets": VALUES}, tmp_path / "data.safetensors")
    keys = {"model": exported("three"), "data": tmp_path / "data.safetensors", "lr": 0, "max_steps": 1}
    losses = set()
    for seed in (0, 1):
        summary = train(tmp_path / str(seed), seed=seed, **keys).summary
        assert (summary["train_samples"], summary["validation_samples"]) == (18, 2)
        assert (pairs - summary["validation_loss"]).abs().min() < 1e-5
        losses.add(summary["validation_loss"])
    assert len(losses) == 2


def test_a_squeezed_output_keeps_a_share_of_one_row(tmp_path, train, exported):
    data = save(tmp_path / "data", x=X, targets=VALUES[:, 0])
    run = train(tmp_path / "out", model=exported("squeezing"), data=data, validation=data, batch_size=19, epochs=1)
    model = Squeezing(6, 1)
    model.load_state_dict(load_file(run.weights))
    assert run.summary["validation_loss"] == pytest.approx(functional.mse_loss(model(X), VALUES[:, 0]).item(), rel=1e-5)


def test_a_model_with_its_own_loss_predicts_without_targets(tmp_path, train, exported):
    data = save(tmp_path / "data", x=X, gain=VALUES, targets=LABELS)
    run = train(tmp_path / "out", model=exported("with_loss"), data=data, validation=data, max_steps=2)
    assert "The validation data is the training data" in run.job.output
    model = WithOwnLoss()
    model.load_state_dict(load_file(run.weights))
    rows = predictions_for(run.out, save(tmp_path / "new", x=X, gain=VALUES))
    found = torch.tensor([[float(value) for value in row["prediction"].split()] for row in rows])
    torch.testing.assert_close(found, model(X, VALUES, LABELS)["logits"])


def test_a_function_is_exported_and_its_results_are_the_modules(tmp_path, train):
    source = "from torch.nn import *\ndef build(): return Sequential(Linear(6, 8), BatchNorm1d(8), Linear(8, 3))"
    (tmp_path / "net.py").write_text(source)
    counts = (X * 10).to(torch.int16)
    data = save(tmp_path / "data", counts=counts, targets=LABELS)
    run = train(tmp_path / "out", model=f"{tmp_path}/net.py:build", data=data, max_steps=5, validation=0.25)
    assert run.summary["classes"] == ["0", "1", "2"]

    exec(source, names := {})
    model = names["build"]().eval()
    model.load_state_dict(load_file(run.weights))
    logits = model(counts.float()).detach()
    rows = predictions_for(run.out, data / "counts.npy")
    assert [(int(row["input"]), int(row["prediction"])) for row in rows] == list(enumerate(logits.argmax(1).tolist()))
    assert [float(row["score"]) for row in rows] == pytest.approx(logits.softmax(1).amax(1).tolist(), rel=1e-5)
    scores = json.loads(output_of("evaluate", run.out, data))
    assert scores["validation_loss"] == pytest.approx(functional.cross_entropy(logits, LABELS).item(), rel=1e-5)
    assert scores["validation_accuracy"] == pytest.approx(share_right(logits, LABELS))

    np.save(tmp_path / "gaps.npy", changed(X, (6, 0), np.nan))
    job = jobs.run(["lockstep", "predict", run.out, tmp_path / "gaps.npy"])
    assert job.status != 0
    assert re.search("row 6 of .*gaps.npy' holds nan", job.output), job.output


def test_a_model_that_ends_in_a_softmax_is_refused(tmp_path, train_command, class_data):
    model = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.Softmax(1))
    lockstep_export.export(model, torch.randn(2, 6), tmp_path / "model.pt2", check=False)
    job = jobs.run(train_command(tmp_path / "out", model=tmp_path / "model.pt2", data=class_data))
    assert (job.status, "Remove its last softmax" in job.output) == (2, True)
