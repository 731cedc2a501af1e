import gzip
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from idx_files import idx, real_data, write_subset
from jobs import MPIRUN, Job, assert_one_error, launch, run, succeed, torchrun
from workloads import fashion_mnist, image_model

IMAGES = "train-images-idx3-ubyte"
LABELS = "train-labels-idx1-ubyte"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_subset(tmp_path_factory.mktemp("small data"), train=301, test=101)


def train(launcher, data, out, *flags):
    succeed([*launcher, "train_images", "--data", data, "--out", out, *flags], timeout=600)
    return json.loads((out / "summary.json").read_text()), load_file(out / "model.safetensors")


def accuracy_in_python(name, weights, data):
    model = image_model(name)
    model.load_state_dict(weights)
    images, labels = fashion_mnist(data, "t10k")
    with torch.no_grad():
        return torch.cat([model(part) for part in images.split(250)]).argmax(1).eq(labels).double().mean().item()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("model", "flags", "iterations", "least"),
    [("cnn", [], 938, 0.88), ("mlp", ["--model", "mlp", "--epochs", 1], 469, 0.83)],
)
def test_reaches_its_accuracy_and_python_loads_the_model(tmp_path, model, flags, iterations, least):
    summary, weights = train(launch(2), real_data(), tmp_path, *flags)
    assert (summary["world_size"], summary["backend"]) == (2, "gloo")
    assert (summary["iterations"], summary["test_samples"]) == (iterations, 10_000)
    assert summary["samples_per_second"] > 0
    assert summary["test_accuracy"] >= least
    assert summary["test_accuracy"] == pytest.approx(accuracy_in_python(model, weights, real_data()), abs=2e-4)


TWENTY_STEPS = ["--optimizer", "sgd", "--max-iters", 20, "--seed", 3]


@pytest.fixture(scope="module", params=["mlp", "cnn"])
def alone(request, small, tmp_path_factory):
    return request.param, *train([], small, tmp_path_factory.mktemp("alone"), "--model", request.param, *TWENTY_STEPS)


@pytest.mark.parametrize(
    ("backend", "ranks", "shares_memory"), [("gloo", 2, True), ("gloo", 3, False), ("mpi", 2, False), ("mpi", 3, True)]
)
def test_weights_agree_on_any_rank_count(small, alone, tmp_path, backend, ranks, shares_memory):
    model, expected_summary, expected = alone
    stage = [] if shares_memory else ["--no-shared-memory"]
    launcher = launch(ranks) if backend == "gloo" else [*MPIRUN, "-np", ranks]
    summary, weights = train(launcher, small, tmp_path, "--model", model, *TWENTY_STEPS, *stage)
    assert (summary["world_size"], summary["backend"], summary["iterations"]) == (ranks, backend, 20)
    assert (summary["test_samples"], summary["test_accuracy"]) == (101, expected_summary["test_accuracy"])
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_matches_training_in_python(small, tmp_path, name):
    # With the whole dataset in each batch, the order of the samples does not matter.
    _, weights = train(launch(3), small, tmp_path, "--model", name, *TWENTY_STEPS, "--batch-size", 301)
    torch.manual_seed(3)
    model = image_model(name)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = fashion_mnist(small, "train")
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=1e-4)


def test_runs_under_torchrun(small, alone, tmp_path):
    model, _, expected = alone
    summary, weights = train(torchrun(2), small, tmp_path, "--model", model, *TWENTY_STEPS)
    assert summary["world_size"] == 2
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)


def test_reads_files_as_people_keep_them(small, tmp_path):
    flags = ["--model", "mlp", "--epochs", 1]
    _, expected = train([], small, tmp_path / "plain", *flags)
    data = write_subset(tmp_path / "données", train=301, test=101, compressed=True)
    (data / f"{IMAGES}.gz").rename(data / IMAGES)  # Still gzipped.
    (data / f"{LABELS}.gz").write_bytes((small / LABELS).read_bytes())  # Unpacked by a browser, under its old name.
    (data / "t10k-images-idx3-ubyte.gz").rename(data / "t10k-images.idx3-ubyte.gz")
    _, weights = train([], data, tmp_path / "out", *flags)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_trains_on_fewer_samples_than_ranks(tmp_path):
    summary, _ = train(launch(3), write_subset(tmp_path / "data", train=2, test=1), tmp_path / "out")
    assert (summary["iterations"], summary["test_samples"]) == (2, 1)


def flip_a_byte(contents):
    return contents[:-6] + bytes([contents[-6] ^ 1]) + contents[-5:]


