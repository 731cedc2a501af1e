"""A language model's data: from the files that people have to the samples that the ranks map, and to prompts."""

import csv
import itertools
import json
import random
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet
import pytest

import lockstep_jobs
from chat_kinds import spelt, tokenizer_of, turns
from language_files import chats, corpus, read_samples, save_tokenizer, write_chats, write_rows
from lockstep_jobs import chat_encoder, chat_sources
from lockstep_jobs.chat_encoder import Encoder
from lockstep_jobs.chat_prompts import kept_prompts, read_prompts
from lockstep_jobs.chat_sources import check_data, examples_in
from lockstep_jobs.chat_splits import write_splits, write_to_score
from lockstep_jobs.errors import JobError

GOOD = {"messages": turns("sky?", "Blue.")}
PAIRS = [{"prompt": f"{number} is", "completion": " a number"} for number in range(4)]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Folders. "base" has no template and a BOS, and "chat" has no BOS."""
    folder = tmp_path_factory.mktemp("tokenizers")
    save_tokenizer(folder / "chat")
    tokenizer_of(None).save_pretrained(folder / "base")
    return {name: str(folder / name) for name in ("chat", "base")}


@pytest.fixture
def prepare(tokenizers, tmp_path):
    numbers = itertools.count()

    def run(data, model="chat", max_length=256, **keys):
        folder = tmp_path / f"prepared{next(numbers)}"
        folder.mkdir()
        file = write_rows(tmp_path / "data.jsonl", data) if isinstance(data, list) else data
        job = {"model": tokenizers[model], "data": str(file), **keys}
        checked = check_data(job)
        encoder = Encoder.for_job(job, checked)
        written = write_splits(job, checked, encoder, max_length, folder)
        encoder.tokenizer.save_pretrained(folder / "model")
        train, validation = (read_samples(folder / name) for name in ("train", "validation"))
        texts = sorted(spelt(encoder.tokenizer, *sample) for sample in train + validation)
        return SimpleNamespace(**written._asdict(), folder=folder, train=train, validation=validation, texts=texts)

    return run


def turns_in(file):
    return [example.turns for example in examples_in([file])]


def test_each_kind_of_row_gives_the_same_chat_from_each_kind_of_file(tmp_path):
    system = {"role": "system", "content": "Be brief."}
    parts = [{"type": "text", "text": "Add.\n\n"}, {"type": "text", "text": "2, 2"}]
    shared = [{"from": "human", "value": "Add.\n\n2, 2"}, {"from": "GPT", "value": "4"}]
    rows = [
        {"messages": turns(system | {"tool_calls": []}, "Add.\n\n2, 2", "4"), "prompt": "ignored"},
        {"conversations": shared, "system": "Be brief."},
        {"instruction": "Add.", "input": "2, 2", "output": "4", "system": "Be brief.", "text": "ignored"},
        {"prompt": "Add.\n\n2, 2", "completion": "4", "system": "Be brief."},
    ]
    only_in_json = [
        {"instruction": "Add.", "input": "2, 2", "output": 4, "system": "Be brief.", "prompt": "ignored"},
        {
            "messages": turns(
                system, {"role": "user", "content": parts, "name": None}, {"role": "assistant", "content": 4}
            )
        },
        {"Prompt": turns(system, "Add.\n\n2, 2"), "Completion": [{"role": "assistant", "content": "4", "weight": 1}]},
    ]
    names = sorted({name for row in rows for name in row})
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, names)
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)

    expected = turns(system, "Add.\n\n2, 2", "4")
    assert turns_in(write_rows(tmp_path / "a.jsonl", rows + only_in_json)) == [expected] * 7
    write_rows(tmp_path / "a.txt", rows)
    for name in ("a.json", "a.parquet", "a.csv", "a.txt"):
        assert turns_in(tmp_path / name) == [expected] * 4


def test_each_way_to_write_a_call_gives_the_same_turn(tmp_path):
    function = {"name": "look", "arguments": {"at": "sky"}}
    call = {"type": "function", "function": function}
    expected = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    forms = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "assistant", "function_call": function | {"arguments": '{"at": "sky"}'}},
        {"from": "function_call", "value": json.dumps(function)},
    ]
    assert turns_in(write_rows(tmp_path / "a.jsonl", [{"messages": [form]} for form in forms])) == [expected] * 3

    other = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"x": 1}}}]}
    pyarrow.parquet.write_table(pyarrow.table({"messages": [expected, [other]]}), tmp_path / "a.parquet")
    assert turns_in(tmp_path / "a.parquet")[0] == expected


@pytest.mark.parametrize("result", [[], [{"text": "Blue.", "page": 3}], {"colour": "blue"}])
def test_a_tools_result_that_is_no_text_becomes_json(tmp_path, result):
    file = write_rows(tmp_path / "a.jsonl", [{"messages": [{"role": "tool", "content": result}]}])
    assert turns_in(file) == [[{"role": "tool", "content": json.dumps(result)}]]


def test_alpacas_history_is_not_learnt(prepare):
    rows = [{"instruction": each, "input": "", "output": "d", "history": [["a", "b"]]} for each in "ce"]
    assert prepare(rows, "base").texts[0] == "{<s>}User: a\n\nAssistant: b{</s>}User: c\n\nAssistant:« d{</s>}»"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "answer": "b"}, "has 'question', 'answer', but a row must have 'messages'"),
        ({"prompt": "a", "response": "b", "text": "c"}, "has 'prompt' but no 'completion'"),
        ({"instruction": "a", "output": None}, "has 'instruction' but no 'output'"),
        ({"messages": "Hello"}, "has 'Hello' as its messages, which must be a list"),
        ({"messages": ["Hello"]}, "has 'Hello' as turn 1 of its messages"),
        ({"messages": turns("a", {"role": "asistant", "content": "b"})}, "has the role 'asistant' in turn 2"),
        ({"messages": turns("a", {"role": "assistant", "text": "b"})}, "has no content in turn 2"),
        ({"messages": turns("a", {"role": "assistant", "content": "b", "weight": 0.5})}, "has the weight '0.5'"),
        (
            {"messages": turns([{"type": "image", "url": "a.png"}], "b")},
            "in turn 1 of its messages, which must be text",
        ),
        ({"messages": turns("a", {"role": "assistant", "tool_calls": [{}]})}, "must be a function with a name"),
        ({**GOOD, "tools": ["look"]}, "has 'look' in its tools"),
        ({"text": "\ud83d"}, "has half of a character's escape"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, message):
    file = write_rows(tmp_path / "a.jsonl", [GOOD, row])
    with pytest.raises(JobError, match=f"line 2 of '{file}' .*{re.escape(message)}"):
        check_data({"data": str(file)})


def test_the_data_is_checked_before_anything_slow_is_imported(tmp_path):
    code = (
        "import sys; from lockstep_jobs.chat_sources import check_data; check_data({'data': sys.argv[1]}); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", code, write_chats(tmp_path / "a.jsonl", 3)]
    subprocess.run(command, check=True, timeout=60, cwd=Path(lockstep_jobs.__file__).parents[1])


def test_a_prompt_is_a_users_turn_if_there_is_a_template(prepare, tmp_path):
    assert prepare(PAIRS).texts[0].endswith("user\n0 is{<|im_end|>}\n{<|im_start|>}assistant\n« a number{<|im_end|>}»")
    assert prepare(PAIRS, template="none").texts[0] == "0 is« a number{<|im_end|>}»"
    assert prepare([*PAIRS, {"prompt": 5, "completion": 6}], "base").texts[0] == "{<s>}0 is« a number{</s>}»"
    file = tmp_path / "own.jinja"
    file.write_text(tokenizer_of("zephyr").chat_template)
    own = prepare(PAIRS, "base", template=str(file))
    assert own.texts[0] == "<user>\n0 is{</s>}\n<assistant>\n« a number{</s>}»"
    assert Encoder.of_run(own.folder).tokenizer.chat_template == file.read_text()
    with pytest.raises(JobError, match=r"cannot read .*missing"):
        prepare(PAIRS, template=str(tmp_path / "missing"))


def test_rows_that_are_cut_or_left_out_are_counted(prepare):
    long = "x" * 100
    answers = [
        ("a", "b"),
        ("c", "d", long),
        ("e", long),
        ("f", "g", long, "h"),
        (long, "i"),
        ("j", ""),
        ("k",),
        ("l", "m"),
    ]
    prepared = prepare([{"messages": turns(*each)} for each in answers], "base", max_length=40)
    start = "{{<s>}}User: {}\n\nAssistant:« {}"
    assert [text for text in prepared.texts if "x" not in text] == [
        start.format(*each) + "{</s>}»" for each in ("ab", "cd", "fg", "lm")
    ]
    assert re.fullmatch(r"{<s>}User: e\n\nAssistant:« x+»", prepared.texts[2])
    assert max(len(tokens) for tokens, _ in prepared.train + prepared.validation) == 40
    assert prepared.notes[1:4] == [
        "2 of 8 rows are cut to max_length, which is 40 tokens. See line 3 of 'data.jsonl'.",
        "1 of 8 rows is left out, with nothing to learn within max_length, which is 40 tokens. See line 5 of "
        "'data.jsonl'.",
        "2 of 8 rows are left out, with nothing to learn. See line 6 of 'data.jsonl'.",
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([GOOD] + [{"messages": turns("x" * 300, "a")}] * 2, "2 of 3 rows .* line 2 .* max_length, which is 256"),
        ([{"messages": turns("a")}, {"text": None}], "2 of 2 rows have nothing to learn, .* needs an assistant's turn"),
        ([GOOD, GOOD], "only one distinct sample"),
        ([], "there is no row in 'data.jsonl'"),
    ],
)
def test_data_with_too_little_to_learn_is_refused(prepare, rows, message):
    with pytest.raises(JobError, match=message):
        prepare(rows)


def test_one_sample_is_shown_on_a_short_line(prepare):
    rows = [{"messages": turns(f"{each}\x1b", "b" * 500, "c", "d", "e", "f")} for each in "ab"]
    assert re.fullmatch(
        r"A sample, with what is learnt in ⟦ ⟧: <s>User: [ab]\\x1b\\n\\nAssistant:⟦ b{99} … b{96}</s>⟧"
        r"User: c\\n\\nAssistant:⟦ d</s>⟧ …",
        prepare(rows, "base", max_length=1000).notes[-1],
    )


@pytest.mark.parametrize("model", ["chat", "base"])
@pytest.mark.parametrize("name", ["book.txt", "book.jsonl"])
def test_every_token_of_a_long_text_is_learnt_once(prepare, tmp_path, monkeypatch, model, name):
    monkeypatch.setattr(chat_sources, "_LONGEST_PART", 300)
    text, file = "".join(corpus()), tmp_path / name
    file.write_text(text if name.endswith(".txt") else json.dumps({"text": text}))
    prepared = prepare(file, model, max_length=16, validation=str(file))
    tokenizer = Encoder.of_run(prepared.folder).tokenizer
    learnt = [token for sample in prepared.train for token in itertools.compress(*sample)]
    assert learnt == [*tokenizer.encode(text)[1:], tokenizer.eos_token_id]
    assert all(2 <= len(tokens) <= 16 and not marks[0] for tokens, marks in prepared.train)
    if model == "base":
        assert {tokens[0] for tokens, _ in prepared.train} == {tokenizer.bos_token_id}
    else:
        assert all(one[0][-1] == other[0][0] for one, other in itertools.pairwise(prepared.train))
    assert prepared.notes[1].startswith("1 of 1 row is divided into windows")
    assert any("are also trained on" in note for note in prepared.notes)


def test_a_folder_of_texts_has_splits_only_if_every_name_gives_one(prepare, tmp_path):
    for name in ("stories/the train.txt", "stories/a test.txt", "stories/home.txt", "wiki/train.txt", "wiki/valid.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert len(prepare(tmp_path / "stories").texts) == 3
    assert check_data({"data": str(tmp_path / "wiki")})[:2] == (
        [tmp_path / "wiki/train.txt"],
        [tmp_path / "wiki/valid.txt"],
    )


def test_what_is_held_out_depends_only_on_the_seed_and_the_rows(prepare):
    rows = chats(100) * 2
    prepared = prepare(rows)
    assert (prepared.samples, len(prepared.train), len(prepared.validation)) == (180, 180, 20)
    assert prepared.defaults == {"validation": 0.1}
    assert prepared.largest_token == max(max(tokens) for tokens, _ in prepared.train + prepared.validation)
    assert not any(sample in prepared.train for sample in prepared.validation)
    assert sorted(prepare(random.Random(0).sample(rows, 200)).validation) == sorted(prepared.validation)
    assert sorted(prepare(rows, seed=1).validation) != sorted(prepared.validation)
    assert [len(prepare(PAIRS, validation=share).validation) for share in (0.001, 0.5, 0.999)] == [1, 2, 3]


@pytest.mark.parametrize("seed", range(4))
def test_most_of_a_short_text_is_trained_on(prepare, tmp_path, seed):
    (tmp_path / "story.txt").write_text("x" * 300)
    prepared = prepare(tmp_path / "story.txt", seed=seed)
    assert [len(tokens) for tokens, _ in prepared.train + prepared.validation] == [256, 46]
    assert "1 sample (256 tokens) of 'story.txt', and validation on 1 sample (46 tokens)" in prepared.notes[0]


def test_a_table_with_none_of_the_columns_is_told_which_it_needs(prepare, tmp_path):
    (tmp_path / "other.csv").write_text("question,answer\nsky?,Blue.\n")
    with pytest.raises(JobError, match="has the columns 'question', 'answer', and none of 'messages'"):
        prepare(tmp_path / "other.csv")


def test_the_datas_own_split_is_used_unless_the_job_says_otherwise(prepare, tmp_path):
    for seed, (name, count) in enumerate({"train": 10, "validation": 3, "test": 4}.items()):
        write_chats(tmp_path / "set" / f"{name}.jsonl", count, seed)
    prepared = prepare(tmp_path / "set")
    assert (len(prepared.train), len(prepared.validation), prepared.defaults) == (10, 3, {})
    assert "Not used: 'test.jsonl'." in prepared.notes
    assert len(prepare(tmp_path / "set", validation=0.5).validation) == 5
    assert len(prepare(tmp_path / "set", validation=str(tmp_path / "set/test.jsonl")).validation) == 4

    write_to_score([str(tmp_path / "set")], prepared.folder, tmp_path / "scored")
    assert read_samples(tmp_path / "scored") == prepared.validation


def test_large_data_is_not_held_in_memory_and_holds_out_less(tokenizers, tmp_path, monkeypatch):
    monkeypatch.setattr(chat_encoder, "_EXAMPLES_AT_ONCE", 8)
    monkeypatch.setattr("lockstep_jobs.chat_splits._MOST_HELD_OUT", 20)
    file = write_rows(tmp_path / "a.jsonl", ({"text": f"{number} {'x' * 1000}"} for number in range(500)))
    job = {"model": tokenizers["chat"], "data": str(file)}
    encoder = Encoder.for_job(job, check_data(job))
    tracemalloc.start()
    try:
        written = write_splits(job, check_data(job), encoder, 2048, tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "train/tokens.int32").stat().st_size / 2
    assert (written.samples, written.defaults) == (480, {"validation": 0.04})


@pytest.mark.parametrize("rows", [chats(60), PAIRS, [{"text": f"{each} sky is blue"} for each in "abc"]])
@pytest.mark.parametrize("model", ["chat", "base"])
def test_the_kept_prompts_start_validation_samples_that_go_on_as_expected(prepare, rows, model):
    prepared = prepare(rows, model)
    prompts, encoder = kept_prompts(prepared.folder), Encoder.of_run(prepared.folder)
    assert len(prompts) == min(4, len(prepared.validation))
    for prompt in prompts:
        length = len(prompt.tokens)
        rests = [
            encoder.decode(tokens[length:]) for tokens, _ in prepared.validation if tokens[:length] == prompt.tokens
        ]
        assert prompt.expected.strip() in rests
        assert prompt.shown in encoder.spell(prompt.tokens)


def test_prompts_come_as_arguments_lines_and_rows(prepare, tmp_path):
    encoder = Encoder.of_run(prepare(PAIRS).folder)
    (tmp_path / "lines.txt").write_text("sky?\n\nsky?\n")
    rows = [GOOD, {"messages": turns("sky?")}, {"prompt": "sky?"}, {"instruction": "sky?"}, {"text": "sky?"}]
    sources = [tmp_path / "lines.txt", "sky?", write_rows(tmp_path / "standard input", rows)]
    prompts = read_prompts(list(map(str, sources)), encoder)
    tokens = encoder.tokenizer.apply_chat_template(turns("sky?"), add_generation_prompt=True)["input_ids"]
    assert [prompt[:2] for prompt in prompts] == [("sky?", tokens)] * 8
    assert [prompt[2:] for prompt in prompts[1:4]] == [
        ("", "line 3 of 'lines.txt'"),
        ("", "argument 2 of 'the command'"),
        ("Blue.", "line 1 of 'standard input'"),
    ]
    with pytest.raises(JobError, match=r"there is no file 'missing\.jsonl'"):
        read_prompts(["missing.jsonl"], encoder)
    with pytest.raises(JobError, match=r"line 1 of .* has no turn to answer"):
        read_prompts([str(write_rows(tmp_path / "a.jsonl", [{"messages": []}]))], encoder)


def test_a_model_of_plain_text_goes_on_from_a_prompt(prepare, tmp_path):
    rows = [{"text": "a b"}, {"text": "c d"}]
    encoder = Encoder.of_run(prepare(rows).folder)
    assert read_prompts(["the sky"], encoder)[0].tokens == encoder.tokenizer.encode("the sky")
    with pytest.raises(JobError, match="has no chat template"):
        read_prompts([str(write_rows(tmp_path / "a.jsonl", [GOOD]))], Encoder.of_run(prepare(rows, "base").folder))
