"""The recipe and the seeded chats of `./run bench chats`, and the arithmetic that an epoch of them needs."""

import json
import math
import random
import re
import statistics
from array import array
from itertools import pairwise
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from contest import TEXT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# In the keys of a job.
RECIPE: dict[str, Any] = {
    "model": MODEL,
    "lora.r": 8,
    "lora.alpha": 16,
    "lora.dropout": 0,
    "lora.targets": "q_proj,v_proj",
    "batch_size": 8,
    "epochs": 1,
    "lr": 1e-3,
    "warmup": 0,
    "schedule": "linear",
    "weight_decay": 0,
    "clip": 1,
    "seed": 0,
}

MEAN_TOKENS, MOST_TOKENS, SIGMA = 140, 350, 0.5
ASSISTANT_SHARE = 0.4

SYSTEM = "Go on with the text."
OTHER_TOKENS = 22  # Those of the system's turn, and the template's around the other two.


def lengths_of(count: int) -> list[int]:
    """Even quantiles of the log-normal distribution, so that a few chats have its mean too."""
    logarithms = statistics.NormalDist(math.log(MEAN_TOKENS) - SIGMA**2 / 2, SIGMA)
    return [min(round(math.exp(logarithms.inv_cdf((i + 0.5) / count))), MOST_TOKENS) for i in range(count)]


def write_chats(path: Path, count: int, half: int) -> None:
    """The assistant continues a passage from the first or the second `half` of the text."""
    tokenizer = Tokenizer.from_pretrained(MODEL)
    text = tokenizer.encode(" ".join(re.findall(r"[A-Za-z]+[,.]?", TEXT.read_text()))).ids
    text = text[half * len(text) // 2 :][: len(text) // 2]
    chance = random.Random(half)
    with path.open("w") as file:
        for length in chance.sample(lengths_of(count), count):
            passage = text[chance.randrange(len(text) - length) :][: length - OTHER_TOKENS]
            asked = max(len(passage) - round(ASSISTANT_SHARE * length) + 1, 1)  # The end of the turn is learnt too.
            turns = {
                "system": SYSTEM,
                "user": tokenizer.decode(passage[:asked]),
                "assistant": tokenizer.decode(passage[asked:]),
            }
            print(json.dumps({"messages": [{"role": role, "content": it} for role, it in turns.items()]}), file=file)


def read_samples(folder: Path) -> list[dict[str, list[int]]]:
    """The tokens that a job has prepared, and their labels as transformers takes them."""
    tokens = array("i", (folder / "tokens.int32").read_bytes()).tolist()
    learnt = (folder / "learnt.uint8").read_bytes()
    labels = [token if is_learnt else -100 for token, is_learnt in zip(tokens, learnt, strict=True)]
    starts = array("q", (folder / "starts.int64").read_bytes())
    return [{"input_ids": tokens[first:end], "labels": labels[first:end]} for first, end in pairwise(starts)]


def needed_operations(lengths: list[int], learnt: int) -> float:
    """Two for each multiplication of an epoch without padding.

    A frozen matrix takes two products and an adapter's three. Attention takes six, over the keys that a query sees.
    """
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    width = config["hidden_size"]
    key_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
    frozen = width * (2 * width + 2 * key_width + 3 * config["intermediate_size"])
    adapters = RECIPE["lora.r"] * (3 * width + key_width)
    pairs = sum(length * (length + 1) // 2 for length in lengths)
    in_layer = sum(lengths) * (2 * frozen + 3 * adapters) + 6 * pairs * width
    return float(2 * (config["num_hidden_layers"] * in_layer + 2 * learnt * width * config["vocab_size"]))
