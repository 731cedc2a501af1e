"""The examples under --exact. test_vision.py has the exported ResNet."""

import re
import zlib

import pytest
import torch
from safetensors.torch import load, load_file

from exact import layouts, name_of_layout, outcome
from idx_files import write_subset
from jobs import Job, assert_one_error, launch, run, succeed

TEXT = " ".join(f"The {number}th café had {number * 7 % 31} chairs." for number in range(40))


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cnn")
    command = ["train_images", "--data", write_subset(folder / "data", 101, 37), "--batch-size", 44, "--exact", 6]
    return command, outcome(command, folder)


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt")
    (folder / "text").write_text(TEXT)
    command = [
        "train_gpt",
        "--text",
        folder / "text",
        "--layers",
        2,
        "--context",
        32,
        "--batch-size",
        13,
        "--epochs",
        2,
    ]
    command += ["--dropout", 0.1, "--clip", 0.5, "--accumulate", 2, "--sample", 0, "--exact", 2]
    return command, outcome(command, folder)


@pytest.mark.parametrize("layout", layouts(0), ids=name_of_layout)
def test_the_cnn_has_the_same_bits_on_any_ranks(cnn, layout, tmp_path):
    assert outcome(cnn[0], tmp_path, layout) == cnn[1]


@pytest.mark.parametrize("layout", layouts(1), ids=name_of_layout)
def test_the_gpt_has_the_same_bits_on_any_ranks(gpt, layout, tmp_path):
    assert outcome(gpt[0], tmp_path, layout) == gpt[1]


def test_several_threads_give_the_same_bits_on_any_cores(gpt, tmp_path):
    command = [*gpt[0], "--exact-threads", 2]
    assert outcome(command, tmp_path / "a") == outcome(command, tmp_path / "b", (3, "gloo", True, "parameters"))


def test_it_learns_what_the_default_mode_does(cnn, tmp_path):
    command = [*cnn[0][:-2], "--optimizer", "sgd"]
    succeed([*command, "--out", tmp_path / "default"])
    weights = load(outcome([*command, "--exact", 6], tmp_path / "exact")[0])
    torch.testing.assert_close(weights, load_file(tmp_path / "default/model.safetensors"), rtol=0, atol=1e-5)


def test_the_fingerprint_is_the_checksum_of_the_weights(cnn):
    weights, _, fingerprints = cnn[1]
    elements = b"".join(tensor.numpy().tobytes() for _, tensor in sorted(load(weights).items()))
    assert fingerprints[-1] == f"{zlib.crc32(elements):08x}"


def test_a_checkpoint_records_its_terms_and_a_resume_on_others_warns(tmp_path):
    command = ["resumable", "--out", tmp_path, "--resume"]
    assert (
        "At the checkpoint of iteration 4, the weights'" in succeed([*command, "--exact", 2, "--max-iters", 4]).output
    )
    listing = succeed(["lockstep", "inspect", tmp_path / "checkpoints"]).output
    assert "exact, with pieces of 2, threads 1, Lockstep" in listing
    assert "warning" not in succeed([*launch(2), *command, "--exact", 2, "--max-iters", 8]).output
    output = succeed([*command, "--exact", 3, "--max-iters", 9]).output
    assert "It is exact with pieces of 3" in output
    assert "its checkpoint was exact with pieces of 2" in output


def test_ranks_that_would_compute_differently_are_refused(tmp_path):
    script = 'test "$RANK" = 1 && export LOCKSTEP_OPERATORS=libtorch; exec resumable --exact 2 --out "$0"'
    with Job([*launch(2), "sh", "-c", script, tmp_path]) as job:
        assert_one_error(job.finish(), "different options")
    assert "operators libtorch" in job.output
    assert_one_error(run(["resumable", "--out", tmp_path, "--exact", 2, "--cuda-autotune"]), "cuda_autotune")


def test_a_checkpoint_names_the_kernels_in_use_and_not_those_asked_for(tmp_path):
    succeed(["resumable", "--exact", 2, "--out", tmp_path, "--max-iters", 1], {"LOCKSTEP_OPERATORS": "auto"})
    assert re.search(
        r"operators (avx2|avx512|plain) with \S+ products", next(tmp_path.rglob("manifest.json")).read_text()
    )
