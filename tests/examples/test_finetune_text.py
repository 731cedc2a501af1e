"""finetune_text against the same recipe in transformers. FINETUNE_TEXT_MODEL names a model in place of a small one."""

import csv
import json
import math
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DistilBertTokenizer,
)

import lockstep_export
import real_models
from exact import outcome
from jobs import assert_one_error, launch, run, succeed

pytestmark = pytest.mark.timeout(1200)

ROOT = Path(__file__).parents[2]
SUBJECTS = {
    "animals": "cat dog horse bird fox",
    "food, drink": "bread soup cheese tea rice",
    "weather": "rain snow wind fog sun",
}
TEXTS = [
    (f'The "{first}",\nand {"the " * (len(first) % 3)}{second}', label)
    for label, words in SUBJECTS.items()
    for first in words.split()
    for second in words.split()
]


def prepare(texts, out, model):
    command = [sys.executable, ROOT / "examples/prepare_text.py", texts, out, "--model", model, "--length", 16]
    return run(command, {"PYTHONPATH": Path(lockstep_export.__file__).parents[1]}, timeout=600)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Without dropout, whose masks would differ from Python's on two ranks."""
    folder = tmp_path_factory.mktemp("pretrained")
    if name := os.environ.get("FINETUNE_TEXT_MODEL"):
        config = AutoConfig.from_pretrained(name, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
        model, tokenizer = AutoModel.from_pretrained(name, config=config), AutoTokenizer.from_pretrained(name)
    else:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "and", *" ".join(SUBJECTS.values()).split()]
        tokenizer = DistilBertTokenizer(vocab={word: index for index, word in enumerate(words)})
        model = real_models.small("distilbert").distilbert
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def data(pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with (folder / "texts.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *TEXTS])
    job = prepare(folder / "texts.csv", folder, pretrained)
    assert job.status == 0, job.output
    return folder


def test_its_loss_follows_pythons_and_transformers_loads_the_result(data, tmp_path):
    rate, epochs, size = (5e-5, 3, 9) if "FINETUNE_TEXT_MODEL" in os.environ else (2e-3, 14, 9)
    flags = ["--lr", rate, "--epochs", epochs, "--batch-size", size, "--in-order", "--log", "jsonl"]
    succeed([*launch(2), "finetune_text", "--data", data, "--out", tmp_path, *flags], timeout=900)

    model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(data / "configuration"))
    model.load_state_dict(torch.export.load(data / "model.pt2").state_dict)
    samples = load_file(data / "train.safetensors")
    batches = epochs * torch.arange(len(samples["labels"])).split(size)
    optimizer, warm_up, losses = torch.optim.AdamW(model.parameters()), len(batches) // 10, []
    for step, rows in enumerate(batches):
        decay = (1 + math.cos(math.pi * (step - warm_up) / (len(batches) - warm_up))) / 2
        optimizer.param_groups[0]["lr"] = rate * (step / warm_up if step < warm_up else decay)
        optimizer.zero_grad()
        loss = model(**{name: tensor[rows] for name, tensor in samples.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())

    records = [json.loads(line) for line in next(tmp_path.rglob("*.jsonl")).read_text().splitlines()]
    logged = [record["value"] for record in records if record.get("name") == "training/loss"]
    print(f"From {losses[0]} to {losses[-1]}, within {max(abs(a - b) for a, b in zip(logged, losses, strict=True))}")
    assert logged == pytest.approx(losses, abs=1e-3)
    assert losses[-1] < losses[0] / 2

    loaded, report = AutoModelForSequenceClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    summary = json.loads((tmp_path / "summary.json").read_text())
    validation = load_file(data / "validation.safetensors")
    assert loaded(**validation).loss.item() == pytest.approx(summary["validation_loss"], abs=1e-5)
    logits = loaded(**AutoTokenizer.from_pretrained(tmp_path)(TEXTS[30][0], return_tensors="pt")).logits
    assert loaded.config.id2label[logits.argmax().item()] == "food, drink"


def test_bad_input_is_explained(data, pretrained, tmp_path):
    (tmp_path / "texts.csv").write_text("text,label\na cat,animals\nno label\n")
    assert "line 3 lacks a label" in prepare(tmp_path / "texts.csv", tmp_path, pretrained).output
    assert_one_error(run(["finetune_text"]), "--data must name")
    for name in ("train.safetensors", "validation.safetensors"):
        shutil.copy(data / name, tmp_path)
    assert_one_error(run(["finetune_text", "--data", tmp_path]), "model.pt2")


@pytest.mark.parametrize(
    "table",
    [
        'text, label\n"a, cat", 1\n   \nrain, 2\n,\n',
        "\ufeffLabel ;id;TEXT\r\n1;7;a, cat\r\n2;8;rain\r\n;;\r\n",
        "text\tlabel\na, cat\t1\nrain\t2",
    ],
)
def test_tables_are_read_as_spreadsheets_save_them(table, tmp_path):
    (tmp_path / "texts.csv").write_bytes(table.encode())
    read_rows = runpy.run_path(ROOT / "examples/prepare_text.py")["read_rows"]
    assert read_rows(tmp_path / "texts.csv") == [("a, cat", "1"), ("rain", "2")]


def test_in_exact_mode_sharding_and_recomputation_leave_the_bits_of_one_rank(data, tmp_path):
    command = ["finetune_text", "--data", data, "--epochs", 2, "--batch-size", 11, "--exact", 3]
    sharded = outcome([*command, "--recompute"], tmp_path / "three", (3, "gloo", False, "parameters"))
    assert sharded == outcome(command, tmp_path / "one")
