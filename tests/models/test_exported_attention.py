"""Attention computes only what its mask shows, and the host never waits for a GPU to find that out."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim
from torch.nn import functional

from exported import eager_call, results, save_stock, start

GPU = {"SIMULATED_GPUS": 1}
LIBTORCH = {"LOCKSTEP_OPERATORS": "libtorch"}
SHAPE = {0: Dim.DYNAMIC, 1: Dim.AUTO}


def watched(path, inputs, *flags, variables=GPU, pattern=r"\w+"):
    """How each attention was called, and how often the host had waited by the last."""
    job = start(path, inputs, "--watch", *flags, variables=variables)
    assert job.status == 0, job.output
    waits = re.findall(r"after (\d+) waits", job.output)
    assert (waits[0] != "0") == ("SIMULATED_GPUS" in variables)  # Moving the model to a GPU waits.
    return re.findall(f"Attention is ({pattern})", job.output), int(waits[-1]) - int(waits[0])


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
    assert_attends(path, Masks(), tokens(4, 9, padded=True), [*padded[:-1], "plain"], variables=LIBTORCH)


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


def packed(*rows):
    """The ids and positions of rows, each of which has samples of these lengths."""
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    return torch.arange(positions.numel()).view_as(positions).square() % 7, positions


class Packed(nn.Module):
    """Six heads of queries on two of keys, under the masks that `shows` makes of two tokens' samples and positions."""

    def __init__(self, shows, dropout=0.0, repeats_in_place=True):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.shows, self.dropout = nn.Embedding(7, 40), shows, dropout
        self.repeats_in_place = repeats_in_place

    def repeated(self, heads):
        rows, _, length, width = heads.shape
        if self.repeats_in_place:
            return heads[:, :, None].expand(rows, 2, 3, length, width).reshape(rows, 6, length, width)
        return heads[:, None].expand(rows, 3, 2, length, width).reshape(rows, 6, length, width)

    def forward(self, ids, positions):
        x = (self.words(ids) + positions[..., None].sin()).unflatten(2, (10, 4)).transpose(1, 2)
        query, key, value = x[:, :6], self.repeated(x[:, 6:8]), self.repeated(x[:, 8:])
        samples = (positions == 0).cumsum(1)
        same = samples[:, None, :, None] == samples[:, None, None]
        masks = self.shows(same, positions[:, None, :, None], positions[:, None, None], x)
        return [functional.scaled_dot_product_attention(query, key, value, each, self.dropout) for each in masks]


def usual(same, query, key, _):
    return same & (key <= query), same, (query - 4 < key) & (query >= key) & same


def unusual(same, query, key, x):
    added = torch.zeros_like(same, dtype=x.dtype).masked_fill(~same, torch.finfo(torch.float32).min)
    return added, added.clamp(min=-1), key <= query, same & (key < query), same | (key == 0), same & (key != 1)


def export_packed(model, folder):
    return save_stock(model, folder / "model.pt2", packed([3, 5], [8]), dynamic_shapes=(SHAPE, SHAPE))


@pytest.fixture(scope="module")
def usual_path(tmp_path_factory):
    return export_packed(Packed(usual), tmp_path_factory.mktemp("usual"))


def assert_as_in_float64(path, model, inputs, *flags, **options):
    """Returns how attention was called, such as "causal 5 2" for 5 keys in 2 heads."""
    calls, waits = watched(path, inputs, *flags, pattern=r"\w+ with \d+ keys in \d+", **options)
    found = load_file(path.parent / "results.safetensors")
    torch.testing.assert_close(found, eager_call(model.double(), inputs), rtol=1e-4, atol=1e-4, check_dtype=False)
    assert waits == 0
    return [" ".join(call.split()[i] for i in (0, 2, 5)) for call in calls]


@pytest.mark.parametrize("variables", [GPU, LIBTORCH])
def test_each_sample_of_a_packed_row_attends_by_itself_without_repeated_keys(usual_path, variables):
    def calls(*rows):
        return assert_as_in_float64(
            usual_path, Packed(usual), packed(*rows), variables=variables | {"OMP_NUM_THREADS": 1}
        )

    assert calls([3, 1, 900]) == [
        *("causal 3 2", "plain 1 2", "causal 900 2"),
        *("plain 3 2", "plain 1 2", "plain 900 2"),
        *("causal 3 2", "plain 1 2", "dense 900 2"),
    ]
    assert calls([7]) == ["causal 7 2", "plain 7 2", "dense 7 2"]
    assert calls([640], [240, 400])[:3] == ["causal 640 2", "causal 240 2", "causal 400 2"]
    # For so little, a GPU is not called more often.
    assert calls([5, 4], [5, 4])[0] == ("dense 9 2" if variables == GPU else "causal 5 2")


def test_our_own_kernel_takes_a_packed_row_in_one_call(usual_path):
    variables = {"LOCKSTEP_OPERATORS": "avx2", "OMP_NUM_THREADS": 1}
    if re.search("has no (effect|AVX2)", start(usual_path, packed([2]), variables=variables).output):
        pytest.skip("this build or processor has no kernels")
    for inputs in (packed([30, 1, 69]), packed([40, 60], [100])):
        assert assert_as_in_float64(usual_path, Packed(usual), inputs, variables=variables) == ["spans 100 2"] * 3
    narrow = results(usual_path, inputs, "--precision", "bf16", variables=variables)
    torch.testing.assert_close(
        narrow["output.0"], eager_call(Packed(usual), inputs, True)["output.0"], atol=0.03, rtol=0
    )


def test_masks_and_repetitions_that_only_look_alike_keep_their_results(tmp_path):
    model = Packed(unusual, repeats_in_place=False)
    path = export_packed(model, tmp_path)
    for variables in (GPU, LIBTORCH, {}):
        assert assert_as_in_float64(path, model, packed([330, 400]), variables=variables)[-5:] == ["dense 730 6"] * 5


def test_dropout_within_samples_draws_the_numbers_of_the_whole_row(tmp_path):
    path = export_packed(Packed(usual, 0.3), tmp_path)
    for inputs in (packed([3, 1, 6]), packed([2, 7], [9], [6, 3])):
        assert assert_as_in_float64(path, Packed(usual, 0.3), inputs, variables={}) == []


class Decoder(Classifier):
    def forward(self, ids, positions):
        return self.body(input_ids=ids, position_ids=positions).last_hidden_state


def test_the_samples_that_transformers_packs_give_what_each_gives_alone(tmp_path):
    torch.manual_seed(0)
    layers = {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 4, "sliding_window": 4}
    layers["layer_types"] = ["sliding_attention", "full_attention"]
    config = transformers.AutoConfig.for_model("gemma3_text", use_cache=False, initializer_range=0.5, **SIZES | layers)
    model = Decoder(transformers.AutoModel.from_config(config)).train()
    path, inputs = export_packed(model, tmp_path), packed([3, 900, 2])
    alone = torch.cat([model(*sample) for sample in zip(*(it.split([3, 900, 2], 1) for it in inputs), strict=True)], 1)
    assert watched(path, inputs) == (["causal", "dense", "causal", "causal", "causal", "causal"], 0)
    expected = eager_call(model, inputs)
    for variables in (GPU, LIBTORCH, {}):
        found = results(path, inputs, "--recompute", "--shard", "parameters", variables=variables)
        torch.testing.assert_close(found["output."], alone, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-2)
