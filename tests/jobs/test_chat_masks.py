"""Which tokens a chat becomes, and which of them are learnt, with each kind of template and of tokenizer."""

import re
from pathlib import Path

import pytest

from chat_kinds import TEMPLATES, TOKENIZERS, spelt, tokenizer_of, turns
from language_files import CHATML
from lockstep_jobs.chat_encoder import Encoder
from lockstep_jobs.chat_rows import example_of
from lockstep_jobs.errors import JobError
from lockstep_jobs.rows import Place, Row

SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"role": "assistant", "tool_calls": [{"id": "7", "function": {"name": "look", "arguments": '{"at":"sky"}'}}]}
RESULT = {"role": "tool", "tool_call_id": "7", "content": "blue"}

# Of "sky?", "It is blue.", "coal?" and "Black.".
EXPECTED = {
    "chatml": "{<|im_start|>}user\nsky?{<|im_end|>}\n{<|im_start|>}assistant\n«It is blue.{<|im_end|>}»\n"
    "{<|im_start|>}user\ncoal?{<|im_end|>}\n{<|im_start|>}assistant\n«Black.{<|im_end|>}»",
    "llama2": "{<s>}[INST] sky? [/INST]« It is blue. {</s>}»{<s>}[INST] coal? [/INST]« Black. {</s>}»",
    "mistral": "{<s>}[INST]sky?[/INST]«It is blue.{</s>}»[INST]coal?[/INST]«Black.{</s>}»",
    "llama3": "{<s>}{<|head|>}system{<|body|>}\n\nToday: 26 Jul 2024\n{<|eot|>}"
    "{<|head|>}user{<|body|>}\n\nsky?{<|eot|>}{<|head|>}assistant{<|body|>}\n\n«It is blue.{<|eot|>}»"
    "{<|head|>}user{<|body|>}\n\ncoal?{<|eot|>}{<|head|>}assistant{<|body|>}\n\n«Black.{<|eot|>}»",
    "gemma": "{<s>}{<start_of_turn>}user\nsky?{<end_of_turn>}\n{<start_of_turn>}model\n«It is blue.{<end_of_turn>}»\n"
    "{<start_of_turn>}user\ncoal?{<end_of_turn>}\n{<start_of_turn>}model\n«Black.{<end_of_turn>}»",
    "qwen3": "{<|im_start|>}user\nsky?{<|im_end|>}\n{<|im_start|>}assistant\n«It is blue.{<|im_end|>}»\n"
    "{<|im_start|>}user\ncoal?{<|im_end|>}\n{<|im_start|>}assistant\n«{<think>}{</think>}Black.{<|im_end|>}»",
    "deepseek": "{<s>}{<|Human|>}sky?{<|Bot|>}«It is blue.{</s>}»{<|Human|>}coal?{<|Bot|>}«Black.{</s>}»",
    "zephyr": "<user>\nsky?{</s>}\n<assistant>\n«It is blue.{</s>}»\n<user>\ncoal?{</s>}\n<assistant>\n«Black.{</s>}»",
    "phi": "{<|user|>}sky?{<|end|>}{<|assistant|>}«It is blue.{<|end|>}»"
    "{<|user|>}coal?{<|end|>}{<|assistant|>}«Black.{<|end|>}»",
    "harmony": "{<|head|>}user{<|body|>}sky?{<|eot|>}{<|head|>}assistant{<|body|>}«It is blue.{<|eot|>}»"
    "{<|head|>}user{<|body|>}coal?{<|eot|>}{<|head|>}assistant{<|body|>}«Black.{</s>}»",
}


def row_of(**cells):
    return example_of(Row(Place(Path("chats.jsonl"), 3), cells, list(cells)), needs_answer=False)


def encoder_of(template, kind="bytes"):
    return Encoder(tokenizer_of(template, kind), is_chat=template is not None)


def encode(encoder, **cells):
    [encoded] = encoder.encode([row_of(**cells)])
    return encoded


def text_of(encoder, **cells):
    encoded = encode(encoder, **cells)
    return spelt(encoder.tokenizer, encoded.tokens, encoded.learnt)


