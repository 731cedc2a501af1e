"""The task language-model from its command to its result, beside eager PyTorch and peft."""

import csv
import json
import os
import shutil
import signal

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import jobs
from language_files import chats, read_samples, write_chats, write_rows
from language_models import save_model
from report_page import Page

CHATS = 10
STEPS = 5

# Every batch is all the data, so that the order does not matter.
RECIPE = ["batch_size=10", f"epochs={STEPS}", "optimizer=sgd", "lr=0.05", "schedule=constant", "warmup=0", "clip=1"]

# Training needs none, and each start of it takes seconds.
NO_PYTHON = {"LOCKSTEP_PYTHON": "/nonexistent"}


def prepare(folder, kind, *keys):
    save_model(folder / "base", kind)
    write_chats(folder / "train.jsonl", CHATS)
    write_chats(folder / "held out.jsonl", 5, seed=1)
    job = ["task=language-model", "model=base", "data=train.jsonl", "validation=held out.jsonl", "out=prepared"]
    jobs.succeed(["lockstep", "prepare", *job, *keys], cwd=folder)
    return folder / "prepared"


def copy_of(prepared, name):
    return shutil.copytree(prepared, prepared.with_name(name))


def train(out, *keys, variables=NO_PYTHON, command=("lockstep", "train")):
    jobs.succeed([*command, out, *keys], variables)
    return json.loads((out / "summary.json").read_text())


def load(out, folder, **options):
    """The model or the adapter of that folder in the run's, in float32."""
    is_adapter = (out / folder / "adapter_config.json").exists()
    is_untrained = folder == "prepared/model"
    source = out.parent / "base" if is_adapter or is_untrained else out / folder
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(model, out / folder, **options) if is_adapter else model


def loss_on(model, folder):
    """The mean over all learnt tokens, with each sample computed by itself."""
    total = count = 0
    for tokens, learnt in read_samples(folder):
        ids, is_learnt = torch.tensor(tokens), torch.tensor(learnt[1:])
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits[is_learnt], ids[1:][is_learnt], reduction="sum")
        count += is_learnt.sum()
    return total / count


def eager_losses(out):
    model = load(out, "prepared/model", is_trainable=True).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.05, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_on(model, out / "prepared/train")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.05
    return losses


def assert_follows(losses, out, summary):
    assert [point["loss"] for point in summary["curves"]["training"]] == pytest.approx(losses, rel=2e-5)
    with torch.no_grad():
        found = loss_on(load(out, "model"), out / "prepared/validation").item()
    assert summary["validation_loss"] == pytest.approx(found, rel=2e-5)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("llama"), "llama", "lora.r=4")


@pytest.fixture(scope="module")
def llama_losses(llama):
    return eager_losses(llama)


@pytest.mark.parametrize(
    "keys", ["ranks=1", "ranks=3", "ranks=2 micro_batch_size=2 shard=parameters recompute=true", "ranks=2 exact=3"]
)
def test_a_lora_follows_python_and_peft_finds_its_validation_loss(llama, llama_losses, keys):
    out = copy_of(llama, keys)
    assert_follows(llama_losses, out, train(out, *RECIPE, *keys.split()))


def test_the_first_validation_is_that_of_the_untrained_model(llama):
    out = copy_of(llama, "baseline")
    first, last = train(out, "max_steps=1", "warmup=0", "ranks=2")["curves"]["validation"]
    with torch.no_grad():
        untrained = loss_on(load(out, "prepared/model"), out / "prepared/validation").item()
    assert (first["step"], last["step"]) == (0, 1)
    assert first["loss"] == pytest.approx(untrained, rel=2e-5) != last["loss"]


def test_the_simulated_gpu_trains_it_too(llama, llama_losses):
    out = copy_of(llama, "gpu")
    command = [*jobs.launch(2), *jobs.simulated_train()]
    summary = train(out, *RECIPE, variables=NO_PYTHON | {"SIMULATED_GPUS": 2}, command=command)
    assert summary["device"] != "cpu"
    assert_follows(llama_losses, out, summary)


@pytest.mark.parametrize("kind", ["qwen", "gemma", "gpt2", "experts", "bloom"])
def test_other_kinds_of_model_follow_python(tmp_path, kind):
    out = prepare(tmp_path, kind, "lora.r=4")
    assert json.loads((out / "prepared/prepared.json").read_text())["facts"]["is_packed"] == (kind != "bloom")
    assert_follows(eager_losses(out), out, train(out, *RECIPE, "ranks=2"))


