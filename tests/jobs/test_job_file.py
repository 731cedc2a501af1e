"""Job files and words, as people write them."""

import os

import pytest
import yaml

from jobs import run, succeed

HEAD = "task: supervised\nmodel: m.pt2\ndata: d\n"
BOMB = "a: &a [x, x, x]\n" + "".join(
    f"{b}: &{b} [*{a}, *{a}, *{a}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.fixture
def project(tmp_path, small_model, regression_data):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "m.pt2").symlink_to(small_model)
    (folder / "d").symlink_to(regression_data)
    return folder


def filled(out):
    return yaml.safe_load((out / "job.yaml").read_text())


def assert_refused(folder, words, *fragments):
    job = run(["lockstep", "train", *words], cwd=folder)
    assert job.status == 2, job.output
    assert job.output.count("\n") == 1, job.output
    for fragment in fragments:
        assert fragment in job.output
    assert not (folder / "runs").exists()


def test_an_untidy_file_gives_its_values_and_later_words_override_it(project):
    lines = [
        "\ufeff---",
        "task:\tsupervised  # A comment.",
        "\t# Another.",
        "model: ./m.pt2",
        "data: ~/d/",
        "lr: &rate 1e-5",
        "weight_decay: *rate",
        "max_steps: 1e3",
        "checkpoint_every: 1_000",
        "seed: '010'",
        "exact: Yes",
        "recompute: off",
        "validation: .25",
        "log: [csv, jsonl]",
        "batch_size: 16",
        "out: elsewhere",
    ]
    (project / "job.yaml").write_text("\r\n".join(lines) + "\r\n---\r\n")
    out = "a=b: #c d"
    succeed(
        ["lockstep", "prepare", "project/job.yaml", "batch_size=24", f"out={out}"],
        {"HOME": project},
        cwd=project.parent,
    )

    job = filled(project.parent / out)
    expected = {
        "model": "../project/m.pt2",
        "data": str(project / "d"),
        "out": ".",
        "lr": 1e-5,
        "weight_decay": 1e-5,
        "max_steps": 1000,
        "checkpoint_every": 1000,
        "seed": 10,
        "exact": 8,
        "recompute": False,
        "validation": 0.25,
        "log": "csv,jsonl",
        "batch_size": 24,
        "ranks": "auto",
        "loss": "mse",
    }
    assert {key: job[key] for key in expected} == expected
    assert "epochs" not in job


def test_without_out_the_run_is_named_after_its_data_and_its_paths_hold_behind_a_link(project, tmp_path):
    (tmp_path / "large/disk").mkdir(parents=True)
    (project / "runs").symlink_to(tmp_path / "large/disk")
    succeed(["lockstep", "prepare", "task=supervised", "model=m.pt2", "data=d/"], cwd=project)
    assert os.path.samefile(project / "runs/d" / filled(project / "runs/d")["data"], project / "d")
    again = succeed(["lockstep", "prepare", "runs/d/job.yaml"], cwd=project)
    assert "Preparing" not in again.output
    assert "not here" not in again.output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epohcs: 3", "line 4 of 'job.yaml': there is no key 'epohcs'. The nearest is 'epochs'"),
        ("learning_rate: 3", "The nearest is 'lr'"),
        ("augment:\n  flip: true", "line 5 of 'job.yaml': there is no key 'augment.flip'. It belongs to task=image-"),
        ("lr: 1\nlr: 2", "line 5 of 'job.yaml': 'lr' is already on line 4"),
        ("augment.flip: on\naugment: {flip: off}", "'augment.flip' is already on line 4"),
        ("lr: .nan", "lr=.nan (line 4 of 'job.yaml'): it must be a number from 0 up"),
        ("epochs: 2.5", "epochs=2.5 (line 4 of 'job.yaml'): it must be a whole number from 1 up"),
        ("lr:\nepochs: 1", "lr= (line 4 of 'job.yaml'): it has no value"),
        ("lr: [1, 2]", "a single value, not a list"),
        ("precision: half", "one of fp32, bf16, fp16"),
        ("log: [csv, tensorbord]", "(line 4 of 'job.yaml'): there is no tracker 'tensorbord'"),
        ("validation: 20%", "a share must be above 0 and below 1"),
        ("augment:\n\tflip: on", "line 5 of 'job.yaml': it is indented with a tab"),
        ("lr:\u00a03", "line 4 of 'job.yaml': it has a no-break space"),
        ('out: "runs/a\nlr: 3', "a quote or a bracket that stays open"),
        ("---\nlr: 3", "line 5 of 'job.yaml': a second document"),
        pytest.param(BOMB, "line 5 of 'job.yaml', at 'b': an alias may stand only for a single value", id="bomb"),
        pytest.param("#" * 70000, "past the limit of 65536", id="large"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_its_line(project, text, message):
    (project / "job.yaml").write_text(HEAD + text + "\n")
    assert_refused(project, ["job.yaml"], message)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--batch-size", "8"], "Keys have no dashes: write batch_size=VALUE"),
        (["lr", "=", "3"], "'lr' is not of the form KEY=VALUE"),
        (["lr=nan"], "lr=nan (the command line): it must be a number"),
        (["ranks=5000"], "it must be auto or a whole number from 1 to 4096"),
        (["task=translation"], "one of image-classification, text-classification, language-model, supervised"),
        (
            ["task=image-classification", "augment.crop=2"],
            "augment.crop=2 (the command line): it must be a number from",
        ),
        (["data=shard-0.tar", "data=shard-1.tar"], "put a pattern in quotes"),
        (["data=\x1b[2Jphotos"], "\\x1b[2Jphotos (the command line): there is no such file or folder"),
    ],
)
def test_a_mistake_in_the_words_is_named(project, words, message):
    (project / "job.yaml").write_text(HEAD)
    assert_refused(project, ["job.yaml", *words], message)


def test_what_is_no_job_is_named(project):
    assert_refused(project, ["task=supervised", "model=m.pt2"], "the job needs data=")
    assert_refused(project, ["jbo.yaml"], "there is no job file 'jbo.yaml'")
    (project / "job.yaml").write_text(HEAD, encoding="utf-16")
    assert_refused(project, ["job.yaml"], "not text in UTF-8")


def test_help_lists_the_keys_of_the_task():
    output = succeed(["lockstep", "train", "task=text-classification", "--help"]).output
    assert "  lr " in output
    assert "  max_length " in output
    assert "augment" not in output
