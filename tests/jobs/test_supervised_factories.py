"""Models that are named as `file.py:function`, and how their arguments are found among the arrays."""

import sys

import pytest
import torch
from safetensors.torch import save_file

import lockstep_export
from lockstep_jobs import factories, supervised
from lockstep_jobs.errors import JobError

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass
from torch import nn
from neighbouring_sizes import WIDTH

@dataclass
class Sizes:
    inputs: int = WIDTH

def build(num_classes=1):
    return nn.Linear(Sizes().inputs, num_classes)

def needy(depth): ...
def empty(): ...

def broken():
    return nn.Linear(WIDHT, 1)

class Tagger(nn.Embedding):
    def __init__(self):
        super().__init__(5, 2)

    def forward(self, ids, mask=None, labels=None):
        return super().forward(ids)
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    (tmp_path / "neighbouring_sizes.py").write_text("WIDTH = 4")
    (tmp_path / "model.py").write_text(SOURCE)
    yield tmp_path / "model.py"
    sys.modules.pop("neighbouring_sizes", None)


def test_a_function_gets_the_keywords_that_it_takes_and_leaves_no_files(file):
    assert factories.build(f"{file}:build", num_classes=3, pretrained=True).weight.shape == (3, 4)
    assert {path.name for path in file.parent.iterdir()} == {"model.py", "neighbouring_sizes.py"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("biuld", "has no function 'biuld'. Did you mean 'build'"),
        ("needy", "missing a required argument: 'depth'"),
        ("empty", "must return a torch.nn.Module, but it returned NoneType"),
        ("broken", r"failed:\n.*model.py\", line 18, in broken\n +return nn.Linear\(WIDHT, 1\)\n(.*\n)?NameError"),
        ("", "must name a file and a function"),
    ],
)
def test_a_mistake_shows_the_users_own_lines(file, name, message):
    with pytest.raises(JobError, match=message):
        factories.build(f"{file}:{name}")


@pytest.fixture
def example_for(file, monkeypatch):
    """The types of the arguments and of the keywords that the model would be exported with."""
    calls = []
    monkeypatch.setattr(lockstep_export, "export", lambda _model, args, _path, kwargs: calls.append((args, kwargs)))

    def find(name, arrays, own_loss=True, loss_fields=()):
        example = file.with_name("example.safetensors")
        save_file({key: torch.ones(2, 4, dtype=dtype) for key, dtype in arrays.items()}, example)
        request = {"model": f"{file}:{name}", "example": example, "own_loss": own_loss, "loss_fields": loss_fields}
        supervised.export(request, file.parent)
        arguments, keywords = calls.pop()
        return [each.dtype for each in arguments], {key: each.dtype for key, each in keywords.items()}

    return find


def test_arrays_become_arguments_in_types_that_the_model_takes(example_for):
    assert example_for("build", {"x": torch.float64, "targets": torch.int32}) == ([torch.float32], {})
    assert example_for("build", {"x": torch.uint8, "known": torch.bool}, loss_fields=["known"]) == ([torch.float32], {})
    arrays = {"tokens": torch.int16, "targets": torch.int64}
    assert example_for("Tagger", arrays) == ([torch.int64], {"labels": torch.int64})
    assert example_for("Tagger", arrays, own_loss=False) == ([torch.int64], {})
    assert example_for("Tagger", {"ids": torch.int32, "mask": torch.bool}) == ([torch.int32], {"mask": torch.bool})


def test_arrays_that_the_model_cannot_take_are_named(example_for):
    with pytest.raises(JobError, match=r"takes \(ids, mask, labels\), but the data has the arrays a, b"):
        example_for("Tagger", {"a": torch.int64, "b": torch.int64})
    with pytest.raises(JobError, match=r"with ids as torch.float32\[2, 4\]:\n.*in forward"):
        example_for("Tagger", {"ids": torch.float32})
