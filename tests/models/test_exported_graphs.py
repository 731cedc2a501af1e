"""Each kind of node, argument, input and output of torch.export's schema, against eager PyTorch."""

import collections
import dataclasses
import functools
import json
import math
import zipfile

import pytest
import torch
from torch import nn
from torch._export.serde import schema
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.out_dtype import out_dtype
from torch.export import Dim
from torch.nn import functional

from exported import assert_same_call, eager_call, results, save_stock, start
from jobs import assert_one_error, run

LIBRARY = torch.library.Library("lockstep_test", "DEF")
LIBRARY.define(
    "mix(Tensor x, Tensor[][] groups, int[][] integers, float[][] floats, str[] words, bool[] switches) -> Tensor"
)
LIBRARY.define("weigh(Tensor x, Dict(str, Tensor) terms, float[] factors) -> Tensor")


def mix(x, groups, integers, floats, words, switches):
    def total(lists):
        return sum(place * sum(each) for place, each in enumerate(lists, 1))

    letters = sum(len(word) for word, is_on in zip(words, switches, strict=True) if is_on)
    return x * total(integers) + total(floats) + total(groups) + letters


LIBRARY.impl("mix", mix, "CompositeImplicitAutograd")
LIBRARY.impl("weigh", lambda x, it, by: x * it["scale"] * by[0] + it["shift"] * by[1], "CompositeImplicitAutograd")


class Around(nn.Module):
    """Calls a function on a layer's output, of [rows, 6]."""

    def __init__(self, function, **parts):
        super().__init__()
        torch.manual_seed(1)
        self.layer, self.function = nn.Linear(3, 6), function
        for name, part in parts.items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)

    def forward(self, x):
        return self.function(self, self.layer(x))


def rows(count, *shape):
    return (torch.randn(count, *(shape or (3,)), generator=torch.Generator().manual_seed(count)),)


def numbers(_, x):
    half, small = x.to(torch.bfloat16), (x * 9).to(torch.int16)
    limits = x.masked_fill(x > 0, -math.inf).exp(), x.clamp(max=math.inf), x.detach().masked_fill(x > 0, math.nan)
    return half * 2.5, small + 1, small * 0.5, (x > 0) + True, x * (1 + 2j), 2 - x, x.detach() // 2, *limits


def enumerations(_, x):
    image = x.view(-1, 2, 3, 1).contiguous(memory_format=torch.channels_last)
    made = torch.ones(2, dtype=torch.float64, layout=torch.strided, device=x.device), torch.full_like(x, 3)
    return image.clone(memory_format=torch.preserve_format), *made, functional.gelu(x, approximate="tanh")


def lists(_, x):
    first, second, third = x.split([1, 2, 3], dim=1)
    scaled = functional.interpolate(x[:, None], scale_factor=[1.5], mode="linear")
    many = torch._foreach_mul([first, second], [2, 3]) + torch._foreach_add([third], [0.5])
    put = x.index_put((torch.tensor([0]),), x.new_ones(6))
    return torch.cat([third, first], 1), x[:, torch.tensor([0, 2])], put, scaled, x.sum([]), *x.max(1), *many


def sizes(_, x):
    n = x.shape[0]
    integers = n + 2, n - 9, n * 3, (n - 9) // 2, (n - 9) % 4, n**2, -n, torch.sym_max(n, 5), torch.sym_min(n, 5)
    floats = n / 2, n**0.5, torch.sym_sqrt(torch.sym_float(n)), math.trunc(n / 3), torch.sym_ite(n > 4, n, n + 7)
    truths = n == 5, n != 5, n < 5, n <= 5, n >= 6, torch.sym_not(n > 5), (n > 2) & (n < 5), (n > 6) | (n < 3)
    scaled = x.to(torch.bfloat16) * n, x * (n / 2), x.reshape(n * 2, 3), functional.leaky_relu(x, 1 / n)
    return integers, floats, [torch.scalar_tensor(truth) for truth in truths], scaled, None, 3