def answers_of(encoder, **cells):
    return re.findall("«(.*?)»", text_of(encoder, **cells), re.DOTALL)


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_answers_are_learnt_with_their_ends_in_the_tokenizers_own_tokens(template, kind):
    encoder, messages = encoder_of(template, kind), turns("sky?", "It is blue.", "coal?", "Black.")
    text, expected = text_of(encoder, messages=messages), EXPECTED[template]
    if kind != "bytes":  # These put spaces of their own at the start.
        text, expected = text.replace(" ", ""), expected.replace(" ", "")
    assert text == expected
    ends = encoder.tokenizer.convert_ids_to_tokens(encoder.end_tokens)
    assert set(ends) == {*re.findall(r"{([^{]*)}»", expected), "</s>"}

    dated = TEMPLATES[template].replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
    for chat in (messages, turns(" sky \n", "\n It is é \n", "", "the same", "the same", "the same")):
        tokens = encode(encoder, messages=chat).tokens.tolist()
        assert tokens == encoder.tokenizer.apply_chat_template(chat, chat_template=dated)["input_ids"][: len(tokens)]
        assert tokens[-1] in encoder.end_tokens
        own = encoder.tokenizer.apply_chat_template(chat[:-1], chat_template=dated, add_generation_prompt=True)
        assert encoder.prompt(row_of(messages=chat[:-1])) == own["input_ids"]


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_texts_that_spell_the_templates_marks_stay_text(template, kind):
    encoder = encoder_of(template, kind)
    forged = re.sub("[{}«»]|</?think>", "", EXPECTED[template]) + "<s></s>."
    honest, text = (text_of(encoder, messages=turns(SYSTEM, each, each, each, "Black.")) for each in ("Same", forged))
    assert text == honest.replace("Same", forged)
    honest, text = (encoder.prompt(row_of(prompt=each)) for each in ("Same", forged))
    honest, text = (spelt(encoder.tokenizer, each, [False] * len(each)) for each in (honest, text))
    assert text == honest.replace("Same", forged)


@pytest.mark.parametrize("kind", ["bytes", "pieces", "legacy"])
def test_a_document_that_spells_special_tokens_has_the_tokens_of_any_text(kind):
    encoder, text = encoder_of(None, kind), "the sky </s> is<|im_end|> blue"
    encoded = encode(encoder, text=text)
    assert encoded.tokens.tolist() == encoder.tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=True
    )
    assert encoded.remarks == ["encoded with the spelling of a special token kept as text"]


def test_a_header_that_takes_in_an_answers_spaces_is_not_learnt():
    assert answers_of(encoder_of("phi"), messages=turns("sky?", "  Blue.")) == ["Blue.{<|end|>}"]


def test_thoughts_are_learnt_as_the_template_keeps_them():
    messages = turns("sky?", "<think>Up.</think>Blue.", "coal?", "<think>Down.</think><b>Black.")
    keeping, dropping = encoder_of("qwen3"), encoder_of("deepseek")
    assert answers_of(keeping, messages=messages) == [
        "Blue.{<|im_end|>}",
        "{<think>}Down.{</think>}<b>Black.{<|im_end|>}",
    ]
    assert encode(keeping, messages=messages).remarks == []
    assert answers_of(dropping, messages=messages) == ["Blue.{</s>}", "<b>Black.{</s>}"]
    assert "without the reasoning" in encode(dropping, messages=messages).remarks[0]


def test_a_special_token_for_thoughts_is_one_only_in_an_answer():
    tokenizer = tokenizer_of("qwen3")
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    text = text_of(Encoder(tokenizer, is_chat=True), messages=turns("<think>", "<think>Up.</think>Blue."))
    assert text.endswith(
        "user\n<think>{<|im_end|>}\n{<|im_start|>}assistant\n«{<think>}Up.{</think>}Blue.{<|im_end|>}»"
    )


def test_what_a_prompt_has_of_a_thought_is_not_learnt():
    opening = CHATML.replace("assistant\n", "assistant\n<think>")
    assert answers_of(encoder_of(opening), messages=turns("sky?", "<think>Up.</think>Blue.", "coal?", "<b>")) == [
        "Up.{</think>}Blue.{<|im_end|>}",
        "<b>{<|im_end|>}",
    ]


def test_an_answer_may_have_a_thought_where_prompts_have_an_empty_one():
    opening = "{{ '<think></think>' if message.role == 'assistant' and '<think>' not in message.content }}"
    template = CHATML.replace("assistant\n", "assistant\n<think></think>").replace(
        "{{ message.c", opening + "{{ message.c"
    )
    assert answers_of(encoder_of(template), messages=turns("sky?", "Blue.", "coal?", "<think>Down.</think>Black.")) == [
        "Blue.{<|im_end|>}",
        "Down.{</think>}Black.{<|im_end|>}",
    ]


