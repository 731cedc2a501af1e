"""Kinds of chat template and of tokenizer that published models have, at a small size."""

import functools
import itertools
import json
import string

import tokenizers
import transformers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers

from language_files import CHATML, corpus

_TAKE_SYSTEM = (
    "{% set has_system = messages[0].role == 'system' %}{% set system = messages[0].content if has_system else '' %}"
    "{% set turns = messages[1:] if has_system else messages %}"
)

TEMPLATES = {
    "chatml": CHATML,
    # Plain text delimits the turns, each exchange has a BOS, and the system's text is within the first user's.
    "llama2": _TAKE_SYSTEM + "{% for turn in turns %}{% if (turn.role == 'user') != (loop.index is odd) %}"
    "{{ raise_exception('Turns must alternate') }}{% elif turn.role == 'user' %}"
    "{{ bos_token }}[INST] {{ '<<SYS>>' ~ system ~ '<</SYS>> ' if has_system and loop.first }}{{ turn.content | trim }}"
    " [/INST]{% else %} {{ turn.content | trim }} {{ eos_token }}{% endif %}{% endfor %}",
    # It has the system's text only in a prompt, and no header after a tool's result.
    "mistral": _TAKE_SYSTEM + "{{ bos_token }}{% for turn in turns %}{% if turn.role == 'user' %}"
    "[INST]{{ system if loop.last }}{{ turn.content }}[/INST]"
    "{% elif turn.role == 'tool' %}[RESULT]{{ turn.content }}, for {{ turn.tool_call_id }}[/RESULT]"
    "{% else %}{{ turn.tool_calls[0].function | tojson if turn.tool_calls else turn.content }}{{ eos_token }}"
    "{% endif %}{% endfor %}",
    "llama3": _TAKE_SYSTEM + "{{ bos_token }}<|head|>system<|body|>\n\nToday: {{ strftime_now('%d %b %Y') }}\n"
    "{{ system }}<|eot|>{% for turn in turns %}<|head|>{{ turn.role }}<|body|>\n\n{{ turn.content | trim }}<|eot|>"
    "{% endfor %}{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}",
    "gemma": "{{ bos_token }}{% for turn in messages %}{{ raise_exception('No system') if turn.role == 'system' }}"
    "<start_of_turn>{{ turn.role | replace('assistant', 'model') }}\n{{ turn.content | trim }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
    # Only the last answer has a thought, if only an empty one. A tool's result is within a user's turn.
    "qwen3": "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}{% for turn in messages %}"
    "<|im_start|>{{ turn.role | replace('tool', 'user') }}\n{% if turn.role == 'assistant' %}"
    "{% set thought, _, answer = turn.content.rpartition('</think>') %}"
    "{% if loop.last %}<think>{{ thought | replace('<think>', '') }}</think>{% endif %}{{ answer }}"
    "{% for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{% else %}{{ turn.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    # Its headers are added tokens that are not special. A prompt opens a thought, which no answer has.
    "deepseek": "{{ bos_token }}{% for turn in messages %}{% if turn.role == 'assistant' %}"
    "<|Bot|>{{ turn.content.split('</think>')[-1] }}{{ eos_token }}{% else %}<|Human|>{{ turn.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|Bot|><think>\n{% endif %}",
    # Its headers are plain text.
    "zephyr": "{% for turn in messages %}<{{ turn.role }}>\n{{ turn.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}",
    # Its tokens take in the spaces after them, and the EOS follows the last turn's end.
    "phi": "{% for turn in messages %}<|{{ turn.role }}|>\n{{ turn.content }}<|end|>\n{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}",
    # The last answer ends with a token of its own.
    "harmony": "{% for turn in messages %}<|head|>{{ turn.role }}<|body|>{{ turn.content }}"
    "{{ eos_token if loop.last and turn.role == 'assistant' else '<|eot|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>{% endif %}",
}

_SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|body|>", "<|eot|>"]
_SPECIAL += ["<start_of_turn>", "<end_of_turn>"]
_STRIPPING = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
_NOT_SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|Human|>", "<|Bot|>"]

# All but the first are as SentencePiece's. "legacy" puts a space after each special token.
TOKENIZERS = ("bytes", "pieces", "legacy", "unigram")


@functools.cache
def _core(kind):
    alphabet = [*string.printable, "é", "▁"]
    core = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    if kind == "bytes":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": _SPECIAL[:3], "initial_alphabet": alphabet, "show_progress": False}
    # SentencePiece has no token that goes on past the end of a line.
    core.train_from_iterator("".join(corpus()).splitlines(), trainers.BpeTrainer(vocab_size=400, **options))
    if kind == "legacy":
        core.pre_tokenizer = None
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if kind == "unigram":
        core.model = models.Unigram([(piece, -1.0) for piece in json.loads(core.to_str())["model"]["vocab"]], 0)
    core.add_special_tokens([*_SPECIAL, *(AddedToken(each, rstrip=True, normalized=False) for each in _STRIPPING)])
    core.add_tokens([AddedToken(each, normalized=False) for each in _NOT_SPECIAL])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return core


def tokenizer_of(template, kind="bytes"):
    """It starts a text with a BOS."""
    return transformers.TokenizersBackend(
        tokenizer_object=_core(kind), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATES.get(template, template)
    )


def turns(*texts):
    """A user's and an assistant's by turns, but for those that are given whole."""
    roles = itertools.cycle(["user", "assistant"])
    return [each if isinstance(each, dict) else {"role": next(roles), "content": each} for each in texts]


def spelt(tokenizer, tokens, learnt):
    """With each run of learnt tokens in « », and any added token in { }."""
    added = tokenizer.added_tokens_decoder
    names = [f"{{{added[each]}}}" if each in added else tokenizer.convert_ids_to_tokens(each) for each in tokens]
    runs = itertools.groupby(zip(names, learnt, strict=True), lambda pair: pair[1])
    text = "".join(("«{}»" if mark else "{}").format("".join(name for name, _ in run)) for mark, run in runs)
    return text.translate(str.maketrans("▁ĠĊ", "  \n"))
