"""Tables of labelled texts as people save them give the clean result, or a message with the file and line."""

import csv
import io
import json
import random
import tracemalloc
import unicodedata
from collections import Counter

import pyarrow.parquet
import pytest

from lockstep_jobs import tables
from lockstep_jobs.errors import JobError
from lockstep_jobs.rows import Columns
from lockstep_jobs.text_inputs import read_to_predict
from lockstep_jobs.text_splits import read_splits
from lockstep_jobs.text_tables import TextTables

ROWS = [(f"text {number}", ("bad", "good")[number % 2]) for number in range(20)]
AWKWARD = [*ROWS, ('Well, "so"\nand so, too\n\nend', "good"), ('"Quoted" start;\tthen 5"', "bad"), ("a, b\nc", "bad")]


def table(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def unquoted(rows, delimiter):
    return "".join(delimiter.join(row) + "\n" for row in [("text", "label"), *rows])


def objects(rows):
    return [{"text": text, "label": label} for text, label in rows]


def json_lines(rows):
    return "".join(json.dumps(each) + "\n" for each in objects(rows))


def labelled(*labels):
    return [(f"text {number}", label) for number, label in enumerate(labels)]


@pytest.fixture
def write(tmp_path):
    def write(name, contents):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return tmp_path / name

    return write


def splits(data, **keys):
    return read_splits({"data": str(data)} | keys)


def pairs(texts):
    return sorted((text.text, text.key) for text in texts)


def rows_of(data, **keys):
    found = splits(data, **keys)
    return pairs(found.train + found.validation)


def refusal(data, **keys):
    with pytest.raises(JobError) as error:
        splits(data, **keys)
    return str(error.value)


SAVED = {
    "plain.csv": table(AWKWARD),
    "excel.CSV": "\ufeff" + table(AWKWARD, ("Text ", "LABEL"), delimiter=";").replace("\n", "\r\n"),
    "old mac.csv": table(AWKWARD).replace("\n", "\r"),
    "sep.csv": "sep=|\n" + table(AWKWARD, delimiter="|"),
    "title.csv": 'Reviews, "2024,,\nText\n,,\n' + table([(*row, "", "") for row in AWKWARD], ("text", "label", "", "")),
    "trailing.csv": table([(*row, "") for row in AWKWARD]) + "\n,\n  \n",
    "pandas.csv": table([(index, *row[::-1]) for index, row in enumerate(AWKWARD)], ("", "label", "text")),
    "spaces.csv": table(AWKWARD, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": table(AWKWARD[:5]) + "\ufeff" + table(AWKWARD[5:]),
    "total.csv": table([*AWKWARD[:9], ("Subtotal", 9), *AWKWARD[9:], ("Total", "23 rows")]),
    "summe.csv": table([*AWKWARD, ("Gesamt", 23)]),
    "sum alone.csv": table([*AWKWARD, ("", 23)]),
    "unlabelled.csv": table([*AWKWARD, *labelled("", " ", "n/a", "N/A", "#N/A", "NaN", "null", "#REF!")]),
    "quoted.tsv": table(AWKWARD, delimiter="\t"),
    "tabs.txt": table(AWKWARD, delimiter="\t"),
    "lines.jsonl": "\ufeff" + json_lines([*AWKWARD, ("x", None), ("y", float("nan"))]) + '\n{"text": "z"}',
    "lines.json": json_lines(AWKWARD).replace('"text":', '"Text":'),
    "array.json": json.dumps(objects(AWKWARD), indent=1),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_the_clean_rows_however_it_was_saved(write, name):
    assert rows_of(write(name, SAVED[name])) == sorted(AWKWARD)


@pytest.mark.parametrize("texts", [['"open'], ['"open', "x", 'is 5"'], ['"a" b', '"', 'say "hi"'], ['"a', '"b']])
def test_stray_quotes_in_a_tsv_are_text(write, texts):
    rows = [*ROWS[:3], *((text, "good") for text in texts), *ROWS[3:]]
    assert rows_of(write("a.tsv", unquoted(rows, "\t"))) == sorted(rows)


def with_rows(*rows):
    """They start on line 4."""
    return unquoted([*ROWS[:2], *rows, *ROWS[2:]], ",")


REFUSED = {
    "open.csv": (with_rows(('"open', "bad")), "line 4 of", "opens a quote"),
    "closed.csv": (with_rows(('"open', "bad"), ("x", "good"), ('is 5"', "bad")), "line 4 of", "the rows after it"),
    "comma.csv": (with_rows(("a, b", "bad")), "line 4 of", "has 3 cells"),
    "short.csv": (with_rows(("a",)), "line 4 of", "has 1 cell,"),
    "latin.csv": (with_rows(("café", "bad")).encode("latin-1"), "line 4 of", "Latin-1"),
    "wide.csv": (table().encode("utf-16"), "line 1 of", "UTF-16"),
    "book.xlsx": (b"PK\3\4", ".xlsx file", "CSV"),
    "names.csv": ("Title\n" + table(header=("review", "stars")), "line 2 of", "'review', 'stars'", "text_column="),
    "twice.csv": (table(header=("text", "label", "label")), "several columns named 'label'"),
    "empty.csv": ("\n", "is empty"),
    "one.csv": (table(labelled("a", "A", "a ")), "two classes or more", "only 'a'"),
    "ids.csv": (table(labelled(*range(0, 60, 3), 0)), "20 labels for 21 texts", "label_column="),
    "real.csv": (table(labelled(1, 0.5, 1, 0.5)), "line 3 of", "'0.5'", "real numbers"),
    "word.csv": (table(labelled(0, 1, "about 1", 0, 1)), "line 4 of", "'about 1'"),
    "rare.csv": (with_rows(("a", "NA")), "line 4 of", "unlabelled='NA'"),
    "minus.csv": (table(labelled(*[0, 1] * 9, -1, -1)), "line 20 of", "unlabelled='-1'"),
    "both.csv": (with_rows(("a", "good|bad")), "line 4 of", "several labels"),
    "lists.csv": (table(labelled("['a']", "['a', 'b']")), "line 2 of", "a list"),
    "lists.jsonl": (json_lines(labelled("a", ["a", "b"])), "line 2 of", "a list"),
    "broken.jsonl": (json_lines(ROWS[:2]) + '{"text": \n', "line 3 of", "is not JSON"),
    "broken.json": ("\n[\n{},\n{]", "line 4 of", "is not JSON"),
    "keys.jsonl": ('{"review": "a", "label": 1}', "line 1 of", "no column 'text'"),
    "nested.jsonl": (json_lines([(["a"], 1)]), "line 1 of", "must be a string"),
    "half.jsonl": (json_lines([("\ud83d", 1)]), "line 1 of", "half of a character"),
    "cut.parquet": (b"PAR1", "as Parquet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_mistake_is_named_with_its_place(write, name):
    contents, *fragments = REFUSED[name]
    message = refusal(write(name, contents))
    assert [each for each in (name, *fragments) if each not in message] == [], message


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["positive", "POSITIVE", " positive", "positive.", "not  so", "Not\u00a0so"], ["not so", "positive"]),
        (["café", unicodedata.normalize("NFD", "café"), "tea", "tea"], ["café", "tea"]),
        ([10, "10.0", 2, "2.000e+00", -3, 1, "1,0"], ["-3", "1", "2", "10"]),
        ([True, "true", "true", "TRUE", 1, False, "false"], ["false", "true"]),
        (["none", "NA", "EU"], ["EU", "NA", "none"]),
        ([-1, 0, 1], ["-1", "0", "1"]),
    ],
)
def test_spellings_of_a_label_are_one_class(write, labels, classes):
    rows = labelled(*labels * 3)
    for file in (write("a.csv", table(rows)), write("a.jsonl", json_lines(rows))):
        assert (splits(file).classes, len(rows_of(file))) == (classes, len(rows))


def test_keys_name_the_columns_and_settle_a_doubtful_label(write):
    file = write("a.csv", table([*ROWS, ("x", "NA"), ("y", "n/a")], ("Review", "Mood")))
    columns = {"text_column": "review", "label_column": "mood"}
    found = splits(file, **columns, unlabelled="-1, na")
    assert found.classes == ["bad", "good"]
    assert "2 rows without a label are left out, from line 22 of 'a.csv'." in found.notes
    assert splits(file, **columns, unlabelled="").classes == ["bad", "good", "NA"]


def test_parquet_gives_the_names_of_a_class_label(tmp_path):
    features = {"info": {"features": {"label": {"names": ["good", "bad"], "_type": "ClassLabel"}}}}
    rows = [*((text, int(label == "bad")) for text, label in AWKWARD), ("unknown", -1)]
    data = pyarrow.Table.from_pylist(objects(rows), metadata={"huggingface": json.dumps(features)})
    pyarrow.parquet.write_table(data, tmp_path / "a.parquet", row_group_size=7)
    assert rows_of(tmp_path) == sorted(AWKWARD)
    assert "A row without a label is left out: row 24 of 'a.parquet'." in splits(tmp_path).notes


def test_the_split_is_stratified_and_seeded_and_keeps_equal_texts_together(write):
    rows = [*labelled(*["a"] * 160, *["b"] * 39, "c")]
    rows += [(text.upper() + " ", label) for text, label in rows]
    found = splits(write("a.csv", table(rows)))
    assert Counter(text.key for text in found.validation) == {"a": 32, "b": 8}
    assert not {text.text.lower().strip() for text in found.train} & {text.text for text in found.validation}
    assert found.notes[0] == "Texts to train on, by class: 'a' 288, 'b' 70, 'c' 2."

    random.Random(0).shuffle(rows)
    shuffled = write("b.jsonl", json_lines(rows))
    assert pairs(splits(shuffled).validation) == pairs(found.validation) != pairs(splits(shuffled, seed=1).validation)
    assert len(splits(shuffled, validation=0.25).validation) == 100


def test_the_training_data_may_also_validate(write):
    file = write("a.csv", table())
    found = splits(file, validation=str(file))
    assert pairs(found.train) == pairs(found.validation) == sorted(ROWS)
    assert "the scores are those of the training data" in found.notes[-1]


def test_a_folder_has_its_own_splits_and_shards(write, tmp_path):
    write("data/Train-00000-of-00002.csv", table(ROWS[:8]))
    write("data/train/more.jsonl", json_lines(ROWS[8:16]))
    for name in ("data/._train.csv", "__MACOSX/train.csv", "dataset_info.json", "README.md", "sample_submission.csv"):
        write(name, b"\xff")
    for name in ("run/prepared/model.pt2", "run/train.jsonl"):
        write(name, b"\xff")
    (tmp_path / "data/loop").symlink_to(tmp_path)

    write("data/test.csv", table([[text] for text, _ in ROWS[16:]], ["text"]))
    assert (splits(tmp_path).usual_share, rows_of(tmp_path)) == (0.1, sorted(ROWS[:16]))
    write("data/test.csv", table([(text, -1) for text, _ in ROWS[16:]]))
    assert (splits(tmp_path).usual_share, rows_of(tmp_path)) == (0.1, sorted(ROWS[:16]))
    write("data/test.csv", table(ROWS[16:]))
    assert pairs(splits(tmp_path).validation) == sorted(ROWS[16:])
    assert rows_of(tmp_path, validation=0.5) == sorted(ROWS[:16])
    assert splits(tmp_path, validation=0.5).usual_share is None
    assert splits(tmp_path / "data/train", validation=0.5).usual_share == 0.1

    write("data/dev.tsv", table([ROWS[0], ("new", "GOOD")], delimiter="\t"))
    found = splits(tmp_path)
    assert (found.usual_share, pairs(found.validation)) == (None, [("new", "good"), ROWS[0]])
    assert "1 of the 2 validation texts are also trained on, which flatters the scores." in found.notes
    assert "Not used: 'test.csv', 'sample_submission.csv'." in found.notes

    other = write("other.csv", table([("a", "good"), ("b", 7)]))
    assert f"line 3 of '{other}' has the label '7', which no text to train on has" in refusal(
        tmp_path, validation=str(other)
    )
    write("data/train/more.csv", table(ROWS[8:16]))
    assert "one table in two forms" in refusal(tmp_path)


def test_predict_takes_tables_lines_and_texts_but_no_mistyped_file(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a.csv", 'Text\none, two\n"three\nfour"\n')
    write("new/b.txt", '\ufeff"five\r\n\r\nsix, seven')
    write("c.jsonl", json_lines([("", "unknown")]))
    literal = ["Great.", "", "10/10", "see example.com", "good and/or bad", "x" * 5000]
    texts = read_to_predict(TextTables({}), ["a.csv", "new/b.txt", "c.jsonl", *literal], ["bad", "good"])
    assert [text.text for text in texts] == ["one, two", "three\nfour", '"five', "six, seven", "", *literal]
    for mistyped in ("b.csv", "a.cvs", "my texts.txt", "nwe/", "new/my b", "*.jsonl"):
        with pytest.raises(JobError, match="there is no file"):
            read_to_predict(TextTables({}), [mistyped], [])


def peak_memory(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "form"), [("a.csv", table), ("a.jsonl", json_lines)])
def test_rows_are_read_without_holding_the_table(write, name, form):
    file = write(name, form([("word " * 1000, "a")] * 400))
    assert peak_memory(lambda: sum(1 for _ in tables.read(file, Columns(["text"])))) < file.stat().st_size / 10


def test_ten_times_the_rows_and_classes_take_about_ten_times_the_memory_and_no_more_notes(write):
    small, large = (write(f"{count}.csv", table(labelled(*list(range(count)) * 4))) for count in (100, 1000))
    assert peak_memory(lambda: splits(large)) < 13 * peak_memory(lambda: splits(small))  # Dictionaries grow in steps.
    assert len("".join(splits(large).notes)) < 500
