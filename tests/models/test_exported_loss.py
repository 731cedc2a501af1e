"""A model's own loss on a divided batch, its labels, and what its forward pass changes, against eager PyTorch."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

import lockstep_export
from exported import assert_same_call, results, save_stock, start
from jobs import assert_one_error, succeed

pytestmark = pytest.mark.timeout(400)

# Three ranks get 2, 1 and 1 rows of a batch, and the last batch has one row.
SAMPLES, BATCH, LENGTH, CLASSES, RATE = 13, 4, 6, 5, 0.02
TRAIN = ["--batch-size", BATCH, "--lr", RATE]


def tagged():
    """Every batch has a counted label, and many shares have none."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(1, CLASSES, (SAMPLES, LENGTH), generator=generator)
    kept = torch.tensor([5, 1, 0, 3, 2, 6, 4, 0, 1, 0, 0, 2, 3])
    return {
        "x": torch.randn(SAMPLES, LENGTH, 3, generator=generator),
        "labels": labels.masked_fill(torch.arange(LENGTH) >= kept[:, None], -100),
    }


class Tagger(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Sequential(nn.Linear(3, 8), nn.Tanh()), nn.Linear(8, CLASSES))
        self.log_scale = nn.Parameter(torch.tensor(0.3))
        self.register_buffer("class_weights", torch.tensor([0, 0.3, 1.1, 0.7, 2.3]))
        self.loss = loss

    def forward(self, x, labels):
        logits = self.layers(x)
        loss = self.loss(self, logits, labels)
        return (loss if isinstance(loss, dict) else {"loss": loss}) | {"logits": logits}


def entropy(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def many_terms(self, logits, labels):
    mask = labels.ne(-100)
    with torch.autocast("cpu", enabled=False):
        loss = entropy(logits, labels, label_smoothing=0.1) * self.log_scale.exp() - self.log_scale
    with torch.no_grad():
        counted = mask[:, 0].type_as(logits).sum().clamp(min=1)
    loss += logits[:, 0].square().sum() / counted / 5
    terms = [
        entropy(logits, labels.clamp(min=0), weight=self.class_weights),
        logits.abs().sum() / 100,
        logits[:, 1].sum() / logits.shape[0],
        logits[mask].square().mean(),
        (logits[..., 0] * mask).mean() / mask.float().mean(),
        (logits[..., 1] * (mask / (mask.sum() + 1))).sum(),
        self.layers[1].weight.square().sum(),
    ]
    return loss + torch.stack(terms).mean()


def over_own_mask(_, logits, labels):
    mask = logits.argmax(-1).ne(labels).logical_and(labels.ne(-100)).float()
    return (logits.square().mean(-1) * mask).sum() / mask.sum()


def with_weight(_, logits, labels):
    count = labels.ne(-100).sum()
    return {"loss": entropy(logits, labels, reduction="sum") / count.clamp(min=1), "loss_weight": count}


def train_eagerly(model, fields, size):
    """The weights after an epoch, each step's loss, and the mean loss of the batches afterwards."""

    def batches(rows):
        return [tree_map(lambda it, first=first: it[first : first + rows], fields) for first in range(0, SAMPLES, rows)]

    model, losses = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9)
    for batch in batches(size):
        optimizer.zero_grad()
        losses.append(model(**batch)["loss"])
        losses[-1].backward()
        optimizer.step()
    model.eval()
    by_rows = sum(model(**batch)["loss"].item() * len(tree_leaves(batch)[0]) for batch in batches(BATCH)) / SAMPLES
    return model.state_dict(), torch.stack(losses).detach().double(), by_rows


