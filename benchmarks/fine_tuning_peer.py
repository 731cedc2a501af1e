"""A job's recipe in plain PyTorch, with the models and the preprocessing of timm and transformers."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

Job = dict[str, Any]


class Score(NamedTuple):
    accuracy: float
    loss: float


def on_white(path: str) -> Image.Image:
    picture = Image.open(path).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


class Pictures:
    """A model of timm's: the job's with a new head, or else the one in the folder `trained`."""

    def __init__(self, job: Job, classes: list[str], trained: Path | None = None) -> None:
        self.job = job
        if trained:
            self.model = timm.create_model(f"local-dir:{trained}", pretrained=True)
        else:
            self.model = timm.create_model(f"hf-hub:{job['model']}", pretrained=True, num_classes=len(classes))
        self.head = set(self.model.get_classifier().parameters())

    def loader(self, data: Path, training: bool) -> DataLoader[Any]:
        augment = self.job["augment"]
        transform = timm.data.create_transform(
            **timm.data.resolve_data_config(model=self.model),
            scale=(augment["crop"], 1),
            hflip=0.5 * augment["flip"],
            color_jitter=augment["color"] or None,
            is_training=training,
        )
        drop_last = training and "batch_norm" in self.job
        pictures = ImageFolder(data, transform, loader=on_white)
        return DataLoader(pictures, self.job["batch_size"], shuffle=training, drop_last=drop_last)

    def outputs(self, inputs: Any) -> Any:
        return self.model(inputs.contiguous(memory_format=torch.channels_last))


class Texts:
    """The same for a model of transformers'."""

    def __init__(self, job: Job, classes: list[str], trained: Path | None = None) -> None:
        self.job = job
        load: Callable[..., Any] = transformers.AutoModelForSequenceClassification.from_pretrained
        labels = {"id2label": dict(enumerate(classes)), "label2id": {name: place for place, name in enumerate(classes)}}
        self.model = load(trained) if trained else load(job["model"], **labels)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(trained or job["model"])
        if not trained:
            self.tokenizer.model_max_length = job["max_length"]
        self.head = set(self.model.parameters()) - set(self.model.base_model.parameters())

    def loader(self, data: Path, training: bool) -> DataLoader[Any]:
        def collate(rows: list[dict[str, str]]) -> tuple[Any, torch.Tensor]:
            tokens = self.tokenizer([row["text"] for row in rows], padding=True, truncation=True, return_tensors="pt")
            return tokens, torch.tensor([self.model.config.label2id[row["label"]] for row in rows])

        with data.open(newline="") as file:
            rows: Any = list(csv.DictReader(file))
        return DataLoader(rows, self.job["batch_size"], shuffle=training, collate_fn=collate)

    def outputs(self, inputs: Any) -> Any:
        return self.model(**inputs).logits


@torch.no_grad()
def score(classifier: Pictures | Texts, data: Path) -> Score:
    classifier.model.eval()
    batches = [(classifier.outputs(inputs), labels) for inputs, labels in classifier.loader(data, training=False)]
    logits, labels = (torch.cat(parts) for parts in zip(*batches, strict=True))
    accuracy = (logits.argmax(1) == labels).double().mean()
    return Score(accuracy.item(), torch.nn.functional.cross_entropy(logits, labels).item())


def train(classifier: Pictures | Texts, data: Path, validation: Path) -> Score:
    """The score of its best epoch."""
    job, model = classifier.job, classifier.model
    if job["optimizer"] != "adamw" or job["warmup"] >= 1 or job.get("batch_norm") == "frozen":
        raise SystemExit("Python's side follows only AdamW, a share of warm-up, and batch norms that train")
    groups = [
        {
            "params": [parameter],
            "lr": job["head_lr" if parameter in classifier.head else "lr"],
            "weight_decay": job["weight_decay"] if parameter.dim() > 1 else 0,
        }
        for parameter in model.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    batches = classifier.loader(data, training=True)
    steps = job["epochs"] * len(batches)
    schedule = transformers.get_scheduler(job["schedule"], optimizer, int(job["warmup"] * steps), steps)
    scores = []
    for _ in range(job["epochs"]):
        model.train()
        for inputs, labels in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(classifier.outputs(inputs), labels).backward()  # type: ignore[no-untyped-call]
            if job["clip"]:
                torch.nn.utils.clip_grad_norm_(model.parameters(), job["clip"])
            optimizer.step()
            schedule.step()
        scores.append(score(classifier, validation))
    return max(scores, key=lambda each: (each.accuracy, -each.loss))