def values(_, x):
    chosen = (x > 0).nonzero()
    torch._check(chosen.shape[0] >= 1)
    return x[x > 0].sum() / chosen.shape[0], x * x.detach().max().item(), x.new_ones((x > 0).sum().item())


def blocks(self, x):
    with torch.no_grad():
        constant = x.cos()
    with torch.autocast("cpu", torch.bfloat16):
        rough = x @ self.layer.weight
        with torch.autocast("cpu", enabled=False):
            fine = x @ self.layer.weight
    return x * constant, rough, fine


def branches(_, x):
    by_value = torch.cond(x.sum() > 0, lambda it: (it.sin(), it * 2), lambda it: (it.cos(), it * 3), (x,))
    return by_value, torch.cond(x.shape[0] > 4, lambda it: it + 1, lambda it: it * it, (x,))


def loops(_, x):
    other = x.mean(0)
    _, looped = while_loop(lambda i, _: i < 3, lambda i, it: (i + 1, (it * other).sin()), (torch.tensor(0), x))
    scanned = scan(lambda carry, row: (carry + row * other, carry * row), x[0].clone(), x)
    return looped, map_rows(lambda row, by: row * by, x, other), scanned


def prefix_sums(_, x):
    return x, associative_scan(lambda a, b: a + b, x.detach(), 0)


def vectorised(_, x):
    return torch.vmap(torch.vmap(torch.sin), 1, 1)(x), torch.vmap(lambda _: x[1] * 2)(x[0])


def in_place(self, x):
    x[:, :2] = x[:, 2:4] * 2
    x.view(-1)[0] += 1
    self.seen.add_(x.detach().sum(0))
    self.count.add_(1)
    return x.relu_() * self.count


def wide_product(_, x):
    small = (x * 50).to(torch.int8)
    return x, out_dtype(torch.ops.aten.mm.default, torch.int32, small, small.t())


def custom(_, x):
    mixed = torch.ops.lockstep_test.mix(
        x, [[x, x * 2], [x.sin()]], [[1, 2], [3]], [[0.5], [1.5]], ["a", "bc"], [False, True]
    )
    return mixed, torch.ops.lockstep_test.weigh(x, {"scale": x.cos(), "shift": x}, [0.5, 2.0])


def printing(_, x):
    torch.ops.aten._print("a line")
    return x


def recurrent(self, x):
    return self.lstm(x.view(-1, 2, 3))


def encoded(self, x):
    return self.encoder(x.view(-1, 3, 2).repeat(1, 1, 2))


STATE = {"seen": torch.zeros(6), "count": torch.tensor(2)}
GRAPHS = {
    **{each.__name__: Around(each) for each in (numbers, enumerations, lists, sizes, values, blocks, branches)},
    **{each.__name__: Around(each) for each in (loops, prefix_sums, vectorised, wide_product, custom)},
    "in_place": Around(in_place, **STATE),
    "recurrent": Around(recurrent, lstm=nn.LSTM(3, 4, 2, batch_first=True, dropout=0.5)),
    "encoded": Around(encoded, encoder=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
    "functional.in_place": Around(in_place, **STATE),
    "functional.norm": Around(lambda self, x: self.norm(x), norm=nn.BatchNorm1d(6)),
    "functional.printing": Around(printing),
}


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    @functools.cache
    def save(name):
        path = tmp_path_factory.mktemp(name) / "model.pt2"
        decomposed = name.startswith("functional")
        return save_stock(GRAPHS[name], path, rows(4), decomposed=decomposed, dynamic_shapes=({0: Dim.DYNAMIC},))

    return save


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_gives_the_outputs_gradients_and_buffers_of_its_model(archives, name):
    assert_same_call(archives(name), GRAPHS[name], rows(5))


@pytest.mark.parametrize("name", ["sizes", "branches"])
def test_sizes_steer_a_graph(archives, name):
    assert_same_call(archives(name), GRAPHS[name], (-rows(3)[0],))


def test_the_graphs_have_each_kind_of_argument_that_export_writes(archives):
    def kinds(value):
        if isinstance(value, dict):
            return {*value, *kinds(list(value.values()))}
        return {kind for each in value for kind in kinds(each)} if isinstance(value, list) else set()

    graphs = [json.loads(zipfile.ZipFile(path).read("model/models/model.json")) for path in map(archives, GRAPHS)]
    unseen = {field.name for field in dataclasses.fields(schema.Argument)} - kinds(graphs)
    # An object is refused as a pickle. Only other writers use the rest, so test_exported_files.py writes them by hand.
    assert unseen == {"as_custom_obj", "as_optional_tensor", "as_sym_bools", "as_sym_floats"}


Pair = collections.namedtuple("Pair", "left right")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test.Pair")


@dataclasses.dataclass
class Report:
    total: torch.Tensor
    absent: torch.Tensor | None
    parts: list


torch.export.register_dataclass(Report, serialized_type_name="test.Report")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, batch, pair, repeats, doubled=False, mask=None, **more):
        total = (batch["image"] - batch["hints"][1] * 2 + batch["hints"][0] * pair.left / pair.right) * self.scale
        more["counter"].add_(1)
        return {"report": Report(total * (2 if doubled else 1), mask, [total.repeat(repeats, 1)]), 7: total.sum()}


