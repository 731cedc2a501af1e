"""Norms, rotations, gates and adapters are fused as real models spell them, and their look-alikes are left alone."""

import re

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.nn import functional

from exported import assert_same_call, eager_call, results, save_stock
from jobs import succeed

WIDTH = 20


class Chains(nn.Module):
    """Calls a function on two layers' outputs, each of [rows, positions, WIDTH]."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(1)
        self.function, self.first, self.second = function, nn.Linear(3, WIDTH), nn.Linear(3, WIDTH)
        self.down, self.up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)
        self.weight = nn.Parameter(torch.randn(WIDTH))
        self.frozen = nn.Parameter(torch.randn(WIDTH), requires_grad=False)

    def forward(self, x):
        return self.function(self, self.first(x), self.second(x))


def normed(x, of=None, power=2, axis=-1, **options):
    return x * torch.rsqrt(torch.add((x if of is None else of).pow(power).mean(axis, keepdim=True), 0.01, **options))


def turned(x, at=5, axis=-1):
    return torch.cat((-x[..., at:], x[..., :at]), axis)


def heads_and_tables(x, y):
    angles = y.detach()[:, None, :, :10]
    return x.unflatten(2, (2, 10)).transpose(1, 2), angles.cos(), angles.sin()


def fused(self, x, y):
    heads, cos, sin = heads_and_tables(x, y)
    shared = normed(y)
    return (
        self.weight * normed(x).to(x.dtype),
        self.frozen * normed(x),
        (normed(x) * (1.0 + self.weight)).add_(1),
        self.weight[:10] * normed(heads),
        functional.rms_norm(x, [WIDTH], self.weight, 0.1),
        functional.rms_norm(heads, [10], eps=0.1),
        shared * self.weight + shared,
        normed(x) * self.weight[:1],
        heads * cos + turned(heads) * sin,
        heads * heads.cos() + turned(heads) * heads.sin(),
        functional.silu(x) * y,
        functional.silu(x) * x,
        y * functional.gelu(x, approximate="tanh"),
        y + self.up(self.down(x)) * 2.0,
        (y + self.up(self.down(x)) * 0.3).mul_(2),
        y.transpose(0, 1) + self.up(self.down(x.transpose(0, 1))) * 3,
    )


def other_norms(self, x, y):
    root = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.01)
    square, edited = x[0, :3, :3], x.detach().clone()
    early = torch.rsqrt(edited.pow(2).mean(-1, keepdim=True) + 0.01)
    edited[:].add_(1)
    return (
        normed(x, of=y),
        normed(x, power=4),
        normed(x, axis=1),
        normed(x, axis=(-1, -2)),
        normed(x, alpha=50),
        x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.weight.abs()),
        square * torch.rsqrt(square.pow(2).mean(-1) + 0.01),
        x * root + root,
        x * torch.rsqrt((x.pow(2).mean(-1, keepdim=True) + 0.01).add_(1)),
        edited * early,
        functional.rms_norm(x.unflatten(2, (2, 10)), [2, 10], eps=0.1),
    )


def other_rotations(_, x, y):
    heads, cos, sin = heads_and_tables(x, y)
    shared = turned(heads)
    return (
        heads * cos + turned(heads, at=4) * sin,
        heads * cos + turned(heads.flip(1)) * sin,
        heads * cos - turned(heads) * sin,
        torch.add(heads * cos, turned(heads) * sin, alpha=2),
        heads * cos + torch.cat((heads[..., 5:], -heads[..., :5]), -1) * sin,
        heads * cos + torch.cat((-heads[..., :5], heads[..., 5:]), -1) * sin,
        heads * cos + torch.cat((-heads[..., 1::2], heads[..., ::2]), -1) * sin,
        heads * cos + torch.cat((-heads[:, 1:], heads[:, :1]), 1) * sin,
        heads * cos + shared * sin + shared,
    )


def other_gates_and_adapters(self, x, y):
    shared, update = functional.silu(x), self.up(self.down(x))
    edited = x.detach().clone()
    early = functional.silu(edited)
    edited.add_(1)
    return (
        shared * y + shared,
        early * y,
        functional.silu(x) * self.weight,
        functional.gelu(x) * y,
        y + update * 2.0 + update,
        y + self.up(self.down(x)) * self.weight,
        y[:1] + self.up(self.down(x)) * 2.0,
        torch.add(y, self.up(self.down(x)) * 2.0, alpha=3),
        y + functional.linear(self.down(x), self.up.weight, self.weight) * 2.0,
    )


def inputs(rows=5):
    return (torch.randn(rows, 7, 3, generator=torch.Generator().manual_seed(rows)),)


def export(function, folder):
    return save_stock(Chains(function), folder / "model.pt2", inputs(4), dynamic_shapes=({0: Dim.AUTO},))


def fusions_of(path):
    said = re.findall(r"(norms|rotations|gates|adapters) \((\d+)\)", succeed(["lockstep", "inspect", path]).output)
    return {name: int(count) for name, count in said}


def assert_as_in_float64(path, model, given, *flags, **options):
    expected = eager_call(model.double(), tuple(it.double() if it.is_floating_point() else it for it in given))
    for name, actual in results(path, given, *flags, **options).items():
        wanted = expected.pop(name).double()
        torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=1e-5 * wanted.abs().max().item(), msg=name)
    assert not expected


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return export(fused, tmp_path_factory.mktemp("fused"))


def test_each_spelling_is_fused(path):
    assert fusions_of(path) == {"norms": 8, "rotations": 2, "gates": 3, "adapters": 3}


@pytest.mark.parametrize("operators", ["auto", "libtorch"])
def test_fused_chains_give_what_float64_gives(path, operators):
    assert_as_in_float64(path, Chains(fused), inputs(), variables={"LOCKSTEP_OPERATORS": operators})


def test_fused_chains_run_on_a_simulated_gpu(path):
    flags = ["--device", "cuda", "--cuda-tf32", "off"]
    assert_as_in_float64(path, Chains(fused), inputs(), *flags, variables={"SIMULATED_GPUS": 1})


def test_fused_chains_keep_their_types_under_autocast_and_take_no_rows(path):
    actual = results(path, inputs(), "--precision", "bf16")
    for name, expected in eager_call(Chains(fused), inputs(), autocast=True).items():
        torch.testing.assert_close(actual[name], expected, rtol=0, atol=0.03 * expected.abs().max().item(), msg=name)
    assert_same_call(path, Chains(fused), inputs(0))


@pytest.mark.parametrize("function", [other_norms, other_rotations, other_gates_and_adapters])
def test_look_alikes_are_left_alone(tmp_path, function):
    path = export(function, tmp_path)
    assert fusions_of(path) == {}
    assert_as_in_float64(path, Chains(function), inputs())


class Adapted(nn.Module):
    def __init__(self, name):
        super().__init__()
        torch.manual_seed(1)
        sizes = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(
            name, vocab_size=9, num_hidden_layers=1, head_dim=6, initializer_range=0.3, use_cache=False, **sizes
        )
        lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        self.model = peft.get_peft_model(transformers.AutoModel.from_config(config), lora).get_base_model()
        for name, parameter in self.named_parameters():
            if "norm" in name:
                nn.init.normal_(parameter.requires_grad_())

    def forward(self, ids):
        return self.model(ids).last_hidden_state


@pytest.mark.parametrize(("name", "norms"), [("llama", 3), ("qwen3", 5), ("gemma2", 5)])
def test_real_models_are_fused(tmp_path, name, norms):
    model, ids = Adapted(name), (torch.arange(18).view(3, 6) % 8 + 1,)
    path = save_stock(model, tmp_path / "model.pt2", ids)
    assert fusions_of(path) == {"norms": norms, "rotations": 2, "gates": 1, "adapters": 7}
    assert_as_in_float64(path, model, ids)
    assert_as_in_float64(path, model, ids, "--recompute", "--shard", "parameters", "--bucket-bytes", 256, ranks=2)
