"""Update rules in whole jobs: against PyTorch's own, and across a change in the number of ranks."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from jobs import launch, succeed

ROOT = Path(__file__).resolve().parents[2]


def test_the_manual_shows_the_rule_that_is_tested():
    rule = (ROOT / "examples/rms_prop.h").read_text().removeprefix("#pragma once\n\n")
    assert f"```cpp\n{rule}```" in (ROOT / "docs/optimizers.md").read_text()


@pytest.mark.parametrize("optimizer", ["rms_prop", "muon"])
def test_a_rule_trains_on_three_ranks_and_resumes_on_two(tmp_path, optimizer):
    def train(ranks, name, *flags):
        command = ["resumable", "--out", tmp_path / name, "--optimizer", optimizer, "--dropout", 0, *flags]
        output = succeed([*launch(ranks), *command]).output
        return output, {key: load_file(tmp_path / name / "model.safetensors")[key] for key in ("hidden", "head")}

    _, whole = train(1, "whole")
    _, halfway = train(3, "parts", "--max-iters", 13)
    output, resumed = train(2, "parts", "--resume")
    assert "from iteration 13" in output
    torch.testing.assert_close(resumed, whole, atol=2e-5, rtol=0)
    assert all((halfway[name] - whole[name]).abs().max() > 0.01 for name in whole)


def test_muon_is_pytorchs():
    shapes = [(12, 20), (20, 12)]
    weights = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    optimizer = torch.optim.Muon(weights, lr=0.1)
    for step in range(1, 4):
        for weight in weights:
            weight.grad = (torch.arange(240).square() * step % 241 / 120 - 1).view_as(weight)
        optimizer.step()
    lines = succeed([*launch(2), "scenario", "--case", "muon"]).output.splitlines()
    for weight, line in zip(weights, lines, strict=True):
        ours = torch.tensor([float(word) for word in line.split()]).view_as(weight)
        assert (ours - weight).norm() < 0.03 * weight.norm()  # Both take their Newton-Schulz steps in bfloat16.
