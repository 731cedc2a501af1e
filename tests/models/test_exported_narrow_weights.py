"""Weights that a graph keeps in 16 bits give what their widened copies give, and no such copy is held for backward."""

import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.export import Dim
from torch.nn import functional

from exported import assert_same_call, eager_call, results, save_stock
from jobs import succeed


def narrow(*sizes, dtype=torch.bfloat16, trains=False):
    return nn.Parameter((torch.randn(sizes) / sizes[-1] ** 0.5).to(dtype), requires_grad=trains)


class Block(nn.Module):
    """Each line uses a 16-bit weight in another way."""

    def __init__(self):
        super().__init__()
        self.matrix, self.halves, self.experts = narrow(20, 20), narrow(20, 20, dtype=torch.half), narrow(4, 20, 20)
        self.filters, self.trained = narrow(20, 20, 1), narrow(20, 20, trains=True)
        self.bias = nn.Parameter(torch.randn(20))

    def forward(self, x, tokens):
        def wide(weight):
            return weight.to(self.bias.dtype)

        x = functional.linear(x, wide(self.matrix), self.bias).relu_()
        x = x + torch.addmm(self.bias, x.flatten(0, 1), wide(self.halves)).view_as(x)
        x = x + torch.addmm(self.bias, x.flatten(0, 1), wide(self.matrix), alpha=0.5).view_as(x)
        x = x @ wide(self.experts)[1].t() + functional.linear(self.bias, wide(self.matrix))
        x = x + torch.bmm(wide(self.experts)[tokens.flatten() % 4], x.flatten(0, 1)[..., None]).view_as(x)
        x = x + torch.einsum("abi,eoi->abo", x, wide(self.experts)) / 2
        x = x + functional.conv1d(x.transpose(1, 2), wide(self.filters)).transpose(1, 2)
        x = x * wide(self.matrix).flatten()[:20] + functional.linear(x, wide(self.trained))
        return x.tanh()


class Narrow(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.table, self.shift = narrow(30, 20), nn.Parameter(torch.randn(20))
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, tokens):
        table = self.table.to(self.shift.dtype)
        x = functional.embedding(tokens, table).add_(self.shift)
        for block in self.blocks:
            x = block(x, tokens)
        return functional.linear(x.mean(1), table)


def tokens_of(rows):
    return torch.randint(30, (rows, 5), generator=torch.Generator().manual_seed(rows))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    file = tmp_path_factory.mktemp("narrow") / "model.pt2"
    return save_stock(Narrow(), file, (tokens_of(4),), dynamic_shapes=({0: Dim.DYNAMIC},))


@pytest.mark.parametrize("operators", ["auto", "libtorch"])
def test_outputs_and_gradients_are_those_of_float64(path, operators):
    assert "narrow_weights (21)" in succeed(["lockstep", "inspect", path]).output
    actual = results(path, (tokens_of(7),), variables={"LOCKSTEP_OPERATORS": operators})
    expected = eager_call(Narrow().double(), (tokens_of(7),))
    assert actual.keys() == expected.keys()
    for name, each in actual.items():
        tolerance = 1e-2 if each.dtype == torch.bfloat16 else 2e-5
        torch.testing.assert_close(each.double(), expected[name].double(), rtol=tolerance, atol=tolerance)


def test_autocast_and_no_rows_give_what_pytorch_gives(path):
    assert_same_call(path, Narrow(), (tokens_of(7),), "--precision", "bf16", tolerance=0.05)
    assert_same_call(path, Narrow(), (tokens_of(0),))


def test_it_goes_with_recomputation_sharding_and_a_simulated_gpu(tmp_path):
    model = Narrow()
    for block in model.blocks:
        block.trained.requires_grad_(False)
    path = save_stock(model, tmp_path / "model.pt2", (tokens_of(4),), dynamic_shapes=({0: Dim.DYNAMIC},))

    def trained(*flags, **options):
        results(path, (tokens_of(11), torch.arange(11)), "--batch-size", 5, "--lr", 0.01, *flags, **options)
        return load_file(tmp_path / "model.safetensors")

    expected = trained("--as-written")
    assert not expected["shift"].equal(model.shift)
    flags = ["--recompute", "--shard", "parameters"]
    on_gpus = trained(*flags, "--device", "cuda", "--cuda-tf32", "off", ranks=2, variables={"SIMULATED_GPUS": 2})
    for weights in trained(*flags, ranks=2), on_gpus:
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Repeated(nn.Module):
    """As written, each of its 24 uses holds 16 MiB."""

    def __init__(self):
        super().__init__()
        self.stack, self.shift = narrow(1, 2048, 2048), nn.Parameter(torch.zeros(1, 2048))

    def forward(self, x):
        x = x + self.shift
        for _ in range(8):
            x = functional.linear(x, self.stack.float()[0])
            x = torch.bmm(x[None], self.stack.float())[0]
            x = torch.einsum("ai,eoi->ao", x, self.stack.float().transpose(1, 2))
        return x


def test_backward_holds_no_wide_copies(tmp_path):
    inputs = {"x": torch.ones(1, 2048)}
    save_file(inputs, tmp_path / "data")
    path = save_stock(Repeated(), tmp_path / "model.pt2", (), inputs)

    def peak_mebibytes(*flags):
        """A child's peak starts from its parent's, so a small process starts the job."""
        job = ["exported_job", "--model", path, "--data", tmp_path / "data", "--out", tmp_path, *flags]
        return int(succeed([sys.executable, "-c", PRINT_PEAK, *job]).output.split()[-1]) / 1024

    assert peak_mebibytes() < peak_mebibytes("--as-written") - 20 * 16
