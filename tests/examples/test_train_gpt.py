"""train_gpt against Hugging Face's transformers."""

import gzip
import json
import math
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from jobs import assert_one_error, launch, run, succeed

os.environ["HF_HUB_OFFLINE"] = "1"
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

pytestmark = pytest.mark.timeout(400)

ROOT = Path(__file__).parents[2]
TEXT = " ".join(f"The {number}th café on the road had {number * 7 % 31} chairs." for number in range(200)) + "\n"
TINY = ["--layers", 2, "--width", 32, "--context", 16]


@pytest.fixture(scope="module")
def distilgpt2():
    assert "DISTILGPT2_DIR" in os.environ, "run the tests through ./run test, or set DISTILGPT2_DIR"
    return Path(os.environ["DISTILGPT2_DIR"])


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return tmp_path / "text"


def train(ranks, out, *flags):
    job = succeed([*launch(ranks), "train_gpt", "--out", out, *flags], timeout=300)
    return json.loads((out / "summary.json").read_text()), job.output


def load(folder):
    model, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def loss_on(model, windows):
    return torch.nn.functional.cross_entropy(model(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten())


def split(tokens, context):
    windows = tokens.long().unfold(0, context + 1, context)
    return windows.tensor_split([len(windows) - max(len(windows) // 10, 1)])


def logits_of(model, tokens, scratch):
    save_file({"tokens": tokens}, scratch / "prompt")
    succeed(["gpt_logits", model, scratch / "prompt", scratch / "logits"])
    return load_file(scratch / "logits")["logits"]


def test_learns_from_scratch_and_transformers_loads_the_result(text, tmp_path):
    summary, output = train(2, tmp_path / "out", "--text", text, "--epochs", 8)
    assert (summary["world_size"], summary["iterations"], summary["validation_samples"]) == (2, 8 * 8, 13)
    assert summary["validation_loss"] < math.log(256) / 2
    assert summary["validation_perplexity"] == pytest.approx(math.exp(summary["validation_loss"]))
    assert "A sample:\n  The 0th " in output
    model = load(tmp_path / "out")
    assert (model.config.n_layer, model.config.n_head, model.config.n_embd, model.config.n_positions) == (4, 4, 128, 64)
    _, validation = split(torch.tensor(list(TEXT.encode())), 64)
    assert loss_on(model, validation).item() == pytest.approx(summary["validation_loss"], abs=1e-4)


def test_any_rank_count_accumulation_and_a_stop_give_the_same_model(text, tmp_path):
    flags = ["--text", text, *TINY, "--warm-up", 1, "--resume"]
    expected, _ = train(1, tmp_path / "whole", *flags, "--batch-size", 8, "--max-iters", 6)
    flags += ["--batch-size", 4, "--accumulate", 2, "--max-iters", 12, "--checkpoint-every", 4]
    for name in ("parts", "resumed"):
        summary, _ = train(3, tmp_path / name, *flags)
        assert summary["validation_loss"] == pytest.approx(expected["validation_loss"], abs=1e-5)
    for checkpoint in (tmp_path / "resumed").glob("checkpoints/*iteration-12"):
        shutil.rmtree(checkpoint)
    assert "after iteration 8" in train(3, tmp_path / "resumed", *flags)[1]
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("parts", "resumed")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_each_sharding_and_recomputation_give_the_same_model(text, tmp_path):
    def weights(*choice):
        train(3, tmp_path, "--text", text, *TINY, "--dropout", 0.1, "--batch-size", 5, "--max-iters", 4, *choice)
        return load_file(tmp_path / "model.safetensors")

    expected = weights()
    torch.testing.assert_close(weights("--recompute"), expected, rtol=0, atol=0)
    for sharding in ("gradients", "parameters"):
        torch.testing.assert_close(weights("--shard", sharding, "--recompute"), expected, rtol=0, atol=2e-5)


def test_distilgpt2s_logits_agree(distilgpt2, tmp_path):
    tokens = AutoTokenizer.from_pretrained(distilgpt2)(TEXT[:300], return_tensors="pt")["input_ids"]
    with torch.no_grad():
        expected = GPT2LMHeadModel.from_pretrained(distilgpt2).eval()(tokens).logits
    torch.testing.assert_close(logits_of(distilgpt2, tokens[0], tmp_path), expected, rtol=0, atol=1e-3)


def test_fine_tuning_distilgpt2_follows_python(distilgpt2, tmp_path):
    (tmp_path / "text").write_text((TEXT[:1500] + "\n<|endoftext|>").replace("\n", "\r\n"), "utf-16", newline="")
    succeed([sys.executable, ROOT / "examples/tokenize_text.py", distilgpt2, tmp_path / "text", tmp_path / "tokens"])
    tokens = load_file(tmp_path / "tokens")["tokens"]
    tokenizer = AutoTokenizer.from_pretrained(distilgpt2)
    assert tokenizer.decode(tokens) == TEXT[:1500] + "\n<|endoftext|>"
    assert tokenizer.eos_token_id not in tokens

    steps, warm_up, peak, factor = 6, 2, 1e-4, 1.5
    flags = ["--context", 24, "--batch-size", 3, "--max-iters", steps, "--warm-up", warm_up, "--lr", peak]
    flags += ["--layer-factor", factor, "--in-order", "--log", "jsonl", "--sample", 4]
    summary, output = train(2, tmp_path / "out", "--pretrained", distilgpt2, "--tokens", tmp_path / "tokens", *flags)
    assert "A sample:\n  The 0th café on the road" in output
    records = [json.loads(line) for path in tmp_path.glob("out/jsonl/**/*.jsonl") for line in path.open()]
    curve = [record["value"] for record in records if record.get("name") == "training/loss"]

    model = GPT2LMHeadModel.from_pretrained(distilgpt2).eval()
    blocks = [list(block.parameters()) for block in reversed(model.transformer.h)]
    others = [parameter for name, parameter in model.named_parameters() if ".h." not in name]
    optimizer = torch.optim.AdamW([{"params": group} for group in (others, *blocks)], fused=True)
    training, validation = split(tokens, 24)
    expected = []
    for step, windows in enumerate(training.split(3)[:steps]):
        fall = (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
        rate = peak * (step / warm_up if step < warm_up else 0.1 + 0.9 * fall)
        for depth, group in enumerate(optimizer.param_groups):
            group["lr"] = rate / factor**depth
        optimizer.zero_grad()
        loss = loss_on(model, windows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        expected.append(loss.item())

    assert curve == pytest.approx(expected, abs=1e-3)
    with torch.no_grad():
        assert summary["validation_loss"] == pytest.approx(loss_on(model, validation).item(), abs=1e-3)
        assert summary["validation_loss"] == pytest.approx(loss_on(load(tmp_path / "out"), validation).item(), abs=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("café") == tokenizer("café")


@pytest.fixture
def tiny(tmp_path):
    """A folder without the head's prefix, in float16, as some are published."""
    torch.manual_seed(0)
    config = GPT2Config(n_layer=1, n_head=2, n_embd=8, n_positions=8, vocab_size=50, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).transformer.half().save_pretrained(tmp_path / "tiny")
    save_file({"tokens": torch.arange(40)}, tmp_path / "tokens")
    return tmp_path / "tiny"


def test_loads_other_layouts_and_types(tiny, tmp_path):
    config = tiny / "config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    logits = logits_of(tiny, torch.arange(8), tmp_path)
    _, output = train(2, tmp_path / "out", "--pretrained", tiny, "--tokens", tmp_path / "tokens", "--lr", 0)
    assert "A sample:\n  <0><1><2>" in output
    model = load(tmp_path / "out")
    assert model.dtype == torch.float32
    torch.testing.assert_close(logits, model(torch.arange(8)[None]).logits, rtol=0, atol=1e-5)


def test_the_head_can_stand_for_the_tied_embedding(tiny, tmp_path):
    expected = logits_of(tiny, torch.arange(8), tmp_path)
    weights = {name: tensor.clone() for name, tensor in load_file(tiny / "model.safetensors").items()}
    weights["lm_head.weight"] = weights.pop("wte.weight")
    save_file(weights, tiny / "model.safetensors")
    assert torch.equal(logits_of(tiny, torch.arange(8), tmp_path), expected)


@pytest.mark.parametrize(
    ("contents", "warnings"),
    [
        (TEXT.encode("utf-8-sig"), 0),
        (gzip.compress(TEXT.encode()), 1),
        (TEXT.encode("utf-16"), 1),
        (TEXT.replace("é", "e").encode("utf-16-le"), 1),
    ],
    ids=["utf-8", "gzip", "utf-16", "utf-16-without-mark"],
)
def test_text_that_is_not_utf8_is_told_of(tmp_path, contents, warnings):
    (tmp_path / "text").write_bytes(contents)
    _, output = train(2, tmp_path / "out", "--text", tmp_path / "text", *TINY, "--max-iters", 1)
    assert output.count("is not UTF-8 text") == warnings


def edit_config(**changes):
    def edit(folder):
        config = folder / "tiny/config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    return edit


MISTAKES = {
    "other-model": (edit_config(model_type="llama"), [], 'needs "gpt2"'),
    "other-activation": (edit_config(activation_function="relu"), [], "activation_function"),
    "text-for-a-number": (edit_config(n_layer="1"), [], "n_layer"),
    "other-shape": (edit_config(n_layer=2), [], "does not fit the model"),
    "web-page": (lambda folder: (folder / "tiny/config.json").write_text("<html>"), [], "not a JSON object"),
    "trailing-comma": (lambda folder: (folder / "tiny/config.json").write_text('{"a": 1,\n}'), [], "line 2, column 1"),
    "no-weights": (lambda folder: (folder / "tiny/model.safetensors").unlink(), [], "model.safetensors"),
    "other-tokenizer": (
        lambda folder: save_file({"tokens": torch.arange(60)}, folder / "tokens"),
        [],
        "50 at index 50",
    ),
    "few-tokens": (lambda folder: save_file({"tokens": torch.arange(16)}, folder / "tokens"), [], "needs 17"),
    "long-context": (None, ["--context", 9], "longer than the model's 8"),
    "text-too": (None, ["--text", "book.txt"], "give either --text"),
    "overwrite": (None, ["--out", "tiny/"], "would be overwritten"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_a_mistake_gives_one_message(tiny, tmp_path, case):
    change, flags, message = MISTAKES[case]
    if change:
        change(tmp_path)
    job = run([*launch(2), "train_gpt", "--pretrained", "tiny", "--tokens", "tokens", *flags], timeout=20, cwd=tmp_path)
    assert_one_error(job, message)
