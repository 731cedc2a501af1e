"""Pictures, folders and arrays, against Pillow and NumPy."""

import os
import random
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from readers import Reader, RefusedError, as_pillow_shows, largest_difference, scene

RGB, RGBA = Image.fromarray(scene(37, 53)), Image.fromarray(scene(37, 53, 4))
DEEP = scene(37, 53, 2).view("<u2")[..., 0]

FILES = {
    "444.jpg": (RGB, {"subsampling": 0}),
    "422.jpg": (RGB, {"subsampling": 1}),
    "420.jpg": (RGB, {"subsampling": 2, "restart_marker_rows": 1}),
    "progressive.jpg": (RGB, {"progressive": True}),
    "grey.jpg": (RGB.convert("L"), {}),
    "cmyk.jpg": (Image.frombytes("CMYK", RGBA.size, RGBA.tobytes()), {}),
    "really_png.jpg": (RGB, {"format": "PNG"}),
    "really_jpeg.png": (RGB, {"format": "JPEG"}),
    "rgba.png": (RGBA, {}),
    "grey_alpha.png": (RGBA.convert("LA"), {}),
    "bits.png": (RGB.convert("1"), {}),
    "palette.png": (RGB.quantize(9), {}),
    "clear_palette.png": (RGBA.quantize(50), {}),
    "colour_key.png": (
        RGB.quantize(4).convert("RGB"),
        {"transparency": RGB.quantize(4).convert("RGB").getpixel((0, 0))},
    ),
    "deep.png": (Image.fromarray(DEEP), {}),
    "animated.png": (RGB, {"save_all": True, "append_images": [RGB.rotate(90)]}),
    "lossy.webp": (RGB, {}),
    "lossless.webp": (RGBA, {"lossless": True}),
    "lossy_alpha.webp": (RGBA, {}),
    "animated.webp": (RGB, {"save_all": True, "append_images": [RGB.rotate(90)]}),
}


@pytest.fixture(scope="module")
def ask():
    with Reader() as reader:
        yield reader


def save(folder, name, **more):
    picture, options = FILES[name]
    picture.save(folder / name, **options, **more)
    return folder / name


def assert_crops_are_parts_of_the_whole(ask, path):
    whole, choose = ask(image=path), random.Random(0)
    for _ in range(25):
        (top, bottom), (left, right) = (sorted(choose.sample(range(side + 1), 2)) for side in whole.shape[1:])
        part = ask(image=path, transforms=[["crop", top, left, bottom - top, right - left]])
        assert largest_difference(part, whole[:, top:bottom, left:right]) == 0


@pytest.mark.parametrize("name", FILES)
def test_a_picture_is_read_as_pillow_shows_it(ask, tmp_path, name):
    path = save(tmp_path, name)
    assert largest_difference(ask(image=path), as_pillow_shows(path)) <= 1
    assert_crops_are_parts_of_the_whole(ask, path)


@pytest.mark.parametrize("name", ["420.jpg", "rgba.png", "lossy.webp"])
def test_each_orientation_is_turned_upright(ask, tmp_path, name):
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif[0x10F], exif[0x112] = "maker", orientation
        path = save(tmp_path, name, exif=exif)
        assert largest_difference(ask(image=path), as_pillow_shows(path)) <= 1
        assert ask(image=path, upright=False).shape == (3, 37, 53)
        assert_crops_are_parts_of_the_whole(ask, path)


def test_options_give_other_channels_and_depths(ask, tmp_path):
    path, colours = save(tmp_path, "rgba.png"), np.asarray(RGBA).transpose(2, 0, 1)
    assert np.array_equal(ask(image=path, channels=4), colours)
    assert np.array_equal(ask(image=path, channels=2), np.asarray(RGBA.convert("LA")).transpose(2, 0, 1))
    assert np.array_equal(ask(image=path, channels=4, type="uint16"), colours * np.uint16(257))
    assert np.allclose(ask(image=path, background=0), colours[:3] * (colours[3] / 255), atol=0.51)
    for name in ("grey.jpg", "444.jpg"):
        assert np.array_equal(ask(image=save(tmp_path, name), channels=1)[0], Image.open(tmp_path / name).convert("L"))
    assert (ask(image=tmp_path / "444.jpg", channels=4)[3] == 255).all()

    path = save(tmp_path, "deep.png")
    assert np.array_equal(ask(image=path, type="uint16"), np.stack([DEEP] * 3))
    assert np.allclose(ask(image=path, channels=1, type="float32")[0], DEEP / 65535)
    with pytest.raises(RefusedError, match="1 to 4 channels"):
        ask(image=path, channels=5)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_pillow_reads_what_write_png_wrote(ask, tmp_path, channels):
    written = ask(image=save(tmp_path, "rgba.png"), channels=channels, png=tmp_path / "copy.png")
    assert np.array_equal(np.atleast_3d(Image.open(tmp_path / "copy.png")).transpose(2, 0, 1), written)


