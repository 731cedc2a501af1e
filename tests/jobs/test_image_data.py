"""Pictures as people keep them, with a model that is already exported."""

import io
import json
import os
import resource
import shutil
import signal
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import jobs
import lockstep_export
from picture_files import command, evaluate, new_picture, predict, prepare, refusal, train, write_tar, write_tree
from report_page import Page

pytestmark = pytest.mark.timeout(200)

PETS = {"cat": 10, "dog": 10}
FEW = {"cat": 2, "dog": 1}


def under(folder, entries):
    return {f"{folder}/{name}": contents for name, contents in entries.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """For two classes."""
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.Flatten()]
    path = tmp_path_factory.mktemp("model") / "model.pt2"
    network = torch.nn.Sequential(*layers, torch.nn.Linear(4 * 10 * 10, 2))
    lockstep_export.export(network, torch.randn(2, 3, 12, 12), path, check=False)
    return path


@pytest.fixture
def prepared(model, tmp_path):
    return lambda entries, out="out", **keys: prepare(
        tmp_path / out, model=model, data=write_tree(tmp_path / "photos", entries), **keys
    )


@pytest.fixture
def refused(model, tmp_path):
    def output(entries, **keys):
        keys = {"model": model, "data": write_tree(tmp_path / "photos", entries)} | keys
        return refusal(command("prepare", tmp_path / "out", **keys))

    return output


LITTER = {"__MACOSX/photos/cat/._0.png": b"x", "README.md": b"x", "cover.png": new_picture(), "photos/.git": 2}

