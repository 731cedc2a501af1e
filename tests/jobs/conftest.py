"""Small jobs of the task `supervised`, which need no Python once their model is exported."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import jobs

ROWS, FEATURES, OUTPUTS = 100, 6, 3


@dataclass
class Trained:
    """A `lockstep train` that has ended."""

    job: jobs.Job
    out: Path

    @property
    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    @property
    def weights(self):
        return self.out / "model" / "model.safetensors"


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """A .pt2 file of an MLP with dropout, from 6 features to 3 outputs."""
    import torch

    import lockstep_export

    torch.manual_seed(0)
    layers = [torch.nn.Linear(FEATURES, 16), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(16, OUTPUTS)]
    path = tmp_path_factory.mktemp("model") / "small.pt2"
    lockstep_export.export(torch.nn.Sequential(*layers), torch.randn(2, FEATURES), path, check=False)
    return path


def linear_data(folder, as_targets):
    generator = np.random.default_rng(0)
    features = generator.normal(size=(ROWS, FEATURES)).astype(np.float32)
    np.save(folder / "features.npy", features)
    np.save(folder / "targets.npy", as_targets(features @ generator.normal(size=(FEATURES, OUTPUTS))))
    return folder


@pytest.fixture(scope="session")
def regression_data(tmp_path_factory):
    """A folder of 100 rows for `small_model`, whose targets are 3 numbers each."""
    return linear_data(tmp_path_factory.mktemp("regression"), lambda scores: scores.astype(np.float32))


@pytest.fixture(scope="session")
def class_data(tmp_path_factory):
    """The same, with one of 3 classes for each row."""
    return linear_data(tmp_path_factory.mktemp("classes"), lambda scores: scores.argmax(1))


@pytest.fixture(scope="session")
def train_command():
    """`train_command(out, model=..., data=..., lr=0.1)` is that command line, on one rank unless `ranks` is given."""

    def command(out, **keys):
        keys = {"task": "supervised", "ranks": 1, "out": out} | keys
        words = {key: json.dumps(value) if isinstance(value, bool) else value for key, value in keys.items()}
        return ["lockstep", "train", *(f"{key}={value}" for key, value in words.items() if value is not None)]

    return command


@pytest.fixture(scope="session")
def train(train_command):
    """`train(out, **keys)` runs it, and asserts that it succeeds."""
    return lambda out, **keys: Trained(jobs.succeed(train_command(out, **keys)), Path(out))
