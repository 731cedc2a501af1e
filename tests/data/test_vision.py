"""Transforms and folders, against torchvision and timm."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import datasets
from torchvision.transforms import InterpolationMode, v2

import real_models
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
