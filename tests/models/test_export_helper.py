"""What the helper makes right, what it refuses, and that it leaves the caller's model alone."""

import contextlib
import copy
import random
import re
import weakref
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from safetensors.torch import load_file
from torch import is_autocast_enabled, nn
from torch.nn import functional

import lockstep_export
from exported import assert_same_call, eager_call, results
from lockstep_export import loadability

ROWS, RATE = 6, 0.3


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.pt2"


def vectors(rows=4 * ROWS):
    generator = torch.Generator().manual_seed(0)
    return {"x": torch.randn(rows, 3, generator=generator), "labels": torch.randint(5, (rows,), generator=generator)}


def assert_trains_as_in_python(model, path, *flags, **options):
    """An epoch from the same weights, and then the predictions of eval()."""
    fields = vectors()
    found = results(path, fields, "--batch-size", ROWS, "--lr", RATE, *flags, **options)
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9)
    for x, labels in zip(fields["x"].split(ROWS), fields["labels"].split(ROWS), strict=True):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    torch.testing.assert_close(load_file(path.parent / "model.safetensors"), model.state_dict(), rtol=0, atol=1e-5)
    torch.testing.assert_close(found["predictions"], model.eval()(fields["x"]), rtol=0, atol=1e-5)


@contextlib.contextmanager
def left_alone(model):
    def state():
        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        return (
            {name: (id(it), it.data_ptr(), it._version, it.grad, it.tolist()) for name, it in tensors.items()},
            [{name: (id(it), repr(it)) for name, it in vars(module).items()} for module in model.modules()],
            (torch.get_rng_state().tolist(), random.getstate(), repr(numpy.random.get_state())),
            (torch.overrides._get_current_function_mode_stack(), torch.is_autocast_enabled),
        )

    before = state()
    yield
    assert state() == before


def export(model, path, example=None, **options):
    with left_alone(model):
        lockstep_export.export(model, vectors(2)["x"] if example is None else example, path, **options)


def assert_refused(model, path, *fragments, **options):
    with left_alone(model), pytest.raises(lockstep_export.ExportError) as caught:
        lockstep_export.export(model, options.pop("example", vectors(2)["x"]), path, **options)
    for fragment in fragments:
        assert fragment in str(caught.value)
    assert len(str(caught.value)) < 1000
    assert not list(path.parent.iterdir())


class Around(nn.Linear):
    def __init__(self, function, **parts):
        super().__init__(3, 5)
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, super().forward(x))


def float32_if_needed():
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext()


def float32_unseen():
    return torch.autocast("cpu", enabled=False) if is_autocast_enabled("cpu") else contextlib.nullcontext()


class Rotary(nn.Module):
    """bfloat16 holds the positions of a short text exactly, and not those of a long one."""

    def __init__(self, region):
        super().__init__()
        self.words, self.head, self.region = nn.Embedding(7, 4), nn.Linear(4, 5), region
        self.register_buffer("rates", torch.tensor([[1, 0.5, 0.25, 0.125]]))

    def forward(self, ids):
        with torch.no_grad(), self.region():
            turns = (torch.arange(ids.shape[1]).float()[:, None] @ self.rates).float().cos()
        return self.head(self.words(ids) * turns)