@pytest.mark.parametrize("decomposed", [False, True])
def test_inputs_and_outputs_are_nested_as_in_python(tmp_path, decomposed):
    def inputs(repeats):
        a, b, c, d, e, f = rows(6, 2, 3)[0].clone().unbind()
        nested = {"batch": {"image": a, "hints": [b, c]}, "pair": Pair(d, e), "repeats": repeats, "counter": f}
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, nested)

    example = inputs(2) | {"doubled": True, "mask": None}
    shapes = torch.utils._pytree.tree_map(lambda _: None, example) | {"repeats": Dim.DYNAMIC}
    path = save_stock(Nested(), tmp_path / "model.pt2", (), example, decomposed, dynamic_shapes=shapes)
    expected = eager_call(Nested(), inputs(3) | {"doubled": True})
    del expected["input.doubled"]
    torch.testing.assert_close(results(path, inputs(3)), expected)

    takes = "takes the tensors [batch.image, batch.hints.0, batch.hints.1, pair.left, pair.right, repeats, counter]"
    assert_one_error(start(path, inputs(3) | {"mask": torch.ones(1)}), takes, "was given 'mask'")
    assert_one_error(start(path, inputs(3) | {"pair": (torch.ones(2, 3),)}), takes, "'pair.right' is missing")
    assert_one_error(start(path, inputs(3) | {"counter": torch.ones(2, 3).long()}), "float32[2, 3]", "int64[2, 3]")


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.before = nn.Parameter(torch.randn(5))  # So that the others do not start their bucket.
        self.convolution, self.table = nn.Conv2d(2, 4, 3), nn.Parameter(torch.randn(8))
        self.after = nn.Parameter(torch.randn(5))

    def forward(self, images):
        maps = self.convolution(images).relu_().contiguous()
        windows = self.table.as_strided((3, 4), (2, 1), 0), maps.as_strided((2, 2), (4, 1), 1)
        flat = maps.view(maps.shape[0], -1)
        return (
            flat,
            maps.reshape(maps.shape[0], -1, 2).unflatten(1, (-1, 2)),
            flat.sin().float() * self.before[0],
            windows,
        )