# Each has 10 cats and 10 dogs, of which a tenth is held out unless 3 others are there for that.
LAYOUTS = {
    "train and test": (under("train", PETS) | under("test", FEW), "test/", "come from 'photos/test'"),
    "all three": (under("Train", PETS) | under("Val", FEW) | under("Test", PETS), "Val/", "Not used: 'photos/Test'"),
    "twice wrapped": (
        under("seg_train/seg_train", PETS) | under("seg_test/seg_test", FEW) | {"seg_pred/seg_pred": 4},
        "seg_test/",
        "Not used: 'photos/seg_pred'",
    ),
    "train alone": (under("training_set", PETS), None, "come from 'photos/training_set'"),
    "a flat test": (under("train", PETS) | {"test": 5}, None, "Not used: 'photos/test'"),
    "an unlabelled test": (under("train", PETS) | {"test/unknown": 5}, None, "Not used: 'photos/test'"),
    "unzipped": (under("photos", PETS | {"bird": 0}) | LITTER, None, "no class's folder: 'photos/cover.png'"),
    "subfolders": ({"cat/2023": 5, "cat/2024/may": 5, "dog": 10, "dog/x.svg": b"<svg/>"}, None, "'photos/dog/x.svg'"),
    "spellings": (under("train", PETS) | {"dev/CAT": 2, "dev/dog ": 1}, "dev/", "'cat' 10 + 2, 'dog' 10 + 1"),
    "twins": ({"cat": 10, "dog": 4, "dog ": 6}, None, "'dog ' with 'dog'"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_usual_layout_gives_its_classes_and_splits(prepared, name):
    entries, held_out, note = LAYOUTS[name]
    facts = prepared(entries)
    assert facts["classes"] == ["cat", "dog"]
    assert (len(facts["train"]), len(facts["validation"])) == ((20, 3) if held_out else (18, 2))
    assert all(file.startswith(held_out or "") for file in facts["validation"])
    assert note in facts["notes"]


@pytest.mark.parametrize(
    ("entries", "classes"),
    [
        ({"car": 3, "train": 3}, ["car", "train"]),
        ({"A": 3, "a": 3}, ["A", "a"]),
        ({"train/cafe\u0301": 3, "train/iced_tea": 3, "val/CAF\xc9": 1, "val/Iced Tea": 1}, ["caf\xe9", "iced_tea"]),
    ],
)
def test_classes_keep_their_names(prepared, entries, classes):
    facts = prepared(entries)
    assert facts["classes"] == classes
    assert facts["validation"]


MISTAKES = {
    "one class": ({"train/cat": 5}, "only one class to train on, 'cat'"),
    "no classes": ({"0.png": new_picture()}, "no folders of them"),
    "flat splits": ({"train": 5, "test": 5}, "none for training has a folder for each class"),
    "unknown splits": (under("entrenamiento", FEW) | under("prueba", FEW), "folders of the same names, 'cat', 'dog'"),
    "a split or a class": (under("train", FEW) | {"samples": 3}, "whether 'photos/train' is a split or a class"),
    "a split beside the classes": (FEW | {"Test": 3}, "whether 'photos/Test' is a split or a class"),
    "a new class": (under("train", FEW) | under("val", FEW | {"fox": 1}), "the training data lacks: 'fox'"),
    "not UTF-8": ({"cat": 2, os.fsdecode(b"caf\xe9"): 2}, "is not in UTF-8"),
    "too few": ({"cat": 1, "dog": 1}, "no class with two different pictures"),
    "another head": (FEW | {"fox": 1}, "a score for each of the data's 3 classes"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_layout_that_cannot_work_is_refused_by_its_cause(refused, name):
    assert MISTAKES[name][1] in refused(MISTAKES[name][0])


def test_archives_of_class_folders_are_to_be_unpacked(refused, tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cat/0.png", new_picture())
    assert "Unpack it" in refused({}, data=tmp_path / "photos.zip")
    assert "unpack it" in refused({}, data=write_tar(tmp_path / "photos.tar.gz", {"cat/0.png": new_picture()}))


def test_links_are_followed_and_a_broken_one_is_not_passed_over(prepared, refused, tmp_path):
    write_tree(tmp_path, {"elsewhere": 10, "photos/cat": 10})
    (tmp_path / "photos/dog").symlink_to("../elsewhere")
    (tmp_path / "photos/cat/loop").symlink_to("..")
    assert "'cat' 9 + 1, 'dog' 9 + 1" in prepared({}, out="linked")["notes"]
    (tmp_path / "photos/fox").symlink_to("../gone")
    assert "'photos/fox' is a link to nothing" in refused({})


def test_the_validation_is_a_share_or_another_folder(prepared, refused, tmp_path):
    entries = under("train", {"cat": 20, "dog": 1}) | under("val", FEW)
    shares = [prepared(entries, out=f"{seed}", validation=0.25, seed=seed) for seed in (0, 1)]
    assert all("'cat' 15 + 5, 'dog' 1 + 0" in facts["notes"] for facts in shares)
    assert shares[0]["validation"] != shares[1]["validation"]
    assert prepared({}, out="named", validation=write_tree(tmp_path / "other", {"dog": 1}))["validation"] == [
        "dog/0.png"
    ]
    same = prepared({}, out="same", validation=tmp_path / "photos/train")
    assert "The scores are those of the training data" in same["notes"]
    inner = write_tree(tmp_path / "mixed", FEW | under("cat/held", FEW)) / "cat/held"
    assert "among the pictures to train on" in refused({}, data=tmp_path / "mixed", validation=inner)


def test_copies_stay_on_one_side_of_our_split_and_are_told_of_in_the_users(prepared):
    originals = {f"{name}/{number}": new_picture() for name in PETS for number in range(10)}
    entries = {f"train/{name}-{copy}.png": picture for name, picture in originals.items() for copy in range(3)}
    facts = prepared(entries, validation=0.5)
    trained, scored = ({name.split("-")[0] for name in facts[split]} for split in ("train", "validation"))
    assert (len(trained), len(scored), trained & scored) == (10, 10, set())

    more = {"val/cat/x.png": originals["cat/0"], "val/dog": 1, "train/dog/y.png": originals["cat/1"]}
    notes = prepared(more, out="own")["notes"]
    assert "a copy of 1 of the validation's 2 pictures: 'val/cat/x.png' as 'train/cat/0-0.png'" in notes
    assert "two classes, for 1 picture: 'train/dog/y.png' as 'train/cat/1-0.png'" in notes


def test_all_damaged_pictures_are_named_at_once_and_can_be_skipped(prepared, refused):
    jpeg = new_picture("JPEG", 200, 200)
    damaged = {
        "cat/empty.jpg": b"",
        "cat/half.jpg": jpeg[: len(jpeg) // 2],
        "cat/gap.jpg": jpeg[: len(jpeg) // 2] + jpeg[-100:],
        "dog/half.png": new_picture()[:200],
        "dog/old.bmp": new_picture("BMP"),
        "dog/strip.png": new_picture("PNG", 1, 2000),
        "ghost/moving.gif": new_picture("GIF"),
    }
    output = refused(PETS | damaged | {os.fsdecode(b"cat/\xff.jpg"): b"text"})
    assert all(name in output for name in [*damaged, "8 pictures cannot be read", "skip_damaged=true"])
    facts = prepared({}, skip_damaged="true")
    assert (facts["classes"], len(facts["train"] + facts["validation"])) == (["cat", "dog"], 20)
    assert "Skipped 8 pictures" in facts["notes"]


def test_shards_train_to_the_same_bits_as_folders_on_any_ranks_and_from_another_place(model, tmp_path):
    splits = {"train": [new_picture("JPEG") for _ in range(24)], "val": [new_picture("JPEG") for _ in range(6)]}
    for split, pictures in splits.items():
        for label, name in enumerate(PETS):
            files, own = {}, {f"{'long' * 30}{number:02}": picture for number, picture in enumerate(pictures[label::2])}
            for key, picture in own.items():
                files |= {f"{key}.cls": b"%d" % label, f"{key}.jpg": picture}
            write_tar(tmp_path / f"shards/{split}-{label}.tar{'.gz' * label}", files)
            write_tree(tmp_path / "folders" / split / name, {f"{key}.jpg": picture for key, picture in own.items()})
    (tmp_path / "shards/classes.txt").write_bytes(b"\xef\xbb\xbfcat\r\ndog\r\n")

    keys = {"model": model, "epochs": 2, "batch_size": 8, "exact": 2, "augment.flip": "true", "augment.color": 0.2}
    expected = train(tmp_path / "a", data=tmp_path / "folders", **keys)
    prepare(tmp_path / "first", data=tmp_path / "shards", **keys)
    assert (tmp_path / "first/prepared/unpacked-pictures").stat().st_size == sum(
        len(picture) for pictures in splits.values() for picture in pictures[1::2]
    )
    shutil.move(tmp_path / "first", tmp_path / "b")
    moved = shutil.move(tmp_path / "shards", tmp_path / "moved")
    assert train(tmp_path / "b", data=moved, ranks=2, **keys)["classes"] == ["cat", "dog"]
    assert len({(tmp_path / out / "model/model.safetensors").read_bytes() for out in "ab"}) == 1
    for data in (moved / "val-{0..1}.tar*", tmp_path / "folders"):
        assert evaluate(tmp_path / "b", data)["validation_loss"] == pytest.approx(expected["validation_loss"], 1e-5)


def test_killed_and_run_again_it_ends_with_the_same_bits_and_needs_no_python(model, tmp_path):
    keys = {"model": model, "data": write_tree(tmp_path / "photos", PETS), "batch_size": 4, "max_steps": 300}
    train(tmp_path / "whole", **keys)
    words, no_python = command("train", tmp_path / "killed", checkpoint_every=7, **keys), {"LOCKSTEP_PYTHON": "false"}
    with jobs.Job(words, no_python) as job:
        jobs.wait_until(lambda: list(tmp_path.glob("killed/checkpoints/checkpoint-*")), lambda: job.output)
        job.process.send_signal(signal.SIGKILL)
    assert "Resuming" in jobs.succeed(words, no_python).output
    assert len({(tmp_path / out / "model/model.safetensors").read_bytes() for out in ("whole", "killed")}) == 1


def test_imagenets_21843_classes_need_no_table_of_all_their_pairs(tmp_path):
    classes, picture = 21843, new_picture()
    entries = {f"train/n{label}/0.png": picture + b"%d" % label for label in range(classes)} | {
        "val/n7": 1,
        "val/n8": 1,
    }
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, classes))
    lockstep_export.export(network, torch.randn(2, 3, 2, 2), tmp_path / "model.pt2", check=False)
    keys = {"model": tmp_path / "model.pt2", "data": write_tree(tmp_path / "photos", entries), "max_steps": 2}
    job = jobs.succeed(
        command("train", tmp_path / "out", device="cpu", **keys),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30)),
    )
    assert len(json.loads((tmp_path / "out/summary.json").read_text())["classes"]) == classes
    assert len(job.output) < 5000


def arrow(points_left, generator):
    pixels = generator.integers(0, 40, (24, 24), np.uint8)
    pixels[10:14, 3:21] = pixels[4:20, 4:9] = 255
    file = io.BytesIO()
    Image.fromarray(pixels if points_left else pixels[:, ::-1]).save(file, "PNG")
    return file.getvalue()


def test_left_and_right_are_learnt_and_new_pictures_are_predicted_in_order(model, tmp_path):
    left, right, generator = '<b>&"left', "right", np.random.default_rng(0)
    entries = {f"train/{name}/{n}.png": arrow(name == left, generator) for name in (left, right) for n in range(16)}
    entries |= {f"val/{name}/{n}.png": arrow(name == left, generator) for name in (left, right) for n in range(5)}
    data = write_tree(tmp_path / "arrows", entries | {"val/right/wrong.png": arrow(True, generator)})
    assert train(tmp_path / "out", model=model, data=data, epochs=25)["validation_accuracy"] == pytest.approx(10 / 11)
    page = Page(tmp_path / "out/report.html")
    assert left in page.text
    assert "arrows/val/right/wrong.png" in page.text
    assert [Image.open(io.BytesIO(picture)).size for picture in page.pictures] == [(24, 24)]

    rows = predict(tmp_path / "out", data / "val/right/3.png", data / "val" / left)
    expected = [(data / "val/right/3.png", right), *((data / "val" / left / f"{n}.png", left) for n in range(5))]
    assert [(row["input"], row["prediction"]) for row in rows] == [(str(file), name) for file, name in expected]
    assert "cannot be read" in refusal(["lockstep", "predict", tmp_path / "out", tmp_path / "out/summary.json"])
