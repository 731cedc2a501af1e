"""Turns a text into the token file that `train_gpt --pretrained MODEL --tokens OUT` reads. It needs `transformers`."""

import argparse
import codecs
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Every kind of line end becomes a line feed."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the model's folder, with its tokenizer")
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    if not any((arguments.model / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        parser.error(f"'{arguments.model}' has neither tokenizer.json nor vocab.json")
    if arguments.out.exists() and arguments.text.exists() and arguments.out.samefile(arguments.text):
        parser.error("the tokens would overwrite the text")
    try:
        text = read_text(arguments.text)
    except OSError as error:
        parser.error(f"cannot read '{arguments.text}': {error.strerror}")
    except UnicodeError as error:
        parser.error(f"'{arguments.text}' is neither UTF-8 nor UTF-16 ({error}). Convert it, as with iconv")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model, local_files_only=True)
    # A text that mentions <|endoftext|> is still text.
    tokens = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    save_file({"tokens": torch.tensor(tokens, dtype=torch.int32)}, arguments.out)
    print(f"Wrote {len(tokens)} tokens to {arguments.out}")


if __name__ == "__main__":
    main()