def assert_trains_as_eager(path, model, fields, *flags, accumulate=1, data=None, **options):
    found = results(path, data or fields, *TRAIN, "--accumulate", accumulate, *flags, **options)
    weights, losses, evaluated = train_eagerly(model, fields, BATCH * accumulate)
    assert losses.isfinite().all()
    torch.testing.assert_close(found["step_losses"], losses, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(load_file(path.parent / "model.safetensors"), weights, rtol=0, atol=1e-5)
    return found["loss"].item(), evaluated


def save(model, folder, fields=None):
    fields = fields or tagged()
    shapes = {name: {0: Dim.DYNAMIC} for name in fields}
    return save_stock(model, folder / "model.pt2", (), fields, dynamic_shapes=shapes)


def rule_of(path):
    return succeed(["lockstep", "inspect", path]).output.partition("Its own loss ")[2].partition("\n")[0]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    model = Tagger(many_terms)
    return save(model, tmp_path_factory.mktemp("many")), model


@pytest.mark.parametrize(
    ("ranks", "accumulate", "flags"),
    [
        (None, 1, []),
        (None, 3, []),
        (3, 1, []),
        (2, 2, ["--shard", "parameters", "--recompute"]),
        (2, 2, ["--device", "cuda"]),
        (None, 1, ["--micro-batch-size", 3]),
        (3, 2, ["--micro-batch-size", 1, "--device", "cuda"]),
    ],
)
def test_terms_with_different_counts_are_those_of_the_whole_batch(many, ranks, accumulate, flags):
    variables = {"SIMULATED_GPUS": ranks} if "cuda" in flags else None
    found, expected = assert_trains_as_eager(
        *many, tagged(), *flags, accumulate=accumulate, ranks=ranks, variables=variables
    )
    assert found == pytest.approx(expected, rel=1e-5)


def test_such_terms_have_the_same_bits_in_exact_mode_and_after_a_resume(many):
    path, _ = many
    assert_trains_as_eager(*many, tagged(), "--exact", 1, accumulate=2)
    alone = {name: each.clone() for name, each in load_file(path.parent / "model.safetensors").items()}
    flags = [*TRAIN, "--accumulate", 2, "--exact", 1, "--checkpoints"]
    results(path, tagged(), *flags, "--max-iters", 2, ranks=3)
    results(path, tagged(), *flags, ranks=2)
    torch.testing.assert_close(load_file(path.parent / "model.safetensors"), alone, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("loss", "rule"),
    [
        (lambda _, logits, labels: entropy(logits, labels, reduction="sum"), "rows in 1 place"),
        (lambda _, logits, labels: entropy(logits, labels, reduction="sum") / (labels > 0).sum(), "rows in 2 places"),
        (lambda _, logits, labels: logits[labels > 0].square().mean(), "that its mask selects"),
        (over_own_mask, "counts by the sum of its mask"),
        (with_weight, "counts by the output 'loss_weight'"),
    ],
)
def test_each_rule_gives_the_whole_batch_and_is_named(tmp_path, loss, rule):
    model = Tagger(loss)
    path = save(model, tmp_path)
    assert_trains_as_eager(path, model, tagged(), accumulate=2, ranks=2)
    assert rule in rule_of(path)


def test_counting_does_not_make_a_gpus_host_wait(tmp_path):
    path = save(Tagger(lambda _, x, y: entropy(x, y) + x.square().mean() + x.sum() / x.numel()), tmp_path)
    fields = {name: each[:12] for name, each in tagged().items()}
    for flags in ([], ["--micro-batch-size", 1]):
        found = results(path, fields, *TRAIN, *flags, "--device", "cuda", ranks=2, variables={"SIMULATED_GPUS": 2})
        assert found["host_waits"][0] == found["host_waits"][2]


def balance(_, logits, labels):
    chosen = functional.one_hot(logits.argmax(-1), CLASSES).float().mean((0, 1))
    return entropy(logits, labels) + (chosen * logits.softmax(-1).mean((0, 1))).sum()


def contrastive(_, logits, _labels):
    return functional.cross_entropy(logits[:, 0] @ logits[:, 1].T, torch.arange(logits.shape[0]))


@pytest.mark.parametrize(
    ("loss", "fragment"),
    [
        (lambda _, logits, _labels: logits.square().mean().sqrt(), "aten.sqrt.default"),
        (lambda _, logits, _labels: (logits - logits.mean(0)).abs().mean(), "depend on the other rows"),
        (lambda _, logits, _labels: logits.softmax(0).square().mean(), "aten.softmax"),
        (lambda _, logits, _labels: logits.amax(), "another way than a sum or a mean"),
        (lambda _, logits, _labels: logits.sum() / logits.gt(0).sum(), "is not linear"),
        (lambda *given: over_own_mask(*given) + entropy(*given[1:]), "known only once the model has run"),
        (contrastive, "depend on the other rows"),
    ],
)
def test_other_losses_are_named_as_refused(tmp_path, loss, fragment):
    rule = rule_of(save(Tagger(loss), tmp_path))
    assert rule.startswith("is refused")
    assert fragment in rule


def test_a_balance_term_is_refused_wherever_a_batch_is_divided_unless_rows_are_chosen(tmp_path):
    model = Tagger(balance)
    path = save(model, tmp_path)
    for flags, ranks in (([], 2), (["--accumulate", 2], None), (["--exact", 2], None)):
        job = start(path, tagged(), *TRAIN, *flags, ranks=ranks)
        assert_one_error(job, "aten.mul.Tensor", "test_exported_loss.py", "loss_weight", "loss_counts_by_rows")
        assert "Started" not in job.output
    assert_one_error(start(path, tagged(), *TRAIN, "--micro-batch-size", 2), "loss_weight", "loss_counts_by_rows")
    assert_trains_as_eager(path, model, tagged())

    halves = [model(**{name: each[rows] for name, each in tagged().items()})["loss"] for rows in ([0, 1], [2, 3])]
    found = results(path, tagged(), *TRAIN, "--by-rows", "--max-iters", 1, ranks=2)
    assert found["step_losses"].item() == pytest.approx(sum(halves).item() / 2, rel=1e-5)


def test_a_fixed_batch_size_hides_what_a_sum_is_divided_by(tmp_path):
    def rule(loss):
        return rule_of(save_stock(Tagger(loss), tmp_path / "model.pt2", (), tagged()))

    assert "a fixed batch size" in rule(lambda _, logits, _labels: logits.sum() / logits.shape[0])
    assert "the targets that are not ignored" in rule(lambda _, logits, labels: entropy(logits, labels))


@pytest.mark.parametrize("task", ["PreTraining", "QuestionAnswering"])
def test_bert_with_two_losses_follows_python(tmp_path, task):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = getattr(transformers, f"BertFor{task}")(transformers.BertConfig(vocab_size=CLASSES, **sizes, **dropout))
    fields = {"input_ids": torch.randint(CLASSES, (SAMPLES, LENGTH)), "attention_mask": tagged()["x"][..., 0].gt(-1)}
    places = torch.arange(SAMPLES) % 4 * 2  # The fourth is past the end, and so is ignored.
    if task == "PreTraining":
        fields |= {"labels": tagged()["labels"], "next_sentence_label": places // 4}
    else:
        fields |= {"start_positions": places, "end_positions": places + 2}

    class Plain(nn.Module):
        """With one output that has rows."""

        def __init__(self):
            super().__init__()
            self.bert = model

        def forward(self, **inputs):
            loss, logits, _ = self.bert(**inputs, return_dict=False)
            return {"loss": loss, "logits": logits}

    path = tmp_path / "model.pt2"
    lockstep_export.export(Plain(), fields, path, dynamic=[1], check=False)
    assert_trains_as_eager(path, Plain(), fields, accumulate=2, ranks=3)


class Words(nn.Module):
    """Any of its inputs could take another's tensor."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.kinds = nn.Embedding(CLASSES, CLASSES), nn.Embedding(CLASSES, CLASSES)

    def forward(self, input_ids, token_type_ids=None, labels=None):
        logits = self.words(input_ids) + (0 if token_type_ids is None else self.kinds(token_type_ids))
        return {"loss": entropy(logits, labels), "logits": logits}


def words(*names):
    order = ["input_ids", "token_type_ids", "labels"]
    return {
        name: torch.randint(CLASSES, (SAMPLES, LENGTH), generator=torch.manual_seed(order.index(name)))
        for name in names
    }


def test_the_targets_go_to_the_labels_wherever_the_example_had_those(tmp_path):
    fields = words("labels", "input_ids")
    data = (fields["input_ids"], fields["labels"])
    path = save(Words(), tmp_path, fields)
    assert_trains_as_eager(path, Words(), fields, data=data)
    assert_one_error(start(path, (*data, fields["labels"]), *TRAIN), "too many")
    assert_one_error(start(path, data), "'labels' and 'input_ids' either way round")


def test_tensors_without_names_fill_keywords_only_in_the_order_of_forward(tmp_path):
    path, fields = tmp_path / "model.pt2", words("input_ids", "token_type_ids", "labels")
    lockstep_export.export(Words(), fields, path, check=False)
    assert_trains_as_eager(path, Words(), fields, data=tuple(fields.values()))
    assert_same_call(path, Words(), tuple(fields.values()))

    lockstep_export.export(Words(), words("token_type_ids", "input_ids", "labels"), path, check=False)
    assert_one_error(start(path, tuple(fields.values()), *TRAIN), "'token_type_ids' and 'input_ids' either way round")
    save(Words(), tmp_path, fields)
    assert_one_error(start(path, tuple(fields.values()), *TRAIN), "Give the tensors their names")


class Distilling(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.student = nn.utils.parametrizations.spectral_norm(nn.Linear(3, CLASSES))
        self.head, self.teacher = nn.Linear(CLASSES, CLASSES), nn.Linear(CLASSES, CLASSES).requires_grad_(False)

    def forward(self, x, labels):
        if self.training:
            with torch.no_grad():
                self.teacher.weight.lerp_(self.head.weight, 0.5)
        hidden = self.student(x)
        logits = self.head(hidden) + self.teacher(hidden.detach())
        return {"loss": entropy(logits, labels), "logits": logits}


def test_a_rank_without_rows_keeps_up_with_a_teacher_and_a_spectral_norm(tmp_path):
    path = tmp_path / "model.pt2"
    lockstep_export.export(Distilling(), tagged(), path, check=False)
    predictions = [results(path, tagged(), *TRAIN, ranks=ranks)["predictions"] for ranks in (None, 2)]
    torch.testing.assert_close(*predictions, rtol=0, atol=1e-5)
    gpus = {"variables": {"SIMULATED_GPUS": 2}, "ranks": 2}
    assert_trains_as_eager(path, Distilling(), tagged(), "--device", "cuda", **gpus)
    assert_one_error(start(path, tagged(), *TRAIN, "--exact", 2), "frozen parameter 'teacher.weight'", "a buffer")
    sharded = start(path, tagged(), *TRAIN, "--shard", "parameters", ranks=2)
    assert_one_error(sharded, "sharded parameter 'teacher.weight'", "drop_last")