def text(length):
    return torch.randint(7, (2, length), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("check", [True, False])
def test_a_float32_region_that_opens_only_under_autocast_is_kept(path, check):
    model = Rotary(float32_if_needed)
    export(model, path, text(16), dynamic=[1], check=check)
    assert_same_call(path, model, (text(1024),))
    expected = eager_call(model, (text(1024),), autocast=True)["output."]
    torch.testing.assert_close(results(path, (text(1024),), "--precision", "bf16")["output."], expected)


def test_a_region_that_tracing_misses_shows_at_a_realistic_length(path):
    assert_refused(Rotary(float32_unseen), path, "under bfloat16 autocast", "1024]", example=text(16), dynamic=[1])


def test_a_long_text_is_shortened_to_fit_a_table_of_positions(path):
    class Learnt(Rotary):
        def forward(self, ids):
            return super().forward(ids) + self.places(torch.arange(ids.shape[1]))

    model = Learnt(float32_unseen)
    model.places = nn.Embedding(600, 5)
    assert_refused(model, path, "under bfloat16 autocast", "512]", example=text(16), dynamic=[1])


@pytest.mark.parametrize("narrow", [lambda: torch.get_autocast_dtype("cpu"), lambda: torch.bfloat16])
def test_a_cast_that_is_only_for_autocast_stays_out_of_float32(path, narrow):
    model = Around(lambda _, x: x.to(narrow()) if torch.is_autocast_enabled("cpu") else x)
    export(model, path)
    assert_same_call(path, model, (vectors()["x"],))


def test_a_model_that_computes_otherwise_under_autocast_is_refused(path):
    model = Around(lambda _, x: x * 2 if torch.is_autocast_enabled("cpu") else x)
    assert_refused(model, path, "under bfloat16 autocast", "x * 2 if torch.is_autocast_enabled")


class Merging(nn.Linear):
    """As loralib's layers."""

    def __init__(self):
        super().__init__(3, 5)
        self.weight.requires_grad_(False)
        self.down, self.up, self.merged = nn.Parameter(torch.randn(2, 3)), nn.Parameter(torch.zeros(5, 2)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += self.up @ self.down * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


class MergingIntoTrainable(Merging):
    def __init__(self):
        super().__init__()
        self.weight.requires_grad_(True)

    @torch.no_grad()
    def train(self, mode=True):
        if self.merged == mode:
            self.weight += self.up @ self.down * (-1 if mode else 1)
            self.merged = not mode
        return nn.Module.train(self, mode)


class Swapping(nn.Linear):
    """It evaluates with an average of its weights."""

    def __init__(self):
        super().__init__(3, 5)
        self.register_buffer("other", self.weight.detach().clone())

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data, self.other.data = self.other.data, self.weight.data
        return super().train(mode)

    def forward(self, x):
        if self.training:
            self.other.lerp_(self.weight.detach(), 0.5)
        return super().forward(x)


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(3, 5)
        self.cached = None

    def train(self, mode=True):
        self.cached = None if mode else self.weight.detach().tanh()
        return super().train(mode)

    def forward(self, x):
        return functional.linear(x, self.weight.tanh() if self.training else self.cached, self.bias)


class CachingInBuffer(Caching):
    def __init__(self):
        super().__init__()
        del self.cached
        self.register_buffer("cached", None, persistent=False)


class CachingLazily(nn.Linear):
    """As the attention of timm's LeViT."""

    def __init__(self):
        super().__init__(3, 5)
        self.cache = {}

    def train(self, mode=True):
        if mode:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        weight = self.weight.tanh() if self.training else self.cache.setdefault("weight", self.weight.tanh())
        return functional.linear(x, weight, self.bias)


@pytest.mark.parametrize("kind", [Merging, MergingIntoTrainable, Swapping, Caching, CachingInBuffer, CachingLazily])
def test_what_eval_computes_follows_the_weights(path, kind):
    model = kind()
    export(model, path)
    assert_trains_as_in_python(model, path)


def test_a_merged_model_is_saved_unmerged_and_stays_merged(path):
    model = Merging()
    nn.init.normal_(model.up)
    export(model.eval(), path)
    assert_trains_as_in_python(model, path, ranks=2)


def test_an_eval_that_train_does_not_undo_is_refused(path):
    class Folding(nn.Linear):
        def train(self, mode=True):
            self.weight.data *= 1 if mode else 2
            return super().train(mode)

    assert_refused(Folding(3, 5), path, "in train() mode", "Folding.train (", "if train() undoes it")


def test_a_cache_that_goes_stale_is_refused(path):
    class Stale(CachingLazily):
        train = nn.Module.train

    assert_refused(Stale(), path, "in eval() mode", "CachingLazily.forward (", "'cache.weight'")


class Taught(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.student, self.update = nn.Linear(3, 5), update
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        if self.training:
            for teacher, student in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                self.update(teacher, student)
        return self.student(x) + self.teacher(x)


def assigning(teacher, student):
    teacher.data = 0.9 * teacher.data + 0.1 * student.data


def in_place(teacher, student):
    teacher.data.mul_(0.9).add_(student.data, alpha=0.1)


def constraining(_, student):
    student.data = student.data.clamp(-0.3, 0.3)


@pytest.mark.parametrize("update", [assigning, in_place, constraining])
def test_a_write_through_data_reaches_the_weight(path, update):
    model = Taught(update)
    export(model, path)
    assert_trains_as_in_python(model, path)


class MergingTaught(Taught):
    def __init__(self):
        super().__init__(assigning)
        self.blocks = nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), Merging()))

    def forward(self, x):
        return super().forward(x) + self.blocks(x)


