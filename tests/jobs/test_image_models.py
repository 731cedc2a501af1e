"""Models from timm, transformers and the user's code, against what their own libraries make of the results."""

import json
import re
import shutil

import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import lockstep_export
from lockstep_jobs import image_models, image_timm, image_transformers
from lockstep_jobs.errors import JobError
from lockstep_jobs.image_preprocessing import ImageModel, Preprocessing
from picture_files import command, new_picture, predict, refusal, train, write_tree

pytestmark = pytest.mark.timeout(300)

CLASSES = ["blue", "green", "red"]
SIDE = 32


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Of many shapes. Each class's validation has one picture that is turned, and one that is partly transparent."""
    root = tmp_path_factory.mktemp("pictures")
    for label, name in enumerate(CLASSES):
        tint = [100 * (channel == 2 - label) for channel in range(3)]
        for split in ("train", "val"):
            sizes = [(41 + 7 * label, 62), (75, 40 + label), (21, 24), (50, 50)]
            write_tree(
                root / split / name, {f"{n}.jpg": new_picture("JPEG", *size, tint) for n, size in enumerate(sizes)}
            )
        picture, exif = Image.open(root / "val" / name / "0.jpg"), Image.Exif()
        exif[0x112] = 6
        picture.save(root / "val" / name / "turned.jpg", exif=exif)
        picture.putalpha(Image.linear_gradient("L").resize(picture.size))
        picture.save(root / "val" / name / "clear.png")
    return root


def assert_readme_gives_our_scores(out, summary, data):
    folder = out / "model"
    assert all(bytes(out.parent) not in file.read_bytes() for file in folder.iterdir())
    (code,) = re.findall("```python\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)
    losses = []
    for row in predict(out, data / "val"):
        names = {}
        exec(code.replace("path/to/this/folder", str(folder)).replace("picture.jpg", row["input"]), names)
        assert names["classes"] == summary["classes"] == CLASSES
        assert names["scores"][CLASSES.index(row["prediction"])] == pytest.approx(float(row["score"]), abs=2e-3)
        losses.append(-names["scores"][CLASSES.index(row["input"].split("/")[-2])].log())
    assert torch.stack(losses).mean() == pytest.approx(summary["validation_loss"], abs=2e-3)


def save_timm(folder, name, labels, **arguments):
    own = {"mean": (0.2, 0.5, 0.7), "std": (0.5, 0.3, 0.4), "crop_pct": 0.8, "test_input_size": (3, 96, 96)}
    model = timm.create_model(name, num_classes=len(labels), pretrained_cfg_overlay=own, **arguments)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    timm.models.save_for_hf(model, folder, {"label_names": labels}, safe_serialization=True)
    return model


def test_timm_scores_what_we_reported_at_another_size(data, tmp_path):
    save_timm(tmp_path / "source", "test_resnet", ["a", "b"])
    keys = {"model": tmp_path / "source", "data": data, "image_size": SIDE, "epochs": 8, "lr": 0.01}
    assert_readme_gives_our_scores(tmp_path / "out", train(tmp_path / "out", **keys), data)
    result = timm.create_model(f"local-dir:{tmp_path}/out/model")
    for use_test_size in (False, True):
        config = timm.data.resolve_data_config(model=result, use_test_size=use_test_size)
        assert (config["input_size"], config["crop_pct"], config["mean"]) == ((3, SIDE, SIDE), 0.8, [0.2, 0.5, 0.7])


def test_a_rate_of_0_trains_only_the_head_and_small_exact_pieces_freeze_batch_norms(data, tmp_path):
    before = save_timm(tmp_path / "source", "test_resnet", CLASSES).state_dict()
    train(tmp_path / "out", model=tmp_path / "source", data=data, image_size=SIDE, epochs=2, lr=0, exact=2)
    after = load_file(tmp_path / "out/model/model.safetensors")
    assert {name for name in before if not before[name].equal(after[name])} == {"fc.weight", "fc.bias"}


def test_transformers_scores_what_we_reported(data, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=SIDE, patch_size=8, **sizes)
    transformers.ViTModel(config).save_pretrained(tmp_path / "source")
    transformers.ViTImageProcessor(size={"height": SIDE, "width": SIDE}).save_pretrained(tmp_path / "source")
    summary = train(tmp_path / "out", model=tmp_path / "source", data=data, epochs=20, lr=0.01)
    assert summary["validation_accuracy"] > 0.6
    assert_readme_gives_our_scores(tmp_path / "out", summary, data)

    request = {"model": str(tmp_path / "source"), "classes": CLASSES}
    with pytest.raises(JobError, match="fails on pictures of 48 x 48"):
        image_models.export(request | {"image_size": 48}, tmp_path)
    with pytest.raises(JobError, match="comes with its own"):
        image_models.export(request | {"mean": "0.5"}, tmp_path)


@pytest.mark.parametrize("labels", [["red", "blue", "green"], ["a", "b", "c"]])
def test_both_heads_of_a_distilled_model_are_kept_only_for_the_same_classes(labels, tmp_path):
    sizes = {"depth": 1, "embed_dim": 12, "img_size": SIDE}
    before = save_timm(tmp_path, "deit_tiny_distilled_patch16_224", labels, **sizes).state_dict()
    model = image_timm.load(f"local-dir:{tmp_path}", sizes, CLASSES, None, tmp_path / "model")
    assert model.head == ["head.weight", "head.bias", "head_dist.weight", "head_dist.bias"]
    for name, weight in model.module.state_dict().items():
        if name not in model.head:
            assert weight.equal(before[name])
        elif "red" in labels:
            assert weight.equal(before[name][[1, 2, 0]])
        else:
            assert not torch.isin(weight, before[name]).any()


def test_the_rates_follow_the_models_structure():
    def rates(name):
        model = ImageModel(timm.create_model(name), Preprocessing(3, (1, 1), (1, 1)), (1, 1), head=["head"])
        return image_models._rates_for(model)

    assert rates("test_vit") == rates("test_convnext")
    assert rates("test_resnet") == rates("test_efficientnet")
    assert rates("test_vit")["lr"] * 10 < rates("test_resnet")["lr"] < rates("test_vit")["head_lr"]


@pytest.fixture(scope="module")
def probe(data, tmp_path_factory):
    """A finished run whose model answers to every pixel, and that model."""
    folder = tmp_path_factory.mktemp("probe")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(SIDE), torch.nn.Flatten(), torch.nn.Linear(3 * SIDE**2, 3))
    lockstep_export.export(model, torch.randn(2, 3, SIDE, SIDE), folder / "probe.pt2", dynamic=[2, 3], check=False)
    train(folder / "out", model=folder / "probe.pt2", data=data, max_steps=1, lr=1e-9)
    return folder / "out", model


