"""Transforms, folders and finetune_images, against torchvision and timm. VISION_PYTHON runs it."""

import csv
import json
import signal

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision import datasets
from torchvision.transforms import InterpolationMode, v2

import lockstep_export
import real_models
from exact import layouts, name_of_layout, outcome
from jobs import Job, assert_one_error, launch, run, succeed, wait_until
from readers import Reader, RefusedError, largest_difference, scene

pytestmark = pytest.mark.timeout(400)

PIXELS = torch.from_numpy(scene(61, 90)).permute(2, 0, 1)
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MODES = [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, InterpolationMode.NEAREST]
SAME = [1, 1]


@pytest.fixture(scope="module")
def ask():
    with Reader() as reader:
        yield reader


@pytest.fixture(scope="module")
def transformed(ask, tmp_path_factory):
    path = tmp_path_factory.mktemp("picture") / "picture.png"
    Image.fromarray(PIXELS.permute(1, 2, 0).numpy()).save(path)
    return lambda *transforms, **options: ask(image=path, transforms=transforms, **options)


CASES = [
    *((["resize", side, mode], v2.Resize(side, MODES[mode])) for side in (23, 100) for mode in range(2)),
    *(
        (["resize", side, 2], v2.Compose([v2.ToPILImage(), v2.Resize(side, MODES[2]), v2.ToImage()]))
        for side in (23, 100)
    ),
    (["resize_to", 70, 20, 0], v2.Resize((70, 20))),
    *((["center_crop", *size], v2.CenterCrop(size)) for size in ((20, 21), (22, 23), (64, 30), (66, 93))),
    (["horizontal_flip", 1], v2.RandomHorizontalFlip(1)),
    (["vertical_flip", 1], v2.RandomVerticalFlip(1)),
    (["horizontal_flip", 0], v2.Identity()),
    *((["jitter", [by, by], SAME, SAME, [0, 0]], v2.ColorJitter(brightness=(by, by))) for by in (0.6, 1.7)),
    *((["jitter", SAME, [by, by], SAME, [0, 0]], v2.ColorJitter(contrast=(by, by))) for by in (0.3, 1.7)),
    *((["jitter", SAME, SAME, [by, by], [0, 0]], v2.ColorJitter(saturation=(by, by))) for by in (0, 1.7)),
    *((["jitter", SAME, SAME, SAME, [by, by]], v2.ColorJitter(hue=(by, by))) for by in (-0.5, -0.1, 0.3)),
]


@pytest.mark.parametrize(("ours", "theirs"), CASES, ids=[str(case[0]) for case in CASES])
def test_a_transform_agrees_with_torchvisions(transformed, ours, theirs):
    assert largest_difference(transformed(ours), theirs(PIXELS).numpy()) <= 1


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_crops_of_any_size_are_resized_and_flipped_as_by_torchvision(ask, tmp_path, suffix):
    choose = np.random.default_rng(0)
    path = tmp_path / f"noise.{suffix}"
    Image.fromarray(choose.integers(0, 256, (131, 150, 3), np.uint8)).save(path)
    whole = torch.from_numpy(ask(image=path))
    for _ in range(300):
        crop, size = ([int(min(2 ** choose.uniform(0, 8), most)) for most in (131, 150)] for _ in range(2))
        part = v2.CenterCrop(crop)(whole)
        cropping, flipping = ["center_crop", *crop], ["horizontal_flip", 1]
        assert np.array_equal(ask(image=path, transforms=[cropping, flipping]), part.flip(2))
        resized = ask(image=path, transforms=[cropping, ["resize_to", *size, 0], flipping])
        assert largest_difference(resized, v2.Resize(size)(part).flip(2).numpy()) <= 1, (crop, size)


