"""Released programs, built against today's library, train as PyTorch does and resume the release's checkpoints."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lockstep_export
from jobs import launch, succeed

RELEASED = Path(__file__).resolve().parents[1] / "fixtures/released"


@pytest.mark.parametrize(("kind", "ranks"), [("sgd", 3), ("adamw", 2), ("torch", 1), ("bfloat16", 2)])
def test_it_resumes_to_the_weights_that_the_release_reached(tmp_path, kind, ranks):
    shutil.copytree(RELEASED / kind / "checkpoints", tmp_path / "checkpoints")
    output = succeed([*launch(ranks), "released_program", "--kind", kind, "--out", tmp_path]).output
    assert "from iteration 14" in output
    # The release rounded 16-bit weights at each of these five steps, by up to 2**-8.
    tolerance = 5 * 2**-8 if kind == "bfloat16" else 1e-5
    actual, expected = (load_file(folder / "model.safetensors") for folder in (tmp_path, RELEASED / kind))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    (saved,) = (RELEASED / kind).glob("checkpoints/*/model.safetensors")
    assert (load_file(saved)["hidden"] - expected["hidden"]).abs().max() > 3 * tolerance


def test_the_programs_of_the_released_manual_train_as_pytorch_does(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 11), torch.nn.Tanh(), torch.nn.Linear(11, 3))
    inputs, targets = torch.arange(58 * 6).view(58, 6).mul(0.7).sin(), torch.arange(58) % 3
    lockstep_export.export(model, torch.randn(2, 6), tmp_path / "model.pt2")
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    for _ in range(3):  # An epoch is one batch.
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    output = succeed([*launch(2), "released_program", "tutorial_loop"], cwd=tmp_path).output
    assert [float(each) for each in re.findall(r"a loss of (\S+)", output)] == pytest.approx(losses, abs=1e-5)
    for program in ("readme", "tutorial_engine"):
        folder = tmp_path / program
        folder.mkdir()
        shutil.copy(tmp_path / "model.pt2", folder)
        succeed([*launch(2), "released_program", program], cwd=folder)
        torch.testing.assert_close(load_file(folder / "model.safetensors"), dict(model.state_dict()), atol=1e-5, rtol=0)