def test_written_and_merged_weights_go_with_sharding_recomputation_and_a_simulated_gpu(path):
    model = MergingTaught()
    export(model, path)
    assert_trains_as_in_python(model, path, "--shard", "parameters", "--recompute", ranks=2)
    assert_trains_as_in_python(model, path, "--device", "cuda", ranks=2, variables={"SIMULATED_GPUS": 2})


def test_a_slow_update_that_the_graph_loses_is_refused(path):
    class Replacing(Taught):
        def forward(self, x):
            self.teacher.bias = nn.Parameter(self.teacher.bias.lerp(self.student.bias, 1e-3), requires_grad=False)
            return self.student(x)

    assert_refused(Replacing(None), path, "the change of teacher.bias", "Replacing.forward (", "copy_ or lerp_")


def test_a_write_to_what_backward_needs_is_refused(path):
    def late(self, x):
        x = x * self.bias
        self.bias.data = self.bias.data / 2
        return x

    assert_refused(Around(late), path, "writes through .data", "Write to it before it is used")


def wrapped_pretrained():
    """from_pretrained returns a model in evaluation mode, and a new wrapper is in training mode."""
    backbone = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    return nn.Sequential(backbone.eval(), nn.Dropout(0.2), nn.Linear(8, 5))


def test_all_of_a_model_trains(path):
    model = wrapped_pretrained()
    export(model, path)
    assert_same_call(path, model.train(), (vectors()["x"],))


def test_the_parts_that_are_named_stay_in_evaluation_mode(path):
    model = wrapped_pretrained()
    assert_refused(model, path, "keep_in_eval has '0.7'", keep_in_eval="0.7")
    export(model, path, keep_in_eval=["0.1", model[1]])
    model[0][2].train()
    model[1].eval()
    assert_same_call(path, model, (vectors()["x"],))


def counting(self, x):
    self.steps += 1
    return x * 2 if self.steps == 5000 else x


@pytest.mark.parametrize(
    ("function", "fragments"),
    [
        (lambda _, x: x * 2 if random.random() < 1e-6 else x, ["random generator", "if random.random() <"]),
        (lambda _, x: x * 2 if numpy.random.rand() < 1e-6 else x, ["random generator", "if numpy.random.rand() <"]),
        (lambda self, x: x * 2 if self.own.random() < 1e-6 else x, ["random generator", "if self.own.random() <"]),
        (counting, ["the Python number 'steps'", "if self.steps == 5000"]),
    ],
)
def test_a_rare_branch_in_python_is_refused(path, function, fragments):
    assert_refused(Around(function, own=numpy.random.default_rng(0), steps=0), path, *fragments)


def test_records_that_the_model_never_reads_are_no_obstacle(path):
    def recording(self, x):
        self.steps += 1
        self.history.append(x.detach())
        self.latest = x.detach()
        return x

    model = Around(recording, steps=0, history=[])
    export(model, path)
    assert_trains_as_in_python(model, path)