def test_a_graph_outlives_the_strides_and_types_of_its_export(tmp_path):
    model = Images()
    path = save_stock(model, tmp_path / "model.pt2", rows(4, 2, 4, 4), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert_same_call(path, model, rows(3, 2, 4, 4), "--channels-last")
    assert_same_call(path, model, rows(3, 2, 4, 4), "--precision", "bf16", tolerance=0.05)


def test_the_limits_of_float32_follow_a_tensor_into_autocast(tmp_path):
    def masked(_, x):
        return x.masked_fill(x > 0, torch.finfo(x.dtype).min).clamp(max=torch.finfo(x.dtype).max)

    path = save_stock(Around(masked), tmp_path / "model.pt2", rows(4))
    assert_same_call(path, Around(masked), rows(4), "--precision", "bf16", tolerance=0.05)


@pytest.mark.parametrize("count", [0, 1])
def test_a_share_may_have_one_row_or_none(tmp_path, count):
    def flatten(_, x):
        return x.view(x.shape[0], -1, 2).unflatten(1, (-1, 1)).reshape(x.shape[0], -1)

    path = save_stock(Around(flatten), tmp_path / "model.pt2", rows(4), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert_same_call(path, Around(lambda _, x: x), rows(count))


class Two(nn.Module):
    def forward(self, x, y):
        return x.sum() + y.sum() * (2 if x.shape[1] % 3 == 0 else 1)


def test_sizes_that_export_ruled_out_are_refused(tmp_path):
    def refuses(x, y, *fragments):
        assert_one_error(start(path, (torch.ones(x), torch.ones(y))), "cannot run the model", *fragments)

    batch = Dim("batch", min=3, max=9)
    shapes = ({0: batch, 1: Dim.AUTO}, {0: 2 * batch + 1})
    path = save_stock(Two(), tmp_path / "model.pt2", (torch.ones(4, 6), torch.ones(9, 2)), dynamic_shapes=shapes)
    assert_same_call(path, Two(), (torch.ones(5, 9), torch.ones(11, 2)))
    refuses((2, 6), (5, 2), "batch size of its input 'x' is 2", "at least 3")
    refuses((10, 6), (21, 2), "at most 9")
    refuses((4, 6), (8, 2), "dimension 0 of its input 'y' is 8", "should be 9")
    refuses((4, 6), (9, 3), "dimension 1 of its input 'y' is 3", "fixed at 2")
    refuses((4, 7), (9, 2), "% 3", "x.size()[1] is 7")
    refuses((4,), (9, 2), "float32[dynamic, dynamic]", "float32[4]")


def test_a_share_of_one_row_excuses_no_guard_on_another_size(tmp_path):
    model = Around(lambda _, x: x * 2 if x.shape[1] != 16 else x)
    shapes = ({0: Dim.DYNAMIC, 1: Dim.AUTO},)
    path = save_stock(model, tmp_path / "model.pt2", rows(4, 8, 3), dynamic_shapes=shapes)
    assert_same_call(path, model, rows(1, 9, 3))
    assert_one_error(start(path, rows(1, 16, 3)), "!= 16")


class Variadic(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, flag, *rest, **more):
        first, second = rest[0], more["second"]
        is_usual = abs(first.shape[1] - 20) > 1 and round(second.shape[1] / 4) > 1
        return (first.sum(1) + second.sum(1)) * self.scale * (2 if flag and is_usual else 3)


@pytest.mark.parametrize("strict", [False, True])
def test_guards_are_checked_whatever_export_calls_the_inputs(tmp_path, strict):
    first, second = torch.ones(4, 8), torch.ones(4, 9)
    shapes = torch.export.ShapesCollection()
    shapes[first] = shapes[second] = {1: Dim.AUTO}
    path = tmp_path / "model.pt2"
    save_stock(Variadic(), path, (True, first), {"second": second}, dynamic_shapes=shapes, strict=strict)
    assert results(path, (torch.ones(4, 22), torch.ones(4, 6)))["output."].tolist() == [56] * 4
    assert_one_error(start(path, (torch.ones(4, 19), torch.ones(4, 6))), "holds only if abs(", "is 19")
    assert_one_error(start(path, (torch.ones(4, 22), torch.ones(4, 5))), "holds only if round(", "is 5")


def test_an_operators_error_names_its_module(tmp_path):
    model = nn.Sequential(collections.OrderedDict(words=nn.Embedding(5, 2)))
    path = save_stock(model, tmp_path / "model.pt2", (torch.tensor([1, 2]),))
    assert results(path, (torch.tensor([4, 0], dtype=torch.int16),))["output."].equal(model(torch.tensor([4, 0])))
    assert "in aten.embedding.default (words" in start(path, (torch.tensor([1, 5]),)).output


def layers():
    return nn.Sequential(
        *(nn.Unflatten(1, (2, 3)), nn.BatchNorm1d(2), nn.Dropout(0.3), nn.BatchNorm1d(2, track_running_stats=False)),
        *(nn.InstanceNorm1d(2, track_running_stats=True), nn.AlphaDropout(0.3), nn.RReLU(), nn.Dropout1d(0.5)),
    )


@pytest.mark.parametrize("name", ["recurrent", "encoded", "functional.norm", "layers"])
def test_eval_switches_a_lone_training_graph(archives, tmp_path, name):
    model = GRAPHS.get(name) or Around(lambda self, x: self.layers(x), layers=layers())
    path = archives(name) if name in GRAPHS else save_stock(model, tmp_path / "model.pt2", rows(5))
    assert_same_call(path, model, rows(5))
    assert_same_call(path, model.eval(), rows(5), "--eval")
    model.train()


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Around(lambda _, x: x * x.new_empty(x.shape[0], 1).bernoulli_(0.5)), "random numbers in aten.bernoulli_"),
        (GRAPHS["in_place"], "updates 'seen'"),
        (Around(lambda self, x: self.norm(x), norm=nn.utils.parametrizations.spectral_norm(nn.Linear(6, 2))), "._u'"),
    ],
)
def test_eval_says_when_it_cannot(tmp_path, model, reason):
    path = save_stock(model, tmp_path / "model.pt2", rows(4))
    assert_one_error(start(path, rows(4), "--eval"), "cannot be put in eval()", reason, "lockstep_export.export")


