"""Where only a model's loss is wanted, its output layer is joined with its cross entropy."""

import copy
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim
from torch.nn import functional

from exported import assert_same_call, eager_call, results, save_stock, start
from jobs import assert_one_error, succeed

pytestmark = pytest.mark.timeout(400)

GPU = {"SIMULATED_GPUS": 2}
SAMPLES, BATCH, RATE = 11, 3, 0.1
TRAIN = ["--batch-size", BATCH, "--lr", RATE, "--only-loss", "--no-predictions"]


def causal(logits, labels):
    shifted = functional.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return functional.cross_entropy(logits.float().view(-1, logits.size(-1)), shifted.view(-1).to(logits.device))


def sliced(logits, labels):
    kept = (logits * 0.25)[..., :-1, :].contiguous()
    return functional.cross_entropy(kept.view(kept.size(0) * kept.size(1), -1), labels[:, 1:].reshape(-1))


def capped(logits, labels):
    return causal(torch.tanh(logits / 2.0) * 2.0 / 3, labels)


def masked(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.clamp(min=0).flatten(), ignore_index=0)


def shifted_classes(logits, labels):
    return causal(functional.pad(logits[..., 1:], (0, 1)), labels)


def read_twice(logits, labels):
    return causal(logits, labels) + logits.square().mean()


class Speaker(nn.Module):
    def __init__(self, loss, words=160, head="tied"):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(words, 8), nn.Linear(8, words, bias=head == "biased")
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(8, 8), nn.Tanh())])
        self.loss = loss
        if head == "tied":
            self.head.weight = self.words.weight
        if head == "frozen":
            self.head.bfloat16().requires_grad_(False)
            self.words.requires_grad_(False)

    def forward(self, ids, labels):
        states = self.blocks[0](self.words(ids))
        logits = functional.linear(states, self.head.weight.to(states.dtype), self.head.bias)
        return {"loss": self.loss(logits, labels), "logits": logits, "likeliest": logits.argmax(-1)}


class Penalised(Speaker):
    """Its loss has two means, so a step is counted before it runs."""

    def forward(self, ids, labels):
        outputs = super().forward(ids, labels)
        outputs["loss"] += self.words(ids).square().mean()
        return outputs


def texts(rows=SAMPLES, length=6):
    """The first row has no label."""
    ids = torch.randint(160, (rows, length), generator=torch.Generator().manual_seed(0))
    return {"ids": ids, "labels": ids.masked_fill(torch.arange(length) % 5 >= torch.arange(rows)[:, None] * 2, -100)}


def save(model, folder):
    shapes = {name: {0: Dim.DYNAMIC, 1: Dim.AUTO} for name in ("ids", "labels")}
    return save_stock(model, folder / "model.pt2", (), texts(), dynamic_shapes=shapes)


def is_joined(path):
    return "output_layer (1) for the loss alone" in succeed(["lockstep", "inspect", path]).output