def test_all_weights_train_without_a_lora_key(tmp_path):
    out = prepare(tmp_path, "llama")
    refused = jobs.run(["lockstep", "train", out, "merge=true"])
    assert "a whole model already" in refused.output

    summary = train(out, *RECIPE, "ranks=3", "shard=parameters", "recompute=true")
    assert_follows(eager_losses(out), out, summary)
    assert summary["trained_parameters"] == summary["parameters"]
    assert (
        sum(tensor.numel() for tensor in load_file(out / "model/model.safetensors").values()) == summary["parameters"]
    )


def test_a_job_without_its_lora_keys_is_another_job(llama):
    out = copy_of(llama, "another")
    train(out, "max_steps=1", "ranks=1")
    job = ["task=language-model", "model=base", "data=train.jsonl", "validation=held out.jsonl", "max_steps=1"]
    refused = jobs.run(["lockstep", "train", *job, f"out={out}"], cwd=out.parent)
    assert refused.status != 0
    assert "lora.r was 4 and is now not set" in refused.output


@pytest.mark.parametrize(("mode", "ranks"), [([], (2, 2, 2)), (["exact=2"], (1, 2, 3))])
def test_killed_and_run_again_it_ends_with_the_same_bits(llama, mode, ranks):
    keys = ["batch_size=6", "epochs=30", "checkpoint_every=7", *mode]
    whole, out = (copy_of(llama, f"{name}-{len(mode)}") for name in ("whole", "killed"))
    summary = train(whole, *keys, f"ranks={ranks[0]}")
    with jobs.Job(["lockstep", "train", out, *keys, f"ranks={ranks[1]}"], NO_PYTHON) as first:
        jobs.wait_until(lambda: list(out.glob("checkpoints/checkpoint-*")), lambda: first.output)
        for process in first.processes():
            os.kill(process, signal.SIGKILL)
        first.finish()
    assert not (out / "summary.json").exists()

    assert train(out, *keys, f"ranks={ranks[2]}")["curves"] == summary["curves"]
    adapter = "model/adapter_model.safetensors"
    assert (out / adapter).read_bytes() == (whole / adapter).read_bytes()
    for file in out.glob("checkpoints/checkpoint-*/model.safetensors"):
        assert not [name for name, tensor in load_file(file).items() if tensor.dim() > 1 and "lora" not in name]


def test_the_result_answers_and_can_be_merged_afterwards(llama, tmp_path):
    out = copy_of(llama, "answers")
    assert "answers" not in train(out, "epochs=100", "lr=0.01", "batch_size=10", "ranks=2")
    summary = train(out, variables={})
    answers = summary["answers"]
    rows = Page(out / "report.html").sections["Answers"].rows
    assert [(row[0], row[3]) for row in rows] == [(each["prompt"], each["expected"]) for each in answers]
    assert any(after == expected != before for _, before, after, expected in rows)

    before = load(out, "model")
    failed = jobs.run(["lockstep", "train", out, "merge=true"], NO_PYTHON)
    assert failed.status != 0
    assert (out / "model/adapter_model.safetensors").exists()
    shutil.rmtree(out / "checkpoints")
    assert train(out, "merge=true", variables={}) == summary
    ids = torch.arange(20)[None]
    merged = load(out, "model")
    assert not isinstance(merged, peft.PeftModel)
    torch.testing.assert_close(merged(ids).logits, before(ids).logits, rtol=1e-3, atol=1e-3)

    with (tmp_path / "answers.csv").open("w+") as table:
        jobs.succeed(["lockstep", "predict", out, *(each["prompt"] for each in answers[:1])], stdout=table)
        table.seek(0)
        (row,) = csv.DictReader(table)
    assert row["input"] == answers[0]["prompt"]
    assert row["prediction"].startswith("It is")

    data = write_rows(tmp_path / "same.jsonl", chats(5, seed=1))
    with (tmp_path / "scores.json").open("w+") as scores:
        jobs.succeed(["lockstep", "evaluate", out, data], stdout=scores)
        scores.seek(0)
        assert json.load(scores)["validation_loss"] == pytest.approx(summary["validation_loss"], rel=1e-5)