def test_a_graph_of_evaluation_runs_and_does_not_train(tmp_path):
    model = Around(lambda self, x: self.layers(x), layers=layers()).eval()
    path = save_stock(model, tmp_path / "model.pt2", rows(4), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert_one_error(start(path, rows(4)), "cannot be trained", "(layers.1", "exported in eval() mode", "keep_in_eval")
    assert "Training is refused" in run(["lockstep", "inspect", path]).output
    assert_same_call(path, model, rows(4), "--eval")


@pytest.mark.parametrize(
    ("part", "decomposed"), [(nn.Dropout(0.1), False), (nn.BatchNorm1d(6), False), (nn.BatchNorm1d(6), True)]
)
def test_a_stock_graph_with_a_part_in_evaluation_does_not_train(tmp_path, part, decomposed):
    model = Around(lambda self, x: functional.rrelu(self.part(x), 0.1, 0.1, training=True), part=part.eval())
    path = save_stock(model, tmp_path / "model.pt2", rows(4), decomposed=decomposed)
    assert_one_error(start(path, rows(4)), "cannot be trained", "(part")
    if isinstance(part, nn.Dropout):
        assert_one_error(start(path, rows(4), "--batch-norm", "frozen"), "cannot be trained", "(part")
    else:
        assert_same_call(path, model, rows(4), "--batch-norm", "frozen")


@pytest.mark.parametrize("decomposed", [False, True])
def test_batch_norms_can_be_frozen(tmp_path, decomposed):
    model = Around(lambda self, x: self.norm(x), norm=nn.BatchNorm1d(6))
    model(*rows(9))
    path = save_stock(model, tmp_path / "model.pt2", rows(4), None, decomposed, dynamic_shapes=({0: Dim.DYNAMIC},))
    assert_one_error(start(path, rows(1)), "(norm", "one value for each channel", "Synchronized or Frozen")
    if decomposed:
        assert_one_error(start(path, rows(1), "--batch-norm", "synchronized"), "without run_decompositions()")
    assert_same_call(path, model.eval(), rows(1), "--batch-norm", "frozen")
