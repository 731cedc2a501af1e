"""Each rewrite for speed gives what the graph as written and eager PyTorch give, and keeps off its look-alikes."""

import json
import math
import re
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from exported import assert_same_call, results, save_stock
from jobs import succeed

ROOT = math.sqrt(2 / math.pi)


class Sequences(nn.Module):
    """Calls a function on a layer's output, of [rows, positions, 8], and on a mask of [rows, positions]."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(1)
        self.function, self.layer, self.norm = function, nn.Linear(3, 8), nn.LayerNorm(8)
        self.up, self.down, self.head = nn.Linear(8, 12), nn.Linear(12, 8), nn.Linear(8, 200)

    def forward(self, x, mask):
        return self.function(self, self.layer(x), mask)

    def block(self, x):
        return self.norm(x + functional.dropout(self.down(functional.gelu(self.up(x))), 0.3))


def activations(_, x, __):
    x = x * 3
    shared = torch.sigmoid(x)
    return (
        0.5 * x * (1.0 + torch.tanh(ROOT * (x + 0.044715 * torch.pow(x, 3.0)))),
        x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))),
        (x * (1 + torch.erf(x / math.sqrt(2)))) / 2,
        (x * shared).add_(1),
        shared,
    )


def other_curves(_, x, __):
    changed = x.clone()
    gate = torch.sigmoid(changed.detach())
    early = changed.detach().clone()
    late_gate = torch.sigmoid(early)
    early.add_(1)
    return (
        x * torch.sigmoid(1.702 * x),
        0.5 * x * (1.0 + torch.tanh(ROOT * (x + 0.0447 * x**3))),
        x * torch.sigmoid(x.flip(1)),
        changed * gate,
        early * late_gate,
    )


def curves_of_what_an_alias_overwrites(_, x, __):
    def without_gradients(tensor):
        with torch.no_grad():
            return tensor[:]

    results = []
    for same in (
        lambda it: functional.dropout(it, 0),
        lambda it: functional.dropout1d(it, 0, training=False),
        lambda it: it.type_as(x),
        lambda it: torch.einsum("abc->acb", it),
        lambda it: torch.broadcast_tensors(x, it)[1],
        lambda it: it.sum_to_size(it.shape),
        torch.atleast_2d,
        torch.vmap(lambda row: row[:]),
        without_gradients,
    ):
        source = x.detach().clone()
        alias, gate = same(source[:]), torch.sigmoid(source)
        alias.add_(1)
        results.append(source * gate + x)
    return results


def one_position(self, x, mask):
    first = self.block(x + x.mean(1, keepdim=True) * mask[..., None])[:, 0]
    last = self.block(x.cumsum(1) + torch.arange(8))[:, -1]
    return first, last, functional.dropout(x, 0.5)


def positions_that_matter(self, x, _):
    returned = self.block(x)
    mixed = functional.layer_norm(self.block(x), x.shape[1:])
    edited = self.up(x)
    edited[:, 0] += edited[:, 1].clone()
    return returned, returned[:, 0], mixed[:, 0], self.up(x)[..., 1], self.up(x).softmax(1)[:, 0], edited[:, 0]


def positions_in_unusual_places(self, x, _):
    swapped = x.transpose(0, 1).contiguous().transpose(0, 1)
    overwritten = swapped * 2
    before_the_write = self.up(overwritten)[:, 0]
    overwritten += 1
    return (
        functional.linear(x, self.norm.weight)[-1],
        functional.linear(x, self.up.weight, self.up(x[0]))[:, 0],
        functional.dropout(swapped + self.down(self.up(x)), 0.5)[:, 0],
        before_the_write,
        overwritten,
    )


def masks(_, x, mask):
    heads = x.unflatten(2, (2, 4)).transpose(1, 2)
    causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
    keys = mask[:, None, None]
    return [
        functional.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), each, dropout)
        for each in (keys, keys & causal, causal.T, causal[None])
        for dropout in (0, 0.2)
    ]


def losses(self, x, mask):
    logits, targets = self.head(x).flatten(0, 1), (mask.long().cumsum(1) * 7).masked_fill(~mask, -100).flatten()
    edited = logits * 2
    before_edit = functional.cross_entropy(edited, targets)
    return (
        functional.cross_entropy(logits, targets),
        functional.cross_entropy(logits, targets.clamp(min=7), ignore_index=7),
        functional.cross_entropy(logits, targets, label_smoothing=0.1),
        functional.cross_entropy(logits, targets, reduction="sum"),
        functional.cross_entropy(logits, targets, torch.arange(200.0)),
        before_edit + edited.zero_().sum(),
    )


REWRITTEN = {
    activations: "activations (4)",
    other_curves: None,
    curves_of_what_an_alias_overwrites: None,
    one_position: "unused_positions (2)",
    positions_that_matter: None,
    positions_in_unusual_places: None,
    masks: "attention_masks (6)",
    losses: "cross_entropy (2)",
}


def batch(rows, positions, padded=True):
    mask = torch.ones(rows, positions, dtype=torch.bool)
    mask[1:, -2:] = not padded
    return torch.randn(rows, positions, 3, generator=torch.Generator().manual_seed(rows)), mask


def export(function, folder):
    shape = {0: Dim.DYNAMIC, 1: Dim.AUTO}
    return save_stock(Sequences(function), folder / "model.pt2", batch(4, 6), dynamic_shapes=(shape, shape))


@pytest.mark.parametrize("function", REWRITTEN)
def test_a_rewrite_applies_only_where_it_keeps_the_outputs_and_gradients(tmp_path, function):
    path = export(function, tmp_path)
    said = re.search(r"Rewritten for speed: (.*)\.", succeed(["lockstep", "inspect", path]).output)
    assert (said and said[1]) == REWRITTEN[function]
    assert_same_call(path, Sequences(function), batch(5, 7))


def test_masks_that_hide_nothing_or_the_future_give_the_same_attention(tmp_path):
    assert_same_call(export(masks, tmp_path), Sequences(masks), batch(5, 7, padded=False))


def test_one_position_is_taken_under_autocast_and_from_no_rows(tmp_path):
    path = export(one_position, tmp_path)
    assert_same_call(path, Sequences(one_position), batch(5, 7), "--precision", "bf16", tolerance=0.05)
    assert_same_call(path, Sequences(one_position), batch(0, 7))


def test_without_the_rewrites_a_graph_has_the_bits_of_its_model(tmp_path):
    path, plain = export(activations, tmp_path), {"variables": {"LOCKSTEP_OPERATORS": "libtorch"}}
    expected = Sequences(activations)(*batch(5, 7))[0]
    assert results(path, batch(5, 7), "--as-written", **plain)["output.0"].equal(expected)
    assert not results(path, batch(5, 7), **plain)["output.0"].equal(expected)


def moved(_, x, __):
    return (
        x.sin().to(x.device),
        x.sin().to(x.device, non_blocking=True),
        x.sin().cpu(),
        x.sin().float(),
        x.sin().to(x.device, torch.float32),
    )


def test_a_move_to_a_device_keeps_the_type_that_autocast_gave(tmp_path):
    assert_same_call(export(moved, tmp_path), Sequences(moved), batch(5, 7), "--precision", "bf16", tolerance=0.05)


class Patterns(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        self.weight, self.head = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(160, 8).bfloat16())

    def forward(self, x, labels):
        keys = x[:, :1].unsqueeze(2).expand(-1, -1, 2, -1, -1).reshape(x.shape)
        x = functional.scaled_dot_product_attention(x, keys, keys)
        x = functional.rms_norm(functional.silu(x) * x, [8], self.weight)
        x = x + self.up(self.down(x)) * 2.0
        head = self.head.float()
        return functional.cross_entropy(functional.linear(x + head[0], head).flatten(0, 2), labels)


@pytest.fixture(scope="module")
def patterns(tmp_path_factory):
    inputs = torch.ones(3, 2, 4, 8), torch.arange(24)
    return save_stock(Patterns(), tmp_path_factory.mktemp("patterns") / "model.pt2", inputs)


@pytest.mark.parametrize(
    ("rewrite", "node", "argument"),
    [
        ("attention_masks", "unsqueeze", 0),
        ("attention_masks", "scaled_dot_product_attention", 0),
        ("gates", "silu", 0),
        ("norms", "rms_norm", 2),
        ("adapters", "linear_1", 1),
        ("narrow_weights", "to", 0),
    ],
)
def test_a_node_that_lacks_a_tensor_is_left_alone(patterns, tmp_path, rewrite, node, argument):
    """Only a damaged file has such a node, and LibTorch says what is wrong when it runs."""
    assert rewrite in succeed(["lockstep", "inspect", patterns]).output
    for stand_in in [{"as_int": 1}] + ([] if node == "rms_norm" else [{"as_none": True}]):
        with zipfile.ZipFile(patterns) as sound, zipfile.ZipFile(tmp_path / "model.pt2", "w") as damaged:
            for name in sound.namelist():
                contents = sound.read(name)
                if name.endswith("models/model.json"):
                    program = json.loads(contents)
                    nodes = program["graph_module"]["graph"]["nodes"]
                    (found,) = (it for it in nodes if it["outputs"] == [{"as_tensor": {"name": node}}])
                    found["inputs"][argument]["arg"] = stand_in
                    contents = json.dumps(program)
                damaged.writestr(name, contents)
        assert f"{rewrite} (" not in succeed(["lockstep", "inspect", tmp_path / "model.pt2"]).output