def test_normalisation_and_other_types_agree(transformed):
    floats = v2.ToDtype(torch.float32, scale=True)(PIXELS)
    for kind in ("uint8", "uint16", "float32"):
        assert np.allclose(transformed(["normalize"], type=kind), v2.Normalize(MEAN, DEVIATION)(floats), atol=1e-5)
    expected = v2.functional.resize(floats, 30).flip(2)
    assert np.allclose(transformed(["resize", 30, 0], ["horizontal_flip", 1], type="float32"), expected, atol=1e-5)
    assert np.allclose(transformed(["resize", 30, 0], type="uint16") / 65535, expected.flip(2), atol=1e-4)


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test of each column, at a level of about 0.0001."""
    for one, other in zip(np.sort(ours, 0).T, np.sort(theirs, 0).T, strict=True):
        values = np.concatenate([one, other])
        gap = np.abs(np.searchsorted(one, values, "right") - np.searchsorted(other, values, "right")).max()
        assert gap < 2.23 * (2 * len(one)) ** 0.5


@pytest.mark.parametrize("size", [(375, 500), (20, 900), (900, 20)])
def test_random_resized_crops_are_drawn_as_torchvisions(ask, size):
    torch.manual_seed(0)
    theirs = [v2.RandomResizedCrop.get_params(torch.empty(1, *size), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    assert_same_distribution(ask(crops=3000, height=size[0], width=size[1])["crops"], theirs)


def test_a_random_resized_crop_is_that_crop_resized(ask, transformed):
    (region,) = ask(crops=1, height=61, width=90)["crops"]
    expected = v2.functional.resized_crop(PIXELS, *region, (32, 24)).numpy()
    assert largest_difference(transformed(["random_resized_crop", 32, 24]), expected) <= 1


def test_erasing_and_random_crops_are_drawn_as_torchvisions(transformed):
    def box_of(erased):
        rows, columns = np.nonzero((np.asarray(erased) == np.array([1, 2, 3])[:, None, None]).all(0))
        return rows.min(), columns.min(), np.ptp(rows), np.ptp(columns), len(rows)

    torch.manual_seed(0)
    ours = [box_of(transformed(["erase", [1, 2, 3]], seed=seed)) for seed in range(800)]
    assert_same_distribution(ours, [box_of(v2.RandomErasing(1, value=[1, 2, 3])(PIXELS)) for _ in range(800)])

    crops = {transformed(["random_crop", 62, 90, 1], seed=seed).tobytes() for seed in range(60)}
    assert crops == {v2.RandomCrop((62, 90), padding=1)(PIXELS).numpy().tobytes() for _ in range(60)}
    with pytest.raises(RefusedError, match="Resize it first"):
        transformed(["random_crop", 62, 90, 0])


def test_a_folder_has_torchvisions_classes_and_order(ask, tmp_path):
    for name in (
        "b/x/1.png",
        "b/x-y/1.png",
        "b/x/z/0.png",
        "b/9.JPG",
        "b/10.bmp",
        "B/é.png",
        "B/z.png",
        "a/n.txt",
        "a/1.png",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "linked").symlink_to("b/x")
    ours, theirs = ask(folder=tmp_path), datasets.ImageFolder(tmp_path)
    assert (ours["classes"], list(map(tuple, ours["samples"]))) == (theirs.classes, theirs.samples)


def test_the_benchmarks_resnet_is_timms():
    def operators(model):
        graph = torch.export.export(model, (torch.zeros(2, 3, 32, 32),)).graph
        return sorted(str(node.target) for node in graph.nodes if node.op == "call_function")

    ours, theirs, images = (
        real_models.resnet18(),
        timm.create_model("resnet18", zero_init_last=False),
        torch.randn(2, 3, 64, 64),
    )
    ours.load_state_dict(theirs.state_dict())
    assert ours(images).equal(theirs(images))
    assert operators(ours) == operators(theirs)


CLASSES = {"=blue, dark": (40, 40, 160), "green": (40, 160, 40), "red": (160, 40, 40)}


def write_pictures(folder, count, seed=0):
    for name, tint in CLASSES.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = scene(40 + number, 50, seed=seed + number) // 3 + np.array(tint, np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.{('jpg', 'png', 'webp')[number % 3]}")
    return folder


def small_resnet(classes=3):
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=classes)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    lockstep_export.export(small_resnet(), torch.randn(2, 3, 32, 32), folder / "model.pt2")
    return ["finetune_images", "--model", folder / "model.pt2", "--batch-size", 8]


def summary_in(out):
    return json.loads((out / "summary.json").read_text())


def test_the_example_learns_and_timm_loads_its_best_weights(example, tmp_path):
    write_pictures(tmp_path / "data/train", 16)
    write_pictures(tmp_path / "data/val", 5, seed=100)
    succeed([*launch(2), *example, "--data", tmp_path / "data", "--out", tmp_path, "--epochs", 8, "--lr", 0.01])
    summary, model = summary_in(tmp_path), small_resnet()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))

    steps = v2.Compose(
        [v2.ToImage(), v2.Resize(36), v2.CenterCrop(32), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, DEVIATION)]
    )
    images, labels = next(iter(torch.utils.data.DataLoader(datasets.ImageFolder(tmp_path / "data/val", steps), 15)))
    is_right = model.eval()(images).argmax(1) == labels
    assert summary["validation_accuracy"] == pytest.approx(is_right.double().mean().item())
    assert summary["validation_accuracy"] > 0.9
    with (tmp_path / "classes.csv").open() as table:
        rows = [(row["class"], int(row["samples"]), int(row["correct"])) for row in csv.DictReader(table)]
    assert rows == list(
        zip(["'=blue, dark", "green", "red"], [5] * 3, is_right.view(3, 5).sum(1).tolist(), strict=True)
    )
    assert Image.open(tmp_path / "augmented.png").size == (128, 128)


def test_the_example_gives_the_same_model_on_any_ranks_and_workers(example, tmp_path):
    data = write_pictures(tmp_path / "data", 7)
    (data / "red/3.jpg").write_text("damaged")
    command = [*example, "--data", data, "--epochs", 2, "--freeze-epochs", 2]
    assert_one_error(run([*launch(2), *command, "--out", tmp_path]), "red/3.jpg", "skip_damaged")
    weights = []
    for ranks, workers in ((1, 0), (3, 2)):
        succeed([*launch(ranks), *command, "--skip-damaged", "--workers", workers, "--out", tmp_path])
        assert summary_in(tmp_path)["skipped_files"] == 1
        weights.append(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    changed = {name for name, parameter in small_resnet().named_parameters() if not parameter.equal(weights[0][name])}
    assert changed == {"fc.weight", "fc.bias"}


@pytest.fixture(scope="module")
def exact_resnet(example, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exact")
    command = [*example[:-1], 14, "--data", write_pictures(folder / "data", 12), "--epochs", 2, "--exact", 2]
    return command, outcome(command, folder)


@pytest.mark.parametrize("layout", layouts(2), ids=name_of_layout)
def test_an_exported_resnet_has_the_same_bits_on_any_ranks(exact_resnet, layout, tmp_path):
    assert outcome(exact_resnet[0], tmp_path, layout) == exact_resnet[1]
    assert load_file(tmp_path / "model.safetensors")["bn1.running_mean"].ne(0).all()


def test_the_example_killed_and_resumed_ends_with_the_same_bits(example, tmp_path):
    command = [*launch(2), *example, "--data", write_pictures(tmp_path / "data", 20), "--freeze-epochs", 1]
    command += ["--epochs", 6, "--checkpoint-every", 5, "--resume"]
    succeed([*command, "--out", tmp_path / "whole"])
    with Job([*command, "--out", tmp_path / "killed"]) as job:
        wait_until(lambda: list(tmp_path.glob("killed/checkpoints/checkpoint-*")), "a checkpoint")
        job.process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "killed/model.safetensors").exists()
    assert "Resuming" in succeed([*command, "--out", tmp_path / "killed"]).output
    assert (tmp_path / "killed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_the_example_refuses_a_head_that_is_too_small(example, tmp_path):
    data = write_pictures(tmp_path / "data", 5)
    (data / "more").symlink_to("red")
    assert_one_error(run([*example, "--data", data, "--out", tmp_path]), "has 4 classes")