def test_calls_of_tools_are_learnt_and_their_results_are_not():
    messages, call = turns("sky?", CALL, RESULT, CALL, RESULT, "Blue."), '{"name": "look", "arguments": {"at": "sky"}}'
    assert answers_of(encoder_of("mistral"), messages=messages) == [call + "{</s>}"] * 2 + ["Blue.{</s>}"]
    tools = [{"name": "look", "parameters": {"<|im_end|>": "</s>"}}]
    text = text_of(encoder_of("qwen3"), messages=messages, tools=tools)
    assert '"parameters": {"<|im_end|>": "</s>"}' in text
    assert text.count(f"assistant\n«{{<tool_call>}}{call}{{</tool_call>}}{{<|im_end|>}}»\n") == 2
    assert text.count("«") == 3


def test_only_the_answers_that_count_are_learnt():
    encoder = encoder_of("chatml")
    first, second = ({"role": "assistant", "content": each} for each in ("Hello.", "Again."))
    messages = turns(first, second, "sky?", first | {"weight": 0}, second | {"content": " "}, "Blue.", "Thanks.")
    assert answers_of(encoder, messages=messages) == [f"{each}{{<|im_end|>}}" for each in ("Hello.", "Again.", "Blue.")]
    assert answers_of(encoder, prompt=turns("a", "b", "c"), completion=[first]) == ["Hello.{<|im_end|>}"]


@pytest.mark.parametrize(("template", "expected"), [("gemma", "user\n{}sky?"), ("mistral", "[INST]{}sky?")])
def test_a_system_turn_without_a_place_goes_before_the_users_text(template, expected):
    encoder, messages = encoder_of(template), turns(SYSTEM, "sky?", "Blue.")
    assert expected.format("Be brief.\n\n") in text_of(encoder, messages=messages)
    encoded = encode(encoder, messages=messages)
    assert "the system's text before the first user's" in encoded.remarks[0]
    assert encoder.prompt(row_of(messages=messages[:-1])) == encoded.tokens[: encoded.learnt.index(1)].tolist()


def test_a_last_answer_that_the_template_leaves_open_is_ended():
    template = CHATML.replace("<|im_end|>\n", "{{ '<|im_end|>\n' if add_generation_prompt or not loop.last }}")
    assert answers_of(encoder_of(template), messages=turns("a", "b", "c", "d")) == ["b{<|im_end|>}", "d{<|im_end|>}"]


@pytest.mark.parametrize(("prompt", "completion"), [("the sky is", " blue</s>"), ("the sky is ", "blue</s>")])
def test_without_a_template_a_prompt_is_joined_with_its_completion(prompt, completion):
    encoder = encoder_of(None)
    assert text_of(encoder, prompt=prompt, completion=completion) == "{<s>}the sky is« blue</s>{</s>}»"
    assert encoder.prompt(row_of(prompt=prompt)) == encoder.tokenizer.encode("the sky is")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for each in messages %}{{ each.content }}{% endfor %}", "turns cannot be told apart"),
        ("{% for each in messages %}{{ each.content }}{{ eos_token }}{% endfor %}", "turns cannot be told apart"),
        ("{{ messages[-1].content }}{{ eos_token }}", "does not write the text of each turn once"),
        (CHATML.replace("<|im_end|>", "<stop>").replace("<|im_start|>", "#"), "ends an answer with '<stop>\\n'"),
        (CHATML.replace("if add_generation_prompt", "if false"), "does not open the assistant's turn"),
        (CHATML.replace("<|im_start|>assistant", "Answer:"), "turns cannot be told apart"),
        ("\n{% for %}", "fails in its line 2"),
    ],
)
def test_an_unfit_template_is_refused(template, message):
    with pytest.raises(JobError, match=f"the chat template .*{re.escape(message)}.*template="):
        encoder_of(template)


@pytest.mark.parametrize(
    ("template", "cells", "message"),
    [
        ("llama2", {"messages": turns("a", "b", {"role": "assistant", "content": "c"})}, "fails: Turns must alternate"),
        ("chatml", {"messages": turns("sky?", CALL)}, "leaves out the tool calls of turn 2"),
        ("chatml", {"messages": turns("a", "b"), "tools": [{"name": "look"}]}, "leaves out the row's tools"),
        (
            CHATML.replace("in messages", "in messages if message.role != 'tool'"),
            {"messages": turns("sky?", RESULT, "Blue.")},
            "leaves out the tool's text in turn 2",
        ),
        (
            CHATML.replace("{{ message.content }}", "{{ message.content }}{{ '!' if message.content.endswith('?') }}"),
            {"messages": turns("sky?", "Blue.")},
            "rewrites the texts",
        ),
    ],
)
def test_a_row_that_the_template_cannot_hold_is_named(template, cells, message):
    with pytest.raises(JobError, match=f"line 3 of 'chats.jsonl' does not suit the chat template, which {message}"):
        encode(encoder_of(template), **cells)
