"""Attention does without its mask wherever it can, and the host never waits for a GPU to find that out."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim
from torch.nn import functional

from exported import eager_call, save_stock, start

GPU = {"SIMULATED_GPUS": 1}
SHAPE = {0: Dim.DYNAMIC, 1: Dim.AUTO}


def watched(path, inputs, *flags, variables=GPU):
    """How each attention was called, and how often the host had waited by the last."""
    job = start(path, inputs, "--watch", *flags, variables=variables)
    assert job.status == 0, job.output
    waits = re.findall(r"after (\d+) waits", job.output)
    assert (waits[0] != "0") == bool(variables)  # Moving the model to a GPU waits.
    return re.findall(r"Attention is (\w+)", job.output), int(waits[-1]) - int(waits[0])


def assert_attends(path, model, inputs, kinds, *flags, **options):
    assert watched(path, inputs, *flags, **options) == (kinds, 0)
    found = load_file(path.parent / "results.safetensors")
    torch.testing.assert_close(found, eager_call(model, inputs), rtol=1e-4, atol=1e-4)


def tokens(rows, length, padded=False):
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[1:, -2:] = int(not padded)
    return torch.arange(rows * length).view(rows, length) % 6 + 1, mask


class Masks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.bias = nn.Embedding(7, 4), nn.Parameter(torch.zeros(1, 1, 1, 1))
        self.register_buffer("future", torch.full((32, 32), -torch.inf).triu(1), persistent=False)
        self.register_buffer("loaded", torch.ones(32, 32, dtype=torch.bool))

    def forward(self, ids, mask):
        x, length = self.words(ids)[:, None], ids.shape[1]
        places, keys = torch.arange(length, device=ids.device), mask.bool()[:, None, None]
        causal = places[:, None] >= places
        filled = x.new_ones(length, length, dtype=torch.bool)
        filled[:, 1:] = False
        masks = (
            x.new_ones(length, length, dtype=torch.bool),
            causal,
            self.future[:length, :length],
            torch.vmap(torch.vmap(torch.ge, (None, 0)), (0, None))(places, places),
            keys,
            keys & causal,
            (ids != 0)[:, None, None],
            (1.0 - mask[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min,
            causal & (places[:, None] - places < 6),
            filled,
            self.future[:length, :length].clamp(min=-1),
            self.bias.expand(1, 1, length, length),
            self.loaded[:length, :length],
        )
        return [functional.scaled_dot_product_attention(x, x.sin(), x.cos(), each) for each in masks]


def test_masks_are_known_from_sizes_and_from_the_hosts_copy_of_the_inputs(tmp_path):
    path = save_stock(Masks(), tmp_path / "model.pt2", tokens(3, 8), dynamic_shapes=(SHAPE, SHAPE))
    of_sizes, never = ["plain", "causal", "causal", "causal"], ["dense"] * 4
    assert_attends(path, Masks(), tokens(2, 5), [*of_sizes, "plain", "causal", "plain", "plain", "causal", *never])
    padded = [*of_sizes, "dense", "dense", "plain", "dense", "dense", *never]
    assert_attends(path, Masks(), tokens(4, 9, padded=True), padded)
    assert_attends(path, Masks(), tokens(4, 9, padded=True), [*padded[:-1], "plain"], variables=None)


class Classifier(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, ids, mask):
        return self.body(input_ids=ids, attention_mask=mask).last_hidden_state.sum(1)


SIZES = {"vocab_size": 7, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.mark.parametrize(("name", "kind"), [("bert", "plain"), ("llama", "causal")])
def test_a_loaders_batches_have_a_mask_only_where_they_are_padded(tmp_path, name, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, use_cache=False, **SIZES, **NO_DROPOUT)
    model = Classifier(transformers.AutoModel.from_config(config)).train()
    path = save_stock(model, tmp_path / "model.pt2", tokens(3, 8), dynamic_shapes=(SHAPE, SHAPE))
    ids, mask = tokens(6, 5)
    assert set(watched(path, (ids, mask), "--recompute", "--shard", "parameters")[0]) == {kind}
    found = load_file(tmp_path / "results.safetensors")
    torch.testing.assert_close(found["output."], model(ids, mask))
    mask[3, -2:] = 0
    data = {"ids": ids, "mask": mask.to(torch.int8), "labels": torch.arange(6)}
    assert watched(path, data, "--batch-size", 2, "--lr", 0)[0] == [kind, "dense", kind] * 3
    torch.testing.assert_close(load_file(tmp_path / "results.safetensors")["predictions"], model(ids, mask))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x, factor):
        return functional.scaled_dot_product_attention(x, x, x * self.scale * factor)


def test_an_integer_input_makes_the_host_wait_for_nothing(tmp_path):
    x = torch.arange(24.0).view(2, 3, 4).cos()
    path = save_stock(Scaled(), tmp_path / "model.pt2", (x, 3), dynamic_shapes=(None, Dim.DYNAMIC))
    assert_attends(path, Scaled(), (x, 5), ["plain"])