def in_float64(model, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    return copy.deepcopy(model).double()


@pytest.mark.parametrize(
    ("loss", "head", "joins"),
    [
        (causal, "frozen", True),
        (sliced, "tied", True),
        (capped, "biased", True),
        (masked, "biased", True),
        (shifted_classes, "tied", False),
        (read_twice, "tied", False),
    ],
)
def test_the_loss_and_its_gradients_are_as_written(tmp_path, monkeypatch, loss, head, joins):
    model, inputs = Speaker(loss, head=head), texts(4, 9)
    path = save(model, tmp_path)
    assert is_joined(path) == joins
    model = in_float64(model, monkeypatch)
    expected = {"output.loss": model(**inputs)["loss"]}
    expected["output.loss"].backward()
    named = model.named_parameters(remove_duplicate=False)
    expected |= {f"gradient.{name}": it.grad for name, it in named if it.requires_grad}
    for variables in ({}, GPU):
        found = results(path, inputs, "--only-loss", variables=variables)
        found = {name: it.double() for name, it in found.items() if not name.startswith("input.")}
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


class OddLayer(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.bias = nn.Parameter(torch.randn(weight)), bias and nn.Parameter(torch.randn(bias))

    def forward(self, x, labels):
        logits = functional.linear(x, self.weight, self.bias)
        return {"loss": functional.cross_entropy(logits.flatten(0, -2), labels)}


@pytest.mark.parametrize(
    ("weight", "bias", "x"), [((8,), None, (2, 3, 160, 8)), ((160, 8), (3, 160), (2, 3, 8))], ids=["vector", "table"]
)
def test_a_layer_without_a_row_and_a_bias_for_each_class_is_left_alone(tmp_path, weight, bias, x):
    model, inputs = OddLayer(weight, bias), (torch.randn(x), torch.arange(6))
    assert_same_call(save_stock(model, tmp_path / "model.pt2", inputs), model, inputs)


class Restless(Speaker):
    """For another output than the loss, it draws random numbers and updates a buffer."""

    def __init__(self):
        super().__init__(lambda logits, labels: causal(functional.dropout(logits), labels))
        self.norm = nn.BatchNorm1d(8)

    def forward(self, ids, labels):
        other = functional.dropout(self.norm(self.words(ids).flatten(0, 1)))
        return super().forward(ids, labels) | {"other": other}


def test_the_loss_alone_has_the_same_random_numbers_and_buffers(tmp_path):
    model = Restless()
    found, expected = results(save(model, tmp_path), texts(), "--only-loss"), eager_call(model, texts())
    for name in ("output.loss", "buffer.norm.running_mean", "buffer.norm.num_batches_tracked"):
        torch.testing.assert_close(found[name], expected[name])


def test_a_label_out_of_range_is_refused_and_none_at_all_gives_no_gradient(tmp_path):
    path, inputs = save(Speaker(causal), tmp_path), texts()
    for variables in ({}, GPU):
        found = results(path, inputs | {"labels": inputs["ids"] * 0 - 100}, "--only-loss", variables=variables)
        assert found["output.loss"].isnan()
        assert not found["gradient.words.weight"].any()
        job = start(path, inputs | {"labels": inputs["ids"] * 0 + 160}, "--only-loss", variables=variables)
        assert_one_error(job, "Target 160 is out of bounds")


@pytest.mark.parametrize("kind", [Speaker, Penalised])
def test_divided_batches_train_as_whole_ones(tmp_path, monkeypatch, kind):
    model, data = kind(causal), texts()
    path = save(model, tmp_path)
    assert is_joined(path)
    model, losses = in_float64(model, monkeypatch), []
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9)
    for ids, labels in zip(*(it.split(2 * BATCH) for it in data.values()), strict=True):
        optimizer.zero_grad()
        losses.append(model(ids, labels)["loss"])
        losses[-1].backward()
        optimizer.step()
    for ranks, flags, variables in [(3, ["--shard", "parameters", "--recompute"], {}), (2, [], GPU)]:
        found = results(path, data, *TRAIN, "--accumulate", 2, *flags, ranks=ranks, variables=variables)
        torch.testing.assert_close(found["step_losses"], torch.stack(losses).detach(), rtol=1e-5, atol=0)
        weights = load_file(tmp_path / "model.safetensors")
        torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=1e-5, check_dtype=False)
        if kind is Speaker:
            assert found["loss"].item() == pytest.approx(model(**data)["loss"].item(), rel=1e-5)


def test_a_gpu_never_makes_the_host_wait(tmp_path):
    path = save(Speaker(causal), tmp_path)
    waits = results(path, texts(), *TRAIN, "--precision", "fp16", variables=GPU)["host_waits"]
    assert len(set(waits.tolist())) == 1


def test_exact_mode_gives_the_same_bits_on_any_ranks(tmp_path):
    path, found = save(Speaker(causal), tmp_path), []
    for ranks in (1, 3):
        results(path, texts(), *TRAIN, "--exact", 1, ranks=ranks)
        found.append(load_file(tmp_path / "model.safetensors"))
        (tmp_path / "model.safetensors").unlink()
    torch.testing.assert_close(*found, rtol=0, atol=0)


PEAK = "import os, sys; print('Peak', os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"


@pytest.mark.parametrize(("head", "most_rows"), [("frozen", 64), ("tied", 512)])
def test_memory_does_not_grow_with_tokens_times_vocabulary(tmp_path, head, most_rows):
    """In training and in validation, at 2,048 tokens. One copy of the logits would be as many rows."""
    ids, peaks = texts(2, 1024)["ids"], []
    for words in (4096, 4096 + 32768):
        path = save(Speaker(causal, words, head), tmp_path)
        job = start(path, {"ids": ids, "labels": ids}, *TRAIN, prefix=[sys.executable, "-c", PEAK])
        assert not job.errors, job.output
        peaks.append(1024 * int(job.output.partition("Peak ")[2]))
    assert peaks[1] - peaks[0] < most_rows * 32768 * 4
