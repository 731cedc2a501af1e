"""A tiny job of each task, which learns to tell dark from light."""

import csv
import json

import numpy as np
import timm
import torch
import transformers
from PIL import Image

import jobs
from language_files import write_rows
from language_models import save_model


def write_images(folder):
    generator = np.random.default_rng(0)
    for name, darkest in {"dark": 0, "light": 170}.items():
        (folder / "pictures" / name).mkdir(parents=True)
        for index in range(21):
            pixels = generator.integers(darkest, darkest + 80, (40, 40, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / "pictures" / name / f"{index}.{('png', 'jpg', 'webp')[index % 3]}")
    sizes = {"input_size": (3, 32, 32), "test_input_size": (3, 32, 32)}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=sizes)
    timm.models.save_for_hf(model, folder / "resnet", safe_serialization=True)


def write_texts(folder):
    classes = {"dark": "night", "light": "day"}
    rows = [f"the {word}{' and' * count},{name}\n" for name, word in classes.items() for count in range(20)]
    (folder / "texts.csv").write_text("".join(["text,label\n", *rows]))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "and", *classes.values()]
    config = transformers.DistilBertConfig(vocab_size=len(words), dim=32, hidden_dim=32, n_layers=1, n_heads=2)
    transformers.DistilBertModel(config).save_pretrained(folder / "bert")
    tokenizer = transformers.DistilBertTokenizer(vocab={word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained(folder / "bert")


def write_chats(folder):
    save_model(folder / "llama")
    answers = {"the coal?": "It is black.", "the snow?": "It is white."}
    rows = [{"prompt": "so " * count + it, "completion": answers[it]} for it in answers for count in range(40)]
    write_rows(folder / "chats.jsonl", rows)


def write_arrays(folder):
    (folder / "arrays").mkdir()
    targets = np.arange(40) % 2
    levels = np.random.default_rng(0).normal(2 * targets[:, None] - 1, 0.2, (40, 4)).astype(np.float32)
    np.save(folder / "arrays/levels.npy", levels)
    np.save(folder / "arrays/targets.npy", targets)
    np.save(folder / "bright.npy", np.ones((1, 4), np.float32))
    (folder / "model.py").write_text("import torch\n\ndef build():\n    return torch.nn.Linear(4, 2)\n")


# For each task, what writes its files, its keys, an input, and the right prediction for that.
JOBS = {
    "image-classification": (write_images, "model=resnet data=pictures lr=3e-3", "pictures/light/0.png", "light"),
    "text-classification": (write_texts, "model=bert data=texts.csv lr=3e-3", "the day", "light"),
    "language-model": (
        write_chats,
        "model=llama data=chats.jsonl lora.r=16 lr=0.01",
        "so so the snow?",
        "It is white.",
    ),
    "supervised": (write_arrays, "model=model.py:build data=arrays loss=cross_entropy lr=0.1", "bright.npy", "1"),
}


def assert_learns(task, folder, lockstep, launcher=()):
    """Trains and predicts with the command `lockstep`, and returns the run's summary."""
    write, keys, sample, answer = JOBS[task]
    torch.manual_seed(0)
    write(folder)
    train = ["train", f"task={task}", *keys.split(), "out=run", "epochs=12", "batch_size=8"]
    jobs.succeed([*launcher, *lockstep, *train], cwd=folder, timeout=400)
    summary = json.loads((folder / "run/summary.json").read_text())
    assert task == "language-model" or summary["validation_accuracy"] == 1
    with (folder / "predictions.csv").open("w+") as predictions:
        jobs.succeed([*lockstep, "predict", "run", sample], cwd=folder, stdout=predictions)
        predictions.seek(0)
        assert [row["prediction"] for row in csv.DictReader(predictions)] == [answer]
    return summary
