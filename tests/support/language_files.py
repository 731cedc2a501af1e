"""A tiny tokenizer, chats that a tiny model can learn, and the files that a language model is trained on."""

import itertools
import json
import random
from pathlib import Path

import numpy as np

# No tokenizer of `save_tokenizer` has more tokens, unless it is given further ones.
VOCABULARY = 320

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black", "rose": "red", "sun": "yellow"}
_FILLERS = ["now", "please", "tell", "me", "so", "well", "then", "friend"]


def chats(count, seed=0):
    """Rows of uneven length, with one to three answers, each of which follows from one word of its question."""
    generator = random.Random(seed)

    def exchange():
        thing, colour = generator.choice(list(_COLOURS.items()))
        fillers = " ".join(generator.choices(_FILLERS, k=generator.randint(2, 7)))
        return [
            {"role": "user", "content": f"{fillers} {thing}?"},
            {"role": "assistant", "content": f"It is {colour}."},
        ]

    return [
        {"messages": [turn for _ in range(generator.choice([1, 1, 2, 3])) for turn in exchange()]} for _ in range(count)
    ]


def write_rows(file, rows):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(file)


def write_chats(file, count, seed=0):
    return write_rows(file, chats(count, seed))


def corpus():
    """What the tiny tokenizers take their merges from."""
    return [f"{turn['role']}\n{turn['content']}\n\n" for row in chats(50) for turn in row["messages"]]


def save_tokenizer(folder, template=CHATML):
    """A byte-level one. Its tokens 0, 1 and 2 pad, start a turn and end one."""
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(corpus(), trainer)
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=core, pad_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def read_samples(folder):
    """Those of a prepared train/ or validation/, each as a list of its tokens and a list of whether each is learnt."""
    tokens = np.fromfile(Path(folder, "tokens.int32"), np.int32)
    learnt = np.fromfile(Path(folder, "learnt.uint8"), np.uint8).astype(bool)
    starts = np.fromfile(Path(folder, "starts.int64"), np.int64)
    assert starts[-1] == len(tokens) == len(learnt)
    return [(tokens[start:end].tolist(), learnt[start:end].tolist()) for start, end in itertools.pairwise(starts)]
