"""Exported models under the supervised engines, and the helper that exports them, against eager PyTorch."""

import copy
import functools
import random
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim

import lockstep_export
import real_models
from exported import assert_same_call, eager_call, results, save_stock, start
from jobs import assert_one_error, run, succeed
from real_models import inputs_of, loss_of

pytestmark = pytest.mark.timeout(400)

# Three ranks get 3, 2 and 2 rows of a batch, and 1, 1 and none of the last.
SAMPLES, BATCH, RATE = 23, 7, 0.02
TRAIN = ["--batch-size", BATCH, "--lr", RATE]

# GPT-2's gradients on all the samples reach 60, where float32 keeps within 1e-5 only by repeating Python's operators.
ON_GPUS = ["--device", "cuda", "--cuda-tf32", "off"]
AS_WRITTEN = "--as-written"


def samples(name, rows=SAMPLES, length=12):
    return real_models.random_samples(name, rows, 64 if name in ("resnet18", "vit") else length, tokens=50, classes=5)


def batches(fields, size):
    return [{name: each[first : first + size] for name, each in fields.items()} for first in range(0, SAMPLES, size)]


def trained(model, fields, size=BATCH, rate=RATE):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    for batch in batches(fields, size):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model.eval()


def weights_after(path, fields, *flags, **options):
    results(path, fields, *flags, **options)
    return load_file(path.parent / "model.safetensors")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(name, dropout=0.0):
        model, path = real_models.small(name, dropout), tmp_path_factory.mktemp(name) / "model.pt2"
        example = inputs_of(samples(name, rows=3, length=8))
        lockstep_export.export(model, example, path, dynamic=[1] if "input_ids" in example else [])
        return model, path

    return export


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", real_models.NAMES)
def test_a_small_copy_follows_python(exported, name, ranks):
    (model, path), fields = exported(name), samples(name)
    rate = RATE / 20 if name == "resnet18" else RATE
    norm = ["--batch-norm", "synchronized"] if ranks > 1 else []
    found = results(path, fields, "--batch-size", BATCH, "--lr", rate, *norm, ranks=ranks)
    reference, returned = trained(model, fields, rate=rate), real_models.small(name)
    returned.load_state_dict(load_file(path.parent / "model.safetensors"))
    torch.testing.assert_close(returned.state_dict(), reference.state_dict(), rtol=0, atol=1e-5)
    moved = [(a - b).abs().max() for a, b in zip(model.parameters(), reference.parameters(), strict=True)]
    assert max(moved) > 1e-3

    with torch.no_grad():
        output = reference(**inputs_of(fields))
        assert found["loss"].item() == pytest.approx(loss_of(reference, fields).item(), abs=1e-5)
    torch.testing.assert_close(found["predictions"], getattr(output, "logits", output), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["distilbert", "distilgpt2"])
def test_both_graphs_have_pythons_dropout(exported, name):
    model, path = exported(name, dropout=0.2)
    assert_same_call(path, model, samples(name, rows=2))
    assert_same_call(path, copy.deepcopy(model).eval(), samples(name, rows=2), "--eval")


@pytest.mark.parametrize("name", ["vit", "distilbert", "distilgpt2", "llama"])
def test_a_rewritten_model_is_as_near_to_float64_as_eager_python(exported, name):
    model, path = exported(name)
    assert_as_near_to_float64_as_eager(path, model, inputs_of(samples(name)))


def assert_as_near_to_float64_as_eager(path, model, inputs):
    wide = {key: each.double() if each.is_floating_point() else each for key, each in inputs.items()}
    truth = eager_call(copy.deepcopy(model).double(), wide)

    def error(found):
        return torch.cat([(found[key].double() - truth[key].double()).flatten() for key in truth]).norm()

    assert error(results(path, inputs)) < 2 * error(eager_call(model, inputs))


@pytest.mark.parametrize("name", real_models.NAMES)
def test_recomputed_blocks_change_no_bit_and_go_with_sharding_and_a_simulated_gpu(exported, name):
    (_, path), fields = exported(name, dropout=0.2), samples(name)
    flags = ["--batch-size", BATCH, "--lr", RATE / 20, "--batch-norm", "synchronized"]
    rough = [weights_after(path, fields, *flags, "--precision", "bf16", *more) for more in ([], ["--recompute"])]
    torch.testing.assert_close(*rough, rtol=0, atol=0)
    options = {"ranks": 3, "variables": {"SIMULATED_GPUS": 3}}
    choices = ([], ["--recompute", "--shard", "parameters"])
    on_gpus = [weights_after(path, fields, *flags, *ON_GPUS, *more, **options) for more in choices]
    torch.testing.assert_close(*on_gpus, rtol=0, atol=1e-6)


def test_a_model_without_blocks_cannot_be_recomputed(tmp_path):
    lockstep_export.export(nn.Linear(3, 5), vectors()["input"], tmp_path / "model.pt2")
    assert_one_error(start(tmp_path / "model.pt2", vectors(), *TRAIN, "--recompute"), "no block", "ModuleList")


