"""Prepares what finetune_text reads: a Hugging Face model as a classifier, exported, and labelled texts as tokens."""

import argparse
import csv
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lockstep_export


def read_rows(path: Path) -> list[tuple[str, str]]:
    csv.field_size_limit(sys.maxsize)
    with path.open(encoding="utf-8-sig", newline="") as file:
        separator = max(",;\t", key=file.readline().count)
        file.seek(0)
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
        names = [name.strip().lower() for name in next(reader, [])]
        if names.count("text") != 1 or names.count("label") != 1:
            raise ValueError(f"its first line must name the columns text and label, each once, but has {names}")
        text, label = names.index("text"), names.index("label")
        rows = []
        for cells in reader:
            if not "".join(cells).strip():
                continue
            if len(cells) != len(names) or not cells[label].strip():
                raise ValueError(f"line {reader.line_num} lacks a label, or has more or fewer columns than the first")
            rows.append((cells[text], cells[label].strip()))
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="a CSV file in UTF-8, with the columns text and label")
    parser.add_argument("out", type=Path, help="the folder for finetune_text's --data")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a name on the Hub, or a folder")
    parser.add_argument("--length", type=int, default=64, help="tokens that each text is cut or padded to")
    arguments = parser.parse_args()
    try:
        rows = read_rows(arguments.texts)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"cannot read '{arguments.texts}' as CSV in UTF-8: {error}")
    classes = sorted({label for _, label in rows})
    if len(classes) < 2:
        parser.error(f"a classifier needs two labels or more, and '{arguments.texts}' has {classes}")
    random.Random(0).shuffle(rows)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    encoded = tokenizer(
        [text for text, _ in rows],
        padding="max_length",
        truncation=True,
        max_length=arguments.length,
        split_special_tokens=True,  # A text that mentions [SEP] is still text.
        return_tensors="pt",
    )
    inputs = {name: encoded[name] for name in ("input_ids", "attention_mask")}
    labels = torch.tensor([classes.index(label) for _, label in rows])

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(arguments.model, id2label=dict(enumerate(classes)))
    example = {name: tensor[:2] for name, tensor in inputs.items()}
    lockstep_export.export(model, example, arguments.out / "model.pt2", dynamic=[1])
    model.config.architectures = [type(model).__name__]
    model.config.label2id = {label: index for index, label in enumerate(classes)}
    model.config.save_pretrained(arguments.out / "configuration")
    tokenizer.save_pretrained(arguments.out / "configuration")

    held_out = max(len(rows) // 10, 1)
    for name, part in (("train", slice(held_out, None)), ("validation", slice(held_out))):
        fields = {key: tensor[part].clone() for key, tensor in (inputs | {"labels": labels}).items()}
        save_file(fields, arguments.out / f"{name}.safetensors")
    print(f"The labels are {classes}")
    print(f"Wrote the model, {len(rows) - held_out} texts to train on and {held_out} to validate to {arguments.out}")


if __name__ == "__main__":
    main()