def test_a_scaled_decoding_is_near_the_full_one(ask, tmp_path):
    Image.fromarray(scene(1001, 1203)).save(tmp_path / "large.jpg")
    for region, side in (([0, 0, 1001, 1203], 100), ([333, 7, 668, 901], 150), ([996, 1198, 5, 5], 1)):
        request = {"image": tmp_path / "large.jpg", "transforms": [["crop", *region], ["resize_to", side, side, 0]]}
        assert largest_difference(ask(**request, decode_scaled=True), ask(**request)) in range(side > 1, 9)


@pytest.mark.parametrize("name", ["420.jpg", "progressive.jpg", "rgba.png", "lossy.webp", "animated.webp"])
def test_a_damaged_file_is_named_whatever_the_crop(ask, tmp_path, name):
    path = save(tmp_path, name)
    whole = path.read_bytes()
    for length in (0, 5, 40, len(whole) * 4 // 5):
        path.write_bytes(whole[:length])
        with pytest.raises(RefusedError, match=f"cannot read the image '{re.escape(str(path))}': it is"):
            ask(image=path, transforms=[["crop", 0, 0, 1, 1]])

    choose, refused = random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        for _ in range(choose.randint(1, 4)):
            damaged[choose.randrange(len(whole))] = choose.randrange(256)
        path.write_bytes(damaged)
        try:
            assert len(ask(image=path, max_pixels=1 << 20)) == 3
        except RefusedError:
            refused += 1
    assert refused > 0


def test_what_follows_or_lacks_at_a_jpegs_end_does_not_matter(ask, tmp_path):
    path = save(tmp_path, "444.jpg")
    expected, whole = ask(image=path), path.read_bytes()
    for contents in (whole[:-2], whole + b"a video"):
        path.write_bytes(contents)
        assert np.array_equal(ask(image=path), expected)


def test_too_many_pixels_and_other_kinds_are_refused(ask, tmp_path):
    path = save(tmp_path, "palette.png")
    contents = path.read_bytes()
    header = contents[12:16] + struct.pack(">II", 900_000, 900_000) + contents[24:29]
    path.write_bytes(contents[:12] + header + struct.pack(">I", zlib.crc32(header)) + contents[33:])
    with pytest.raises(RefusedError, match="900000 x 900000 pixels, past the limit of 134217728"):
        ask(image=path)
    for name in ("420.jpg", "lossy.webp"):
        with pytest.raises(RefusedError, match="53 x 37 pixels, past the limit of 1000"):
            ask(image=save(tmp_path, name), max_pixels=1000)
    RGB.save(tmp_path / "old.bmp")
    with pytest.raises(RefusedError, match=r"old\.bmp.*not JPEG, PNG or WebP"):
        ask(image=tmp_path / "old.bmp")
    with pytest.raises(RefusedError, match=r"absent\.jpg"):
        ask(image=tmp_path / "absent.jpg")


def test_a_mask_is_read_as_its_numbers_and_never_blended(ask, tmp_path):
    labels, path = np.random.default_rng(0).integers(3, size=(45, 60), dtype=np.uint8), tmp_path / "mask.png"
    mask = Image.fromarray(labels)
    for palette, options in ((None, {}), ([0, 0, 0, 128, 0, 0, 0, 128, 0], {"transparency": 0, "bits": 2})):
        if palette:
            mask.putpalette(palette)
        mask.save(path, **options)
        assert np.array_equal(ask(labels=path), labels)
        for kind in ("uint8", "uint16", "float32"):
            steps = [["horizontal_flip", 1], ["resize_to", 16, 25, 0]]
            expected = mask.transpose(Image.FLIP_LEFT_RIGHT).resize((25, 16), Image.NEAREST)
            assert np.array_equal(ask(image=path, mask=True, type=kind, transforms=steps), [expected])

    assert np.array_equal(ask(labels=save(tmp_path, "deep.png")), DEEP)
    for name, fragment in (("deep.png", "16 bits"), ("rgba.png", "one number for each"), ("grey.jpg", "must be a PNG")):
        with pytest.raises(RefusedError, match=fragment):
            ask(image=save(tmp_path, name), mask=True)


def test_nearest_takes_the_pixels_that_pillow_takes(ask, tmp_path):
    path, choose = save(tmp_path, "really_png.jpg"), random.Random(0)
    for _ in range(300):
        rows, columns, height, width = (choose.randint(1, most) for most in (37, 53, 120, 120))
        expected = RGB.crop((0, 0, columns, rows)).resize((width, height), Image.NEAREST)
        found = ask(image=path, transforms=[["crop", 0, 0, rows, columns], ["resize_to", height, width, 2]])
        assert np.array_equal(found.transpose(1, 2, 0), expected)


def test_a_folders_pictures_are_found_under_any_name(ask, tmp_path):
    (tmp_path / "class").mkdir()
    wanted = ["a.JPE", "b", "c.jfif", "d.2024", "e.jpg_large"]
    for name in [*wanted, "a.jpg.bak", "a.jpg~", "a.jpg.part"]:
        RGB.save(tmp_path / "class" / name, "PNG" if name == "b" else "JPEG")
    for name in ("README", "BMW.notes", "a.xml"):
        (tmp_path / "class" / name).write_text("BMW P1 and other cars, as text")
    assert [Path(file).name for file, _ in ask(folder=tmp_path)["samples"]] == wanted


@pytest.mark.parametrize(
    ("name", "kind"), [("z.bmp", "BMP"), ("z.tif", "TIFF"), ("z.gif", "GIF"), ("z.jpg", "BMP"), ("z", "PPM")]
)
def test_a_picture_of_another_kind_is_found_before_training(ask, tmp_path, name, kind):
    (tmp_path / "class").mkdir()
    save(tmp_path / "class", "444.jpg")
    RGB.save(tmp_path / "class" / name, kind)
    with pytest.raises(RefusedError, match=f"class/{name}': it is {kind.replace('PPM', 'Netpbm')}.*skip_damaged"):
        ask(folder=tmp_path)
    assert ask(folder=tmp_path, skip_damaged=True)["size"] == 2


def test_a_folder_that_has_gone_is_not_skipped_as_damaged_pictures(ask, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        save(tmp_path / name, "444.jpg")
    with pytest.raises(RefusedError, match=r"a/444\.jpg.*No such file"):
        ask(folder=tmp_path, skip_damaged=True, then_remove=tmp_path / "a", transform=["center_crop", 2, 2])


def test_a_folders_transform_may_skip_samples(ask, tmp_path):
    (tmp_path / "class").mkdir()
    save(tmp_path / "class", "444.jpg")
    with pytest.raises(RefusedError, match="every sample of the dataset is skipped"):
        ask(folder=tmp_path, transform=["skip"])


def test_a_folder_is_listed_without_litter_or_loops(ask, tmp_path):
    wanted = ["B/z.JPG", "a b/1.png", "a b/10.webp", "a b/deep/2.jpeg", "é/x.jpg"]
    litter = [
        ".git/x.png",
        "__MACOSX/B/._z.JPG",
        "B/._z.JPG",
        "B/Thumbs.db",
        "B/.DS_Store",
        "B/@eaDir/z.jpg",
        "top.png",
    ]
    for name in wanted + litter:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a b/deep/up").symlink_to("..")
    (tmp_path / "a b/root").symlink_to("..")
    samples = [[str(tmp_path / name), label] for name, label in zip(wanted, (0, 1, 1, 1, 2), strict=True)]
    assert ask(folder=tmp_path) == {"classes": ["B", "a b", "é"], "size": 5, "samples": samples}
    assert [label for _, label in ask(folder=tmp_path, classes=["é", "more", "a b", "B"])["samples"]] == [3, 2, 2, 2, 0]

    (tmp_path / "empty").mkdir()
    for request, fragment in (
        ({"folder": tmp_path}, "empty' holds no .jpg"),
        ({"folder": tmp_path, "classes": ["B"]}, "a b' is not one of the 1 classes"),
        ({"folder": tmp_path / "é"}, "needs one for each class"),
        ({"folder": tmp_path / "absent"}, "cannot list the folder .*absent"),
    ):
        with pytest.raises(RefusedError, match=fragment):
            ask(**request)


@pytest.mark.parametrize("kind", ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"])
def test_numpys_arrays_are_mapped(ask, tmp_path, kind):
    values = np.arange(24).reshape(2, 3, 4).astype(kind)
    for array, version in (
        (values, None),
        (values.T, (2, 0)),
        (values[0, 0], (3, 0)),
        (values[0, 0, 1], None),
        (values[:0], None),
    ):
        with (tmp_path / "array.npy").open("wb") as file:
            np.lib.format.write_array(file, np.asarray(array), version)
        found = ask(npy=tmp_path / "array.npy")
        assert found.dtype == array.dtype
        assert np.array_equal(found, array)


def write_npy_header(path, description, shape):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": description, "fortran_order": False, "shape": shape})


@pytest.mark.parametrize("description", ["<u1", ">i1", "<b1", "=f4", "|i8", "u2"])
def test_other_writers_marks_of_the_byte_order_are_read(ask, tmp_path, description):
    path, values = tmp_path / "array.npy", np.arange(5).astype(description)
    write_npy_header(path, description, (5,))
    path.write_bytes(path.read_bytes() + values.tobytes())
    assert ask(npy=path).dtype == values.dtype
    assert np.array_equal(ask(npy=path), np.load(path))


def test_an_array_may_be_larger_than_the_limit_on_data(tmp_path):
    path = tmp_path / "sparse.npy"
    write_npy_header(path, "<i8", (1 << 30, 2))
    with path.open("r+b") as file:
        file.seek((16 << 30) - 16, os.SEEK_END)
        file.write(np.array([3, 4]).tobytes())
    with Reader("sh", "-c", f'ulimit -d {4 << 20} && exec "$@"', "sh") as limited:
        assert limited(npy=path, row=-1).tolist() == [3, 4]


def test_other_arrays_are_refused(ask, tmp_path):
    def assert_refused(fragment):
        with pytest.raises(RefusedError, match=f"array.npy': .*{fragment}"):
            ask(npy=path)

    path = tmp_path / "array.npy"
    for array in (np.zeros(2, ">f4"), np.array(["text"]), np.array([{}]), np.zeros(2, [("a", "f4")])):
        np.save(path, array)
        assert_refused("astype")
    np.save(path, np.zeros((5, 2)))
    whole = path.read_bytes()
    for contents, fragment in (
        (whole[:-1], "cut short"),
        (whole[:20], "cut short"),
        (b"", "not a file from numpy.save"),
        (b"PK\3\4", "savez"),
        (whole.replace(b"(5, 2)", b"(-5,2)"), "damaged"),
        (whole.replace(b"shape", b"sheep"), "damaged"),
    ):
        path.write_bytes(contents)
        assert_refused(fragment)


@pytest.mark.skipif("CLIP_ART_DIR" not in os.environ, reason="it takes minutes, so CLIP_ART_DIR has to ask for it")
@pytest.mark.timeout(3000)
def test_all_of_the_open_clip_art_library(ask):
    Image.MAX_IMAGE_PIXELS = None
    files = sorted({path.resolve() for path in Path(os.environ["CLIP_ART_DIR"]).rglob("*.png")})
    refusals, differences = [], []
    for path in files:
        try:
            differences.append(largest_difference(ask(image=path), as_pillow_shows(path)))
            assert differences[-1] <= 1, path
        except RefusedError as error:
            refusals.append(str(error))
    print(f"{len(differences)} read, {differences.count(0)} of them to the bit, and refused:", *refusals, sep="\n")
    assert len(differences) > 6000
    assert all("past the limit" in refusal for refusal in refusals)