def of_timm(**settings):
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, SIDE, SIDE)} | settings)
    steps = image_timm.describe(model.pretrained_cfg, 3, None)
    return steps, timm.data.create_transform(**timm.data.resolve_data_config(model=model))


def of_transformers(name, **settings):
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    steps = image_transformers.describe(processor, 3)
    return steps, lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0]


SHORTER, SQUARE = {"shortest_edge": SIDE}, {"height": SIDE, "width": SIDE}
PREPROCESSINGS = {
    "timm": lambda: of_timm(crop_pct=0.9, interpolation="bicubic"),
    "timm, squashed": lambda: of_timm(crop_pct=0.9, crop_mode="squash", interpolation="bilinear"),
    "timm, wide": lambda: of_timm(crop_pct=0.9, input_size=(3, SIDE, 2 * SIDE)),
    "ConvNext": lambda: of_transformers("ConvNext", size=SHORTER, crop_pct=0.9),
    "Bit": lambda: of_transformers("Bit", size={"shortest_edge": 39}, crop_size=SQUARE),
    "MobileViT": lambda: of_transformers("MobileViT", size={"shortest_edge": 39}, crop_size=SQUARE),
    "EfficientNet": lambda: of_transformers("EfficientNet", size=SQUARE, rescale_offset=True, resample=0),
}


@pytest.mark.parametrize("name", PREPROCESSINGS)
def test_pictures_are_preprocessed_as_by_the_library(probe, name, tmp_path):
    steps, transform = PREPROCESSINGS[name]()
    out = shutil.copytree(probe[0], tmp_path / "out")
    record = json.loads((out / "prepared/prepared.json").read_text())
    record["facts"]["preprocessing"] = vars(steps)
    (out / "prepared/prepared.json").write_text(json.dumps(record))
    files = [tmp_path / f"{number}.png" for number in range(12)]
    for number, file in enumerate(files):
        noise = torch.randint(256, (30 + 5 * number, 70 - 3 * number, 3), dtype=torch.uint8)
        Image.fromarray(noise.numpy()).save(file)
    theirs = probe[1](torch.stack([transform(Image.open(file)) for file in files])).softmax(1).amax(1)
    assert [float(row["score"]) for row in predict(out, *files)] == pytest.approx(theirs.tolist(), abs=3e-3)


def test_a_preprocessing_that_we_cannot_follow_is_refused():
    with pytest.raises(JobError, match="crop_mode 'border'"):
        of_timm(crop_mode="border")
    with pytest.raises(JobError, match="'lanczos'"):
        of_timm(interpolation="lanczos")
    with pytest.raises(JobError, match="cannot do what the model's ViTImageProcessor does"):
        of_transformers("ViT", size=SHORTER)


def test_a_function_gets_the_number_of_classes_and_may_take_grey_pictures(data, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\ndef build(num_classes): return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes))\n"
    )
    keys = {"model": f"{tmp_path}/net.py:build", "data": data, "image_size": 8, "max_steps": 1, "mean": 0.25}
    train(tmp_path / "out", **keys)
    steps = json.loads((tmp_path / "out/model/preprocessing.json").read_text())
    assert (steps["channels"], steps["size"], steps["mean"], steps["classes"]) == (1, [8, 8], [0.25], CLASSES)
    assert load_file(tmp_path / "out/model/model.safetensors")["1.weight"].shape == (3, 64)


def test_a_mean_for_bytes_is_refused(probe, data, tmp_path):
    keys = {"model": probe[0].parent / "probe.pt2", "data": data, "mean": "123,117,104"}
    assert "for pixels from 0 to 1" in refusal(command("prepare", tmp_path, **keys))
