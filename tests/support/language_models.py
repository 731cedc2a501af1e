"""Tiny copies of real kinds of language model, with random weights and the tokenizer of language_files.py."""

from pathlib import Path

from language_files import CHATML, VOCABULARY, save_tokenizer

POSITIONS = 256

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": POSITIONS,
}

# Each has the name of its kind in transformers, and its options. The window is shorter than any chat.
KINDS = {
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True}),
    "qwen": ("qwen3", _LLAMA | {"tie_word_embeddings": False}),
    "gemma": ("gemma3_text", _LLAMA | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}),
    "gpt2": (
        "gpt2",
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": POSITIONS}
        | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    ),
    "experts": ("mixtral", _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    # Its ALiBi knows nothing of packed samples.
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
}


def make_model(kind, **options):
    """In float32, without dropout. Its weights are large enough for a LoRA to move its logits."""
    import torch
    import transformers

    name, own = KINDS[kind]
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(name, **(tokens | {"initializer_range": 0.2} | own | options))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config)


def save_model(folder, kind="llama", dtype=None, template=CHATML, **options):
    """As such models are published: GPT-2 in float32, and the others in bfloat16. Returns the folder."""
    import torch

    dtype = dtype or (torch.float32 if kind == "gpt2" else torch.bfloat16)
    make_model(kind, **options).to(dtype).save_pretrained(folder)
    save_tokenizer(folder, template)
    return Path(folder)