def test_a_stock_archive_trains_and_evaluates(tmp_path):
    model, fields = real_models.small("distilgpt2", dropout=0.2), samples("distilgpt2")
    shapes = {name: {0: Dim.DYNAMIC} for name in fields}
    path = save_stock(model, tmp_path / "model.pt2", (), fields, dynamic_shapes=shapes)
    assert_same_call(path, model, fields, AS_WRITTEN)
    assert_same_call(path, model.eval(), fields, "--eval", AS_WRITTEN)


def test_a_stock_archive_is_rewritten_as_well(tmp_path):
    model, inputs = real_models.small("distilgpt2"), inputs_of(samples("distilgpt2"))
    assert_as_near_to_float64_as_eager(save_stock(model, tmp_path / "model.pt2", (), inputs), model, inputs)


def test_accumulation_weighs_the_models_own_loss_by_its_tokens(exported):
    (model, path), fields = exported("llama"), samples("llama")
    weights = weights_after(path, fields, "--batch-size", 4, "--accumulate", 2, "--lr", RATE, ranks=3)
    torch.testing.assert_close(weights, trained(model, fields, size=8).state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["resnet18", "distilgpt2"])
def test_it_goes_with_autocast_channels_last_and_a_simulated_gpu(exported, name):
    (model, path), fields = exported(name), samples(name)
    flags = ["--batch-size", BATCH, "--lr", RATE / 20, "--channels-last", "--batch-norm", "synchronized"]
    expected = trained(model, fields, rate=RATE / 20).state_dict()
    on_gpus = weights_after(path, fields, *flags, *ON_GPUS, ranks=3, variables={"SIMULATED_GPUS": 3})
    torch.testing.assert_close(on_gpus, expected, rtol=0, atol=1e-5)
    rough = weights_after(path, fields, *flags, "--precision", "bf16", ranks=3)
    torch.testing.assert_close(rough, expected, rtol=0.05, atol=0.05)
    assert max((rough[key] - expected[key]).abs().max() for key in expected) > 1e-6


class Counting(nn.Module):
    """Its state is in buffers of each kind, and it has a parameter that it does not use and one that is frozen."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 5))
        self.layers[0].bias.requires_grad_(False)
        self.spare = nn.Linear(2, 2)
        self.register_buffer("steps", torch.zeros(()), persistent=False)
        self.register_buffer("offset", torch.arange(5.0), persistent=False)

    def forward(self, input):
        if self.training:
            self.steps += 1
        return self.layers(input) / (1 + self.steps) + self.offset


def vectors(rows=SAMPLES):
    generator = torch.Generator().manual_seed(0)
    return {
        "input": torch.randn(rows, 3, generator=generator),
        "labels": torch.randint(5, (rows,), generator=generator),
    }


def test_a_resumed_run_has_the_same_bits(tmp_path):
    model, paths = Counting(), [tmp_path / name / "model.pt2" for name in ("whole", "resumed")]
    for path in paths:
        lockstep_export.export(model, vectors()["input"], path)
    flags = [*TRAIN, "--batch-norm", "synchronized", "--checkpoints"]
    whole = weights_after(paths[0], vectors(), *flags, ranks=2)
    weights_after(paths[1], vectors(), *flags, "--max-iters", 2, ranks=2)
    torch.testing.assert_close(weights_after(paths[1], vectors(), *flags, ranks=2), whole, rtol=0, atol=0)
    assert whole["layers.0.bias"].equal(model.layers[0].bias)
    assert not whole["layers.0.weight"].equal(model.layers[0].weight)
    model.load_state_dict(whole)
    succeed(["lockstep", "export", paths[0].parent, tmp_path / "exported"])
    torch.testing.assert_close(load_file(tmp_path / "exported"), whole, rtol=0, atol=0)
    checkpoint = max(paths[0].parent.glob("checkpoints/checkpoint-*"))
    loaded = weights_after(paths[1], vectors(), *TRAIN[:2], "--lr", 0, "--weights", checkpoint)
    assert loaded["layers.0.weight"].equal(whole["layers.0.weight"])


class Centring(nn.Module):
    """Its running mean is a plain attribute, which export makes a constant of each graph."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 5)
        self.mean = torch.zeros(3)

    def forward(self, input):
        if not self.training:
            return self.layer(input - self.mean)
        self.mean.lerp_(input.mean(0), 0.5)
        return self.layer(input)


def test_evaluation_reads_a_plain_attribute_that_training_updates(tmp_path):
    model, fields = Centring(), vectors()
    lockstep_export.export(model, fields["input"], tmp_path / "model.pt2")
    assert not model.mean.any()
    found = results(tmp_path / "model.pt2", fields, *TRAIN)
    torch.testing.assert_close(found["predictions"], trained(model, fields)(fields["input"]), rtol=0, atol=1e-5)