def test_a_hook_on_a_parameter_is_refused(path):
    def halve(gradient):
        return gradient / 2

    model = nn.Linear(3, 5)
    model.bias.register_hook(halve)
    assert_refused(model, path, "the gradient of bias", "halve (")


def test_a_layer_drop_of_zero_exports(path):
    def dropping(self, x):
        return x if self.training and torch.rand([]) < self.layerdrop else functional.dropout(x.sin(), 0.5)

    assert_refused(Around(dropping, layerdrop=0.1), path, "torch.rand([]) < self.layerdrop", "layerdrop=0")
    model = Around(dropping, layerdrop=0.0)
    export(model, path)
    assert_same_call(path, model, (vectors()["x"],))


@torch.library.custom_op("lockstep_helper_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


def connectionist(_, x):
    lengths = torch.ones_like(x[:, 0], dtype=torch.long)
    return functional.ctc_loss(x.log_softmax(1)[None], lengths[:, None], lengths, lengths)


def force(self, x):
    return torch.autograd.grad(functional.silu(self.head(x)).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    ("function", "fragments"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, ["if x.sum() > 0", "torch.where"]),
        (lambda _, x: x + torch.from_numpy(x.detach().numpy()), ["x.detach().numpy()", "move it to the dataset"]),
        (lambda _, x: x * len(x), ["x * len(x)", "x.shape[i]"]),
        (connectionist, ["return functional.ctc_loss(", "at::ctc_loss"]),
        (force, ["return torch.autograd.grad(", "torch::autograd::grad"]),
        (lambda _, x: doubled(x), ["lockstep_helper_test.doubled", "return self.function(", "written in Python"]),
    ],
)
def test_what_cannot_be_traced_or_loaded_is_refused_by_its_line(path, capfd, function, fragments):
    assert_refused(Around(function, head=nn.Linear(5, 5)), path, Path(__file__).name, *fragments)
    assert len(capfd.readouterr().err.splitlines()) < 5


def test_the_helper_knows_what_the_reader_runs():
    def source(name):
        return (Path(__file__).parents[2] / "models/exported" / name).read_text()

    def table(name):
        return set(re.findall(r'^    \{"(\w+)", \d', source(name), re.MULTILINE))

    assert table("arithmetic.cpp") == loadability.ARITHMETIC
    assert table("functions.cpp") == loadability.VMAP
    special = set(re.findall(r'if \(name == "(\w+)"', source("higher_order.cpp")))
    assert table("higher_order.cpp") | special == loadability.HIGHER_ORDER
    assert tuple(map(int, re.findall(r"kSchemaM\w+ = (\d+)", source("program.h")))) == loadability.NEWEST_SCHEMA
    assert f"{{{loadability.LARGEST_GRAPH >> 20}}} << 20U" in source("archive.h")


def test_the_callers_no_grad_and_autocast_do_not_reach_the_graph(path):
    def frozen(self, x):
        with torch.no_grad():
            x = x.float().sin()
        return self.head(x)

    model = Around(frozen, head=nn.Linear(5, 5))
    with torch.inference_mode(), torch.autocast("cpu"):
        export(model, path)
    assert_trains_as_in_python(model, path)


