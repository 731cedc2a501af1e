"""Whole jobs on simulated GPUs: where ranks are placed, and how a failure ends them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import lockstep_export
from idx_files import write_subset
from jobs import MPIRUN, Job, assert_one_error, launch, run, simulated_train, succeed, torchrun


def gpus(count):
    return {"SIMULATED_GPUS": count}


def launcher(name, ranks):
    if name == "torchrun":
        return torchrun(ranks)
    return [*MPIRUN, "--bind-to", "none", "-np", ranks] if name == "mpirun" else launch(ranks)


@pytest.mark.parametrize("name", ["lockstep", "mpirun", "torchrun"])
def test_nccl_starts_under_each_launcher_with_a_gpu_for_each_rank(name):
    output = succeed([*launcher(name, 2), "gpu_scenario", "--case", "place"], gpus(4)).output
    for rank in range(2):
        assert f"rank {rank} is on simulated:{rank} of 2 ranks, over nccl" in output


def test_two_nccl_ranks_on_one_gpu_get_one_clear_error():
    command = [*launch(3), "gpu_scenario", "--case", "place"]
    assert_one_error(run(command, gpus(2), timeout=15), "rank 0, rank 2 would share one GPU")
    assert "rank 2 is on simulated:0 of 3 ranks, over gloo" in succeed([*command, "--backend", "gloo"], gpus(2)).output
    assert "rank 2 is on cpu of 3 ranks, over gloo" in succeed([*command, "--device", "cpu"], gpus(2)).output


def test_a_rank_that_sees_no_gpu_is_named():
    blind = ["sh", "-c", '[ "$RANK" = 1 ] && unset SIMULATED_GPUS; exec "$@"', "sh"]
    job = run([*launch(2), *blind, "gpu_scenario", "--case", "place"], gpus(2), timeout=15)
    assert job.status != 0
    assert "rank 1: device cpu, back end gloo" in job.output


def test_a_cpu_tensor_does_not_meet_a_gpu_tensor():
    job = run([*launch(2), "gpu_scenario", "--case", "cpu-tensor"], gpus(2), timeout=15)
    assert job.status != 0
    assert "rank 0: all_reduce(sum, float32[3], on a GPU)\n  rank 1: all_reduce(sum, float32[3])" in job.output


@pytest.mark.alone
@pytest.mark.parametrize(
    ("ranks", "case", "message"),
    [
        (2, "throw", "out of cheese"),
        (2, "crash", "rank 1 died"),
        (2, "freeze", "rank 1 stopped responding"),
        (2, "other-size", "the ranks disagree"),
        (2, "nccl-error", "rank 1: all_reduce(sum, float64[2], on a GPU) for the step's weight and loss failed"),
        (2, "stuck-gpu", "failed on rank 1: its GPU did not reach"),
        (1, "stuck-gpu", "gradient bucket 0 within the timeout of 2 s"),
    ],
)
def test_a_failure_ends_the_job_with_one_message(ranks, case, message):
    with Job([*launch(ranks), "gpu_scenario", "--case", case, "--timeout", 2], gpus(2)) as job:
        job.wait_for("looping")
        job.finish(15)
    assert_one_error(job, message)


def test_the_example_trains_and_resumes_on_gpus_as_on_the_cpu(tmp_path):
    data = write_subset(tmp_path / "data", train=101, test=20)

    def train(out, ranks, count, iterations):
        flags = ["--model", "mlp", "--optimizer", "sgd", "--batch-size", 32, "--max-iters", iterations, "--resume"]
        succeed([*launch(ranks), "simulated_train_images", "--data", data, "--out", out, *flags], gpus(count))
        return json.loads((out / "summary.json").read_text()), load_file(out / "model.safetensors")

    on_cpu, expected = train(tmp_path / "cpu", 1, 0, 9)
    on_gpus, _ = train(tmp_path / "mixed", 3, 3, 3)
    assert (on_gpus["backend"], on_gpus["device"]) == ("nccl", "simulated")
    train(tmp_path / "mixed", 2, 0, 6)
    summary, weights = train(tmp_path / "mixed", 2, 2, 9)
    assert summary["test_accuracy"] == on_cpu["test_accuracy"]
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


class MaskedError(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scales", torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, predictions, targets, known):
        return ((predictions - targets).square() * self.scales * known).sum() / known.sum()


def test_a_job_takes_a_rank_for_each_gpu_and_trains_as_on_the_cpu(tmp_path):
    torch.manual_seed(0)
    inputs, targets = torch.randn(60, 5), torch.randn(60, 3)
    known = (torch.rand(60, 3) < 0.4).index_fill(0, torch.arange(0, 60, 2), False)
    save_file({"inputs": inputs, "targets": targets, "known": known}, tmp_path / "data.safetensors")
    lockstep_export.export(torch.nn.Linear(5, 3), inputs, tmp_path / "model.pt2", check=False)
    lockstep_export.export(MaskedError(), (inputs[:, :3], targets, known), tmp_path / "loss.pt2", check=False)
    keys = ["task=supervised", "model=model.pt2", "loss=loss.pt2", "data=data.safetensors", "batch_size=8", "epochs=2"]

    def train(out, count, *more):
        succeed([*simulated_train(), *keys, "optimizer=sgd", f"out={out}", *more], gpus(count), cwd=tmp_path)
        summary = json.loads((tmp_path / out / "summary.json").read_text())
        return summary, load_file(tmp_path / out / "model/model.safetensors")

    on_cpu, expected = train("cpu", 0, "ranks=1")
    summary, weights = train("gpus", 3)
    assert (on_cpu["device"], summary["device"], summary["ranks"]) == ("cpu", "simulated", 3)
    assert summary["validation_loss"] == pytest.approx(on_cpu["validation_loss"], rel=1e-5)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