BAD_FILES = {
    "missing": (LABELS, None, "has neither"),
    "empty": (IMAGES, lambda _: b"", "cut short"),
    "truncated": (IMAGES, lambda good: good[:-1], "cut short"),
    "truncated-gzip": (IMAGES, lambda good: gzip.compress(good)[:5000], "cut short"),
    "no-checksum": (IMAGES, lambda good: gzip.compress(good)[:-4], "cut short"),
    "wrong-checksum": (IMAGES, lambda good: flip_a_byte(gzip.compress(good)), "damaged"),
    "too-long": (LABELS, lambda good: good + b"\n", "too long"),
    "web-page": (IMAGES, lambda _: b"<!DOCTYPE html>", "not an IDX file"),
    "gzipped-twice": (IMAGES, lambda good: gzip.compress(gzip.compress(good)), "gzipped twice"),
    "huge": (IMAGES, lambda _: idx([2**32 - 1, 28, 28], b""), "past the limit"),
    "other-count": (LABELS, lambda _: idx([5], bytes(5)), "301 images, but"),
    "other-size": (IMAGES, lambda _: idx([301, 2, 2], bytes(1204)), "uint8[301, 2, 2]"),
    "swapped": (LABELS, lambda _: idx([1, 28, 28], bytes(784)), "labels must be"),
    "label-out-of-range": (LABELS, lambda good: good[:-1] + b"\x0a", "label 10 at index 300"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_data_file_gives_one_message(small, tmp_path, case):
    name, change, message = BAD_FILES[case]
    data = shutil.copytree(small, tmp_path / "data")
    if change:
        (data / name).write_bytes(change((data / name).read_bytes()))
    else:
        (data / name).unlink()
    assert_one_error(
        run([*launch(2), "train_images", "--data", data, "--out", tmp_path / "out"], timeout=15), name, message
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--epochs", "0"], "--epochs must be a whole number from 1 up, not '0'"),
        (["--batch-size", "12x"], "--batch-size"),
        (["--lr", "nan"], "--lr must be a number"),
        (["--model", "resnet"], "one of mlp, cnn, not 'resnet'"),
        (["--epoch", "1"], "--epoch"),
        (["--backend", "nccl"], "nccl back end is not available: this program was built without CUDA"),
        (["--precision", "fp8"], "one of fp32, bf16, fp16, not 'fp8'"),
        (["--benchmark-dataflow", "0"], "--benchmark-dataflow must be a whole number from 1 up"),
        (["--backend", "mpi"], "needs mpirun"),
        (["--data", "/no/such/folder"], "there is no folder '/no/such/folder'"),
        (["--out", "/dev/null/out"], "cannot create the folder"),
    ],
)
def test_a_bad_flag_gives_one_message_and_fails_every_rank(small, tmp_path, flags, message):
    wrapper = ["sh", "-c", '"$@"; status=$?; echo "status $status"; exit $status', "sh"]
    job = run([*launch(3), *wrapper, "train_images", "--data", small, "--out", tmp_path, *flags], timeout=15)
    assert_one_error(job, message)
    statuses = [line for line in job.output.splitlines() if line.startswith("status ")]
    assert len(statuses) == 3
    assert "status 0" not in statuses


@pytest.mark.parametrize("flags", [["--epochs", "many"], ["--data", "/no/such/folder"]])
def test_mistakes_under_mpirun_give_one_message(tmp_path, flags):
    assert_one_error(run([*MPIRUN, "-np", 3, "train_images", "--out", tmp_path, *flags], timeout=15), flags[1])


def test_benchmarks_the_dataflow_instead_of_training(small, tmp_path):
    job = succeed([*launch(3), "train_images", "--data", small, "--out", tmp_path, "--benchmark-dataflow", 7])
    assert job.output.count("Dataflow benchmark: batch 1 of 7") == job.output.count("host clock") == 1
    report = json.loads((tmp_path / "dataflow.json").read_text())
    assert (report["iterations"], report["timer"]) == (7, "host")
    assert [entry["rank"] for entry in report["ranks"]] == [0, 1, 2]
    overall = report["overall"]
    assert overall["samples_per_second"] / overall["batches_per_second"] == pytest.approx((2 * 301 + 128) / 7)
    assert overall["bytes_per_second"] / overall["samples_per_second"] == pytest.approx(784 * 4 + 8)
    assert [path.name for path in tmp_path.iterdir()] == ["dataflow.json"]


def test_help_is_printed_once():
    output = succeed([*launch(2), "train_images", "--help"]).output
    assert output.count("--batch-size") == output.count("--no-shared-memory") == 1


def test_checkpoints_resume_and_guard_their_folder(small, tmp_path):
    flags = ["--model", "mlp", "--batch-size", 32, "--checkpoint-every", 4]
    expected_summary, expected = train(launch(2), small, tmp_path / "whole", *flags)
    command = [*launch(2), "train_images", "--data", small, "--out", tmp_path / "parts", *flags]
    assert "starting from the beginning" in succeed([*command, "--max-iters", 13, "--resume"]).output
    assert_one_error(run(command), "--resume")
    for _ in range(2):  # The second time, nothing is left to train.
        summary, weights = train(launch(2), small, tmp_path / "parts", *flags, "--resume")
        assert (summary["iterations"], summary["test_accuracy"]) == (20, expected_summary["test_accuracy"])
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_sigterm_saves_even_without_checkpoint_flags(small, tmp_path):
    with Job(
        [*launch(2), "train_images", "--data", small, "--out", tmp_path, "--model", "mlp", "--epochs", 100_000]
    ) as job:
        job.wait_for("Epoch 1/")
        job.process.terminate()
        assert job.finish().status == 75, job.output
    assert ": ok, iteration" in succeed(["lockstep", "inspect", tmp_path]).output
