"""Mixed precision on the CPU, against Python's autocast and GradScaler."""

import itertools

import pytest
import torch
from safetensors.torch import load_file

from idx_files import write_subset
from jobs import launch, succeed
from workloads import fashion_mnist, image_model


@pytest.mark.parametrize("route", ["auto", "aten"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_scaler_takes_pythons_decisions(ranks, route):
    output = succeed([*launch(ranks), "gpu_scenario", "--case", "scaler"], {"LOCKSTEP_UPDATE": route}).output
    steps = [[float(word) for word in line.split()[1:]] for line in output.splitlines() if line.startswith("step ")]

    weight = torch.arange(8.0).view(4, 2).sin().requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.5)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    expected = []
    for step in range(30):
        rows = torch.arange(24.0).add(step).cos().view(6, 4)
        if step % 11 == 10:
            rows[-1] *= 1e4
        optimizer.zero_grad()
        # A rank's share of a gradient is rounded to float16, and so overflows, before the shares are averaged.
        for share in rows.tensor_split(ranks):
            with torch.autocast("cpu", torch.float16):
                loss = torch.nn.functional.mse_loss(share @ weight, share[:, :2] * 3)
            scaler.scale(loss).backward()
        weight.grad /= ranks
        scaler.step(optimizer)
        scaler.update()
        expected.append([scaler.get_scale(), weight.square().sum().item()])

    scales = [scale for scale, _ in steps]
    assert scales == [scale for scale, _ in expected]
    assert any(after > before for before, after in itertools.pairwise(scales))
    assert scales[10] == scales[9] / 2
    assert [size for _, size in steps] == pytest.approx([size for _, size in expected], rel=1e-4)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_example_follows_pythons_autocast(tmp_path, precision, dtype):
    data = write_subset(tmp_path / "data", train=32, test=8)
    flags = ["--model", "mlp", "--optimizer", "sgd", "--batch-size", 32, "--max-iters", 10, "--resume"]
    succeed(["train_images", "--data", data, "--out", tmp_path, "--precision", precision, *flags])
    weights = load_file(tmp_path / "model.safetensors")

    def distance_to_python(enabled):
        torch.manual_seed(0)
        model = image_model("mlp")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        scaler = torch.amp.GradScaler("cpu", enabled=enabled and precision == "fp16")
        images, labels = fashion_mnist(data, "train")
        for _ in range(10):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=enabled):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return sum((weights[name] - value).square().sum() for name, value in model.state_dict().items()).sqrt()

    # Only the order of the samples differs, so it is far closer to Python's autocast than to float32.
    assert distance_to_python(True) < distance_to_python(False) / 3
    assert bool(list(tmp_path.glob("checkpoints/*/scaler.safetensors"))) == (precision == "fp16")