def test_shares_that_cannot_work_are_refused_at_the_start(tmp_path):
    def assert_refused(ranks, *fragments, flags=()):
        job = start(path, vectors(), *TRAIN, *flags, ranks=ranks)
        assert_one_error(job, *fragments)
        assert "Started" not in job.output

    path = tmp_path / "model.pt2"
    lockstep_export.export(Counting(), vectors()["input"], path)
    assert_refused(2, "layers.1", "share of one row", "drop_last")

    save_stock(nn.Sequential(nn.Linear(3, 5)), path, (vectors(BATCH)["input"],))
    assert_refused(1, "batch size of its input 'input' is 2", "fixed at 7", "lockstep_export.export")
    assert "must have 7 rows" in start(path, vectors(14), *TRAIN).output

    class Scaled(Counting):
        def forward(self, input):
            return self.layers(input / input.max())

    lockstep_export.export(Scaled(), vectors()["input"], path)
    assert_refused(3, "a share of no rows fails", flags=["--batch-norm", "synchronized"])


def test_the_helper_leaves_the_model_alone_and_writes_what_pytorch_loads(tmp_path):
    model = Counting().eval()
    model.layers[1].train()
    before, state = copy.deepcopy(model), torch.get_rng_state()
    lockstep_export.export(model, (vectors(1)["input"],), tmp_path / "model.pt2")
    torch.testing.assert_close(dict(model.named_buffers()), dict(before.named_buffers()), rtol=0, atol=0)
    assert [each.training for each in model.modules()] == [each.training for each in before.modules()]
    assert torch.get_rng_state().equal(state)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert [file.name for file in tmp_path.iterdir()] == ["model.pt2"]
    assert torch.export.load(tmp_path / "model.pt2").module()(vectors(6)["input"]).shape == (6, 5)


def test_the_helper_separates_a_tensor_that_is_passed_twice_and_stores_weights_once(tmp_path):
    model, fields = real_models.small("distilgpt2"), samples("distilgpt2")
    model.config.use_cache = True
    lockstep_export.export(model, fields | {"labels": fields["input_ids"]}, tmp_path / "model.pt2")
    assert model.config.use_cache
    model.config.use_cache = False
    assert_same_call(tmp_path / "model.pt2", model, fields, AS_WRITTEN)
    assert (tmp_path / "model.pt2").read_bytes().count(model.lm_head.weight.detach().numpy().tobytes()) == 1


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x.clone()

    @staticmethod
    def backward(_context, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("function", "fragment"),
    [(Reverse.apply, "the gradient of weight"), (lambda x: x * (1 + random.randrange(10**6)), "the output")],
)
def test_the_helper_refuses_a_graph_that_is_not_the_model(tmp_path, function, fragment):
    class Model(nn.Linear):
        def forward(self, x):
            return function(super().forward(x))

    random.seed(0)
    (tmp_path / "model.pt2").write_text("earlier")
    with pytest.raises(lockstep_export.ExportError, match=fragment):
        lockstep_export.export(Model(3, 2), torch.ones(2, 3), tmp_path / "model.pt2")
    assert (tmp_path / "model.pt2").read_text() == "earlier"


def test_the_helper_warns_of_a_branch_for_one_row(tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if x.shape[0] == 1 else 1)

    with pytest.warns(UserWarning, match="one row"):
        lockstep_export.export(Model(3, 2), torch.ones(2, 3), tmp_path / "model.pt2")


def test_weights_come_from_hugging_faces_shards(exported, tmp_path):
    (model, path), fields = exported("distilgpt2"), samples("distilgpt2")
    other = trained(model, fields).train()
    other.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    for source in (tmp_path, tmp_path / "model.safetensors.index.json"):
        other.zero_grad()
        assert_same_call(path, other, fields, "--weights", source)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pth_file_is_converted_as_the_error_says(exported, tmp_path, zipped):
    (model, path), fields = exported("distilgpt2"), samples("distilgpt2")
    other = trained(model, fields).train()
    other.zero_grad()
    checkpoint = {"epoch": 3, "state_dict": {f"module.{name}": each for name, each in other.state_dict().items()}}
    torch.save(checkpoint, tmp_path / "last.pth", _use_new_zipfile_serialization=zipped)
    assert_one_error(start(path, fields, "--weights", tmp_path / "last.pth"), "python -m lockstep_export convert")

    files = [tmp_path / "last.pth", tmp_path / "last.safetensors"]
    convert = [sys.executable, "-m", "lockstep_export", "convert", *files]
    helper = {"PYTHONPATH": Path(lockstep_export.__file__).parents[1]}
    succeed(convert, helper)
    assert_same_call(path, other, fields, "--weights", tmp_path / "last.safetensors")
    if zipped:
        torch.save(nn.Linear(1, 1), tmp_path / "last.pth")
        assert "Save model.state_dict() alone" in run(convert, helper).output
