"""The task text-classification against transformers, with tiny models."""

import csv
import io
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForSequenceClassification as Classifier
from transformers import AutoTokenizer

import jobs
from lockstep_jobs import huggingface, text_classification
from lockstep_jobs.errors import JobError
from lockstep_jobs.text_models import TextModel
from report_page import Page

pytestmark = pytest.mark.timeout(600)

MARKUP = '<script>alert(1)</script> & "q" \u202e \x1b'
SUBJECTS = {"animals": "cat dog horse bird", "food, drink": "bread soup tea rice", MARKUP: "rain snow wind fog"}
TEXTS = [
    (f'The "{first}",\nand {"the " * (len(first) % 3 * 4)}{second}', label)
    for label, words in SUBJECTS.items()
    for first in words.split()
    for second in words.split()
]

# One of the last two must be a mistake, which the report shows.
VALIDATION = [
    ("cat", "animals"),
    ("tea [SEP] <s> <|endoftext|>", "food, drink"),
    ("fog " * 99, MARKUP),
    (f"dog {MARKUP}", MARKUP),
    (f"dog {MARKUP}", "animals"),
]


def write_table(path, rows):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return str(path)


def tiny(kind, folder, model_class=transformers.AutoModel, dtype=torch.float32, **settings):
    """Without dropout, whose masks would differ from Python's."""
    letters = sorted(ByteLevel.alphabet())
    if kind == "distilbert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "and", *" ".join(SUBJECTS.values()).split()]
        sizes = {"dim": 32, "hidden_dim": 32, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
        tokenizer = transformers.DistilBertTokenizer(vocab={word: index for index, word in enumerate(words)})
    elif kind == "roberta":
        words, sizes = (
            ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *letters],
            {"hidden_size": 16, "intermediate_size": 16},
        )
        tokenizer = transformers.RobertaTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])
    else:
        words, sizes = ["<|endoftext|>", *letters], {"n_embd": 16, "bos_token_id": 0, "eos_token_id": 0}
        vocabulary = {word: index for index, word in enumerate(words)}
        tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], padding_side="left")
    sizes |= {"vocab_size": len(words), "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 80}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    model_class.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_table(folder / "train.csv", TEXTS)
    write_table(folder / "validation.csv", VALIDATION)
    return folder


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return tiny("distilbert", tmp_path_factory.mktemp("pretrained"), dtype=torch.float16)


RECIPE = {"epochs": 25, "batch_size": len(TEXTS), "lr": 5e-3, "weight_decay": 0, "schedule": "constant", "warmup": 0}


@pytest.fixture(scope="module")
def run(train, data, pretrained, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "out"
    return train(out, task="text-classification", model=pretrained, data=data, max_length=24, ranks=2, **RECIPE)


def scores_in_transformers(folder, texts):
    model, report = Classifier.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.dtype == torch.float32
    return model(
        **AutoTokenizer.from_pretrained(folder)(texts, padding=True, truncation=True, return_tensors="pt")
    ).logits


def test_the_loss_follows_pythons_in_float32_from_a_16_bit_checkpoint(run):
    prepared = run.out / "prepared"
    model = Classifier.from_config(transformers.AutoConfig.from_pretrained(prepared / "model"))
    start = torch.export.load(prepared / "model.pt2").state_dict
    assert {weight.dtype for weight in [*start.values(), *load_file(run.weights).values()]} == {torch.float32}
    model.load_state_dict(start)

    batch = AutoTokenizer.from_pretrained(run.out / "model")(
        [text for text, _ in TEXTS], padding=True, return_tensors="pt"
    )
    labels = torch.tensor([model.config.label2id[" ".join(label.split())] for _, label in TEXTS])
    optimizer, losses = torch.optim.AdamW(model.parameters(), RECIPE["lr"], weight_decay=0), []
    for _ in range(RECIPE["epochs"]):
        optimizer.zero_grad()
        loss = model(**batch, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    assert [point["loss"] for point in run.summary["curves"]["training"]] == pytest.approx(losses, abs=1e-3)
    assert losses[-1] < losses[0] / 2


def test_transformers_scores_the_result_as_the_summary_does(run):
    summary = run.summary
    assert summary["classes"] == [MARKUP, "animals", "food, drink"]
    scores = scores_in_transformers(run.out / "model", [text for text, _ in VALIDATION])
    labels = torch.tensor([summary["classes"].index(label) for _, label in VALIDATION])
    assert torch.nn.functional.cross_entropy(scores, labels).item() == pytest.approx(
        summary["validation_loss"], abs=1e-5
    )
    assert (scores.argmax(1) == labels).double().mean().item() == summary["validation_accuracy"]
    for file in (run.out / "model").glob("*.json"):
        assert str(run.out.parents[1]) not in file.read_text()


def test_what_is_cut_is_counted_and_users_text_stays_text(run):
    assert "1 of 53 texts are cut to max_length, which is 24 tokens." in run.job.output
    assert "\x1b" not in run.job.output
    page = Page(run.out / "report.html")
    assert "dog <script>alert(1)</script>" in page.text
    assert re.search(r"line [56] of 'validation.csv'", page.text)


def test_in_exact_mode_sharding_and_recomputation_leave_the_bits_of_one_rank(run, train, data, pretrained, tmp_path):
    keys = {"task": "text-classification", "model": pretrained, "data": data, "max_length": 24}
    results = []
    for name, division in {"one": {}, "three": {"ranks": 3, "shard": "parameters", "recompute": True}}.items():
        shutil.copytree(run.out / "prepared", tmp_path / name / "prepared")
        results.append(
            train(tmp_path / name, **keys, **division, epochs=2, batch_size=11, exact=3).weights.read_bytes()
        )
    assert results[0] == results[1]


def test_predict_gives_the_scores_of_transformers(run, tmp_path):
    texts = ["", "cat", 'soup, "tea"', "dog " * 50, "rain\nsnow"]
    (tmp_path / "input").write_text("\n".join(texts[2:4]))
    command = ["lockstep", "predict", run.out, *texts[:2], "-", write_table(tmp_path / "a.csv", [(texts[4], "")])]
    with (tmp_path / "input").open() as lines, (tmp_path / "output").open("w") as output:
        job = jobs.succeed(command, stdin=lines, stdout=output)
    assert "1 of 5 texts are cut" in job.output
    rows = list(csv.DictReader(io.StringIO((tmp_path / "output").read_text())))
    best = scores_in_transformers(run.out / "model", texts).softmax(1).max(1)
    assert [row["input"] for row in rows] == texts
    assert [row["prediction"][:7] for row in rows] == [run.summary["classes"][label][:7] for label in best.indices]
    assert [float(row["score"]) for row in rows] == pytest.approx(best.values.tolist(), abs=1e-4)


def test_new_labelled_data_is_matched_to_the_runs_classes(run, tmp_path):
    file = write_table(tmp_path / "a.csv", [("tea", "Food,  Drink"), ("cat", "ANIMALS"), ("x", "-1")])
    request = {"job": {}, "classes": run.summary["classes"], "tokenizer": str(run.out / "model"), "sources": [file]}
    text_classification.read(request | {"is_labelled": True}, tmp_path)
    assert load_file(tmp_path / "texts.safetensors")["labels"].tolist() == [2, 1]


def test_a_runs_model_keeps_its_head_and_not_its_length(run):
    model = TextModel({"model": str(run.out / "model")}, run.summary["classes"])
    assert model.most_tokens() == 80
    assert torch.equal(model.module.classifier.weight, load_file(run.weights)["classifier.weight"])


def tokens_in(file):
    tensors = load_file(file)
    return [row.tolist() for row in tensors["tokens"].tensor_split(tensors["token_starts"][1:-1])]


@pytest.mark.parametrize(("kind", "limit"), [("roberta", 78), ("gpt2", 80)])
def test_the_saved_tokenizer_gives_the_tokens_and_scores_of_training(kind, limit, data, tmp_path, monkeypatch):
    models = []
    monkeypatch.setattr("lockstep_export.export", lambda model, *_, **__: models.append(model))
    job = {"model": tiny(kind, tmp_path / kind), "data": str(data)}
    facts = text_classification.prepare(job, tmp_path)
    assert facts["defaults"]["max_length"] == limit
    with pytest.raises(JobError, match=f"at most {limit} tokens"):
        text_classification.prepare(job | {"max_length": limit + 1}, tmp_path)

    texts, rows = [text for text, _ in VALIDATION], tokens_in(tmp_path / "validation.safetensors")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer(texts, truncation=True)["input_ids"] == rows
    assert not set(rows[1][1:-1]) & set(tokenizer.all_special_ids)
    save_file(models[0].state_dict(), tmp_path / "model/model.safetensors")
    alone = torch.cat([models[0].eval()(torch.tensor([row])).logits for row in rows])
    torch.testing.assert_close(scores_in_transformers(tmp_path / "model", texts), alone)


FACTORY = """
import torch

class Bag(torch.nn.Module):
    def __init__(self, vocab_size, num_classes):
        super().__init__()
        self.scores = torch.nn.Embedding(vocab_size, num_classes)

    def forward(self, tokens):
        return self.scores(tokens).mean(1)
"""


def test_a_model_that_sees_padding_always_gets_the_same(train, data, pretrained, tmp_path):
    (tmp_path / "bag.py").write_text(FACTORY)
    keys = {"model": f"{tmp_path}/bag.py:Bag", "tokenizer": pretrained, "data": data, "epochs": 1, "batch_size": 1}
    run = train(tmp_path / "out", task="text-classification", **keys)
    tokenizer = AutoTokenizer.from_pretrained(run.out / "model")
    tokens = tokenizer([text for text, _ in VALIDATION], padding="max_length", truncation=True, return_tensors="pt")
    scores = load_file(run.weights)["scores.weight"][tokens["input_ids"]].mean(1)
    labels = torch.tensor([run.summary["classes"].index(label) for _, label in VALIDATION])
    assert torch.nn.functional.cross_entropy(scores, labels).item() == pytest.approx(
        run.summary["validation_loss"], abs=1e-5
    )


def test_a_head_is_kept_only_for_its_own_classes(tmp_path):
    source = tiny("distilbert", tmp_path, Classifier, id2label={0: "POSITIVE", 1: "NEGATIVE"})
    saved = load_file(tmp_path / "model.safetensors")
    same, _ = huggingface.classifier(Classifier, source, ["negative", "positive"])
    assert torch.equal(same.classifier.weight, saved["classifier.weight"].flip(0))
    for classes in (["ham", "spam"], ["negative", "neutral", "positive"]):
        other, head = huggingface.classifier(Classifier, source, classes)
        assert head == ["classifier.weight", "classifier.bias"]
        assert not torch.isin(other.classifier.weight, saved["classifier.weight"]).any()
        assert torch.equal(other.pre_classifier.weight, saved["pre_classifier.weight"])
        assert (other.config.id2label[1], other.config.label2id[classes[1]]) == (classes[1], 1)


def test_a_model_that_cannot_work_is_refused_by_name(pretrained, tmp_path):
    def changed(name, remove="nothing", **settings):
        folder = shutil.copytree(pretrained, tmp_path / name, ignore=shutil.ignore_patterns(remove))
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))
        return folder

    transformers.ResNetConfig().save_pretrained(tmp_path / "resnet")
    for model, reason in {
        tmp_path / "absent/folder": "no such folder",
        tmp_path: "must be a folder with a config.json",
        tmp_path / "resnet": "does not suit this task",
        tmp_path / "model.pt2": "takes no .pt2",
        tmp_path / "model.py:build": "needs a tokenizer",
        changed("deeper", n_layers=2): "they lack 'distilbert.transformer.layer.1",
        changed("mute", remove="tokenizer*"): "no tokenizer's files",
        changed("empty", remove="*.safetensors"): "model.safetensors",
        changed("own", model_type="own", auto_map={"AutoConfig": "own.Config"}): "code of its own",
    }.items():
        with pytest.raises(JobError, match=reason):
            TextModel({"model": str(model)}, ["a", "b"])
