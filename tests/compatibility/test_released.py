"""A released program, built against today's library, goes on from the checkpoints that the release wrote."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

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