def test_a_lora_in_bfloat16_is_no_false_alarm(path):
    """Eager attention is causal by a flag and the graph's by a mask, so the two round differently."""
    import peft
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=7, num_hidden_layers=4, initializer_range=0.3, **sizes)
    base = transformers.LlamaForCausalLM(config)
    model = peft.get_peft_model(base.bfloat16().eval(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    inputs = {"input_ids": text(48), "attention_mask": torch.ones_like(text(48)), "labels": text(48)}
    lockstep_export.export(model, inputs, path, dynamic=[1])
    assert results(path, inputs)["output.loss"].item() == pytest.approx(model(**inputs).loss.item(), rel=0.01)


def test_experts_run_as_grouped_products(path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=7, num_hidden_layers=1, num_local_experts=3, use_cache=False, **sizes
    )
    model = transformers.MixtralForCausalLM(config)
    lockstep_export.export(model, {"input_ids": text(4)}, path, dynamic=[1])
    assert b"aten._grouped_mm" in path.read_bytes()
    assert_same_call(path, model, {"input_ids": text(9)})


def test_keywords_that_go_to_kwargs_have_dynamic_sizes(path):
    class Passing(nn.Embedding):
        def forward(self, ids, **others):
            return super().forward(ids) * others["position_ids"][..., None]

    model = Passing(7, 3)
    export(model, path, {"position_ids": text(4) + 1, "ids": text(4)}, dynamic=[1])
    assert_same_call(path, model, {"ids": text(9), "position_ids": text(9) + 1})


def test_a_length_that_the_graph_would_refuse_is_told(path):
    class Chunking(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * (2 if ids.shape[1] > 100 else 1)

    assert_refused(Chunking(7, 3), path, "a length of 127", example=text(4), dynamic=[1], longest=1000)
    export(Chunking(7, 3), path, text(4), dynamic=[1], longest=100)


@pytest.mark.parametrize(("dropout", "traces"), [(0.0, 1), (0.5, 2)])
def test_modes_that_are_alike_are_traced_once(path, dropout, traces):
    model = nn.Sequential(nn.Linear(3, 5), nn.Dropout(dropout))
    with mock.patch.object(torch.export, "export", wraps=torch.export.export) as tracing:
        export(model, path)
    assert tracing.call_count == traces
    fields = {"input": vectors()["x"], "labels": vectors()["labels"]}
    predictions = results(path, fields, "--batch-size", ROWS, "--lr", 0)["predictions"]
    torch.testing.assert_close(predictions, model.eval()(fields["input"]))


class Borrowing(nn.Module):
    """It has frozen matrices in two types, one that is tied, and one that is read from outside its module."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(7, 64), nn.Linear(64, 7)
        self.mixing, self.exact, self.trained = (nn.Linear(64, 64) for _ in range(3))
        self.head.weight = self.words.weight
        self.bfloat16().requires_grad_(False)
        self.exact = nn.Linear(64, 64).requires_grad_(False)
        self.trained.requires_grad_(True)

    def forward(self, ids):
        x = self.trained(self.words(ids).to(self.head.weight.dtype))
        return self.head(self.exact(x @ self.mixing.weight + self.mixing.bias))


def test_in_float32_only_frozen_matrices_keep_16_bits(path):
    model = Borrowing()
    types = {name: weight.dtype for name, weight in model.state_dict().items()}
    with lockstep_export.in_float32(model):
        export(model, path, text(4), dynamic=[1])
    assert {name: weight.dtype for name, weight in model.state_dict().items()} == types
    assert type(model.words) is nn.Embedding

    saved = torch.export.load(path).state_dict
    narrow = {name for name, weight in saved.items() if weight.dtype == torch.bfloat16}
    assert narrow == {"words.weight", "head.weight", "mixing.weight"}
    assert_same_call(path, model.float(), (text(9),))


def test_in_float32_no_widened_copy_waits_for_backward():
    model, copies = Borrowing(), []
    expected = eager_call(copy.deepcopy(model).float(), (text(4),))["gradient.trained.weight"]

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            copies.extend([weakref.ref(result.untyped_storage())] if func is torch.Tensor.float else [])
            return result

    with lockstep_export.in_float32(model):
        with Watching():
            output = model(text(4))
        assert [each() for each in copies] == [None] * 4
        [gradient] = torch.autograd.grad(output.flatten() @ torch.arange(output.numel()).cos(), model.trained.weight)
    torch.testing.assert_close(gradient, expected)


@pytest.mark.parametrize("make", [Merging, lambda: Taught(in_place), lambda: Taught(assigning)])
def test_in_float32_a_write_to_a_frozen_matrix_is_refused(path, make):
    model = make().bfloat16()
    with lockstep_export.in_float32(model), pytest.raises(lockstep_export.ExportError, match="Convert that module"):
        lockstep_export.export(model, vectors(2)["x"], path)
