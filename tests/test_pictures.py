"""Images are seen as they look, and in the same way in training, testing and prediction."""

import csv
import io
import struct
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import FROZEN, options, picture, write_digits
from PIL import Image, ImageOps

from grlora import load
from grlora.data import pictures
from grlora.data.catalog import Samples, digest
from grlora.data.decode import collate, decode
from grlora.data.pictures import read_picture
from grlora.data.views import NOISE_COLUMNS, Views
from grlora.errors import InputError
from grlora.plan import check, resolve
from grlora.testing import CPU, assert_near, train

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)


def saved(pixels, kind, **settings):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, **settings)
    return buffer.getvalue()


def scaled(top, dtype=np.uint16):
    values = GREY * (top / 255)
    return (values if dtype == np.float32 else values.round()).astype(dtype)


def pgm(top):
    return f"P5 16 16 {top}\n".encode() + scaled(top).astype(">u2").tobytes()


def ppm(top):
    return f"P6 16 16 {top}\n".encode() + scaled(top).repeat(3).astype(">u2").tobytes()


DEEP = {
    "16-bit PGM": (pgm(65535), None),
    "10-bit PGM": (pgm(1023), None),
    "12-bit PPM": (ppm(4095), None),
    "16-bit PNG": (saved(scaled(65535), "PNG"), None),
    "big-endian TIFF": (saved(scaled(65535).astype(">u2"), "TIFF"), None),
    "32-bit TIFF": (saved(scaled(65535, np.int32), "TIFF"), None),
    "float TIFF": (saved(scaled(1, np.float32), "TIFF"), None),
    "float TIFF to 255": (saved(scaled(255, np.float32), "TIFF"), 255),
    "12 bits in 16": (saved(scaled(4095), "PNG"), 4095),
    "8 bits in 16": (saved(scaled(255), "TIFF"), 255),
}


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_image_equals_its_eight_bit_copy(name):
    content, white = DEEP[name]
    assert np.array_equal(read_picture(content, "L", white).image, GREY)


@pytest.mark.parametrize(("top", "dtype"), [(255, np.uint16), (4095, np.uint16), (16383, np.uint16), (255, np.float32)])
def test_an_unknown_range_is_refused_and_its_setting_gives_the_eight_bit_result(top, dtype, workplace, grlora):
    write_digits("plain")
    write_digits("deep", lambda image: Image.fromarray((np.asarray(image) * (top / 255)).round().astype(dtype)), "tif")
    with pytest.raises(InputError, match=r"data\.pixel_max"):
        check(resolve("folder", FROZEN | {"data.path": "deep"}))
    check(resolve("folder", FROZEN | {"data.path": "deep", "data.pixel_max": top}))
    train(resolve("folder", FROZEN | {"data.path": "plain"}), "run")
    plain, deep = (sorted(Path(folder).glob("*/*")) for folder in ("plain", "deep"))
    assert load("run", pixel_max=top).predict(deep) == load("run").predict(plain)
    assert grlora("predict", "run", "deep")[0] == (top < 16383)
    assert grlora("predict", "run", "deep", "--set", f"data.pixel_max={top}")[0] == 0


def test_one_dark_picture_among_bright_ones_is_just_dark(workplace):
    write_digits("deep", lambda image: Image.fromarray(np.asarray(image).astype(np.uint16) * 257))
    Path("deep/one/night.png").write_bytes(saved(scaled(900), "PNG"))
    assert train(resolve("folder", FROZEN | {"data.path": "deep"}), "run")["metrics"]["last"] > 50


@pytest.mark.parametrize("values", [scaled(2, np.float32) - 1, np.full((4, 4), np.nan, np.float32)])
def test_values_that_are_no_brightness_are_refused(values):
    with pytest.raises(InputError, match=r"black must be 0|not finite"):
        read_picture(saved(values, "TIFF"), "L", None)


def exif(*tags, header=b"II*\0"):
    """Each tag is its number, its TIFF type and its four bytes of value."""
    entries = b"".join(struct.pack("<HHI4s", number, kind, 1, value) for number, kind, value in tags)
    return b"Exif\0\0" + header + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


TURNED = (0x0112, 3, b"\6")
ODD_EXIF = {
    "a bad header": (exif(TURNED, header=b"XXXX"), False),
    "a numeric Software": (exif(TURNED, (0x0131, 11, struct.pack("<f", 1.5))), True),
    "a negative ResolutionUnit": (exif(TURNED, (0x0128, 8, b"\xff\xff")), True),
    "a cut block": (exif(TURNED)[:15], False),
    "orientation 0": (exif((0x0112, 3, b"")), False),
    "a pointer past the end": (exif(TURNED, (0x8769, 4, b"\xff\xff\xff")), True),
}


@pytest.mark.parametrize("name", ODD_EXIF)
def test_a_sound_jpeg_with_odd_exif_is_read(name):
    block, is_turned = ODD_EXIF[name]
    plain = np.asarray(Image.open(io.BytesIO(saved(GREY[:8], "JPEG"))))
    found = read_picture(saved(GREY[:8], "JPEG", exif=block), "L", None).image
    assert np.array_equal(found, np.rot90(plain, -1) if is_turned else plain)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation, kind):
    content = saved(GREY[:8], kind, exif=exif((0x0112, 3, bytes([orientation]))))
    assert np.array_equal(
        read_picture(content, "L", None).image, ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    )


def test_predict_goes_on_past_unreadable_files_and_names_them(workplace, grlora):
    write_digits("data", count=3)
    grlora("train", *options(FROZEN | {"data.path": "data"}), "--output", "run")
    clean = grlora("predict", "run", "data")[1]
    broken = {"one/cut.png": saved(GREY, "PNG")[:45], "one/empty.jpg": b"", "two/page.jpeg": b"<html>"}
    for name, content in (broken | {"two/raw.dng": b"raw"}).items():
        Path("data", name).write_bytes(content)
    status, output, errors = grlora("predict", "run", "data")
    assert (status, output) == (1, clean) and len(list(csv.DictReader(io.StringIO(output)))) == 12
    assert all(name in errors for name in [*broken, "raw.dng"])
    with pytest.raises(InputError, match=r"cut\.png"):
        load("run").predict(["data/one/cut.png"])


@pytest.mark.parametrize(
    "name",
    [
        "vit_small_patch14_dinov2.lvd142m",
        "vit_base_patch16_clip_224.openai",
        "deit_tiny_patch16_224",
        "vit_base_patch16_224.dino",
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    ],
)
def test_a_backbone_brings_its_own_normalisation_unless_a_paper_or_the_user_states_one(name):
    wanted, pixels = timm.get_pretrained_cfg(name), np.full((28, 28, 3), 51, np.uint8)
    views = Views(resolve("folder", {"model.name": name, "model.image_size": 28}), CPU)
    found = views(collate([decode(pixels, views)], views))[0, :, 0, 0]
    assert_near(found, (0.2 - torch.tensor(wanted.mean)) / torch.tensor(wanted.std))
    assert resolve("cifar100", {"model.name": name}).model.mean == 0
    assert resolve("quick", {"model.name": name, "model.std": 2}).model.std == 2


@pytest.mark.parametrize("size", [(160, 90), (90, 160), (1200, 400), (40, 30)])
@pytest.mark.parametrize("preset", ["folder", "quick", "grocery"])
def test_a_square_stays_a_square_in_training_and_testing(size, preset):
    image, side = Image.new("L", size), min(size) // 5
    image.paste(255, ((size[0] - side) // 2, (size[1] - side) // 2, (size[0] + side) // 2, (size[1] + side) // 2))
    views = Views(resolve(preset, {}), CPU)
    pixels = collate([decode(image, views)], views)
    for view in (views(pixels), views(pixels, torch.full((1, NOISE_COLUMNS), 0.5))):
        rows, columns = ((view[0, 0] > 0).any(dim=axis).sum().item() for axis in (0, 1))
        assert rows == pytest.approx(columns, rel=0.1, abs=1)


def test_a_later_command_opens_only_the_images_that_were_not_plain(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(pictures, "FEWEST_KEPT", 1)
    images, opened, inspect = [picture(1), picture(2), b"broken"], [], pictures._inspect
    monkeypatch.setattr(pictures, "_inspect", lambda part, white: opened.extend(part) or inspect(part, white))
    samples = Samples.of([0] * 3, list(map(digest, images)), lambda rows: [images[row] for row in rows])
    for _ in range(2):
        monkeypatch.setattr(pictures, "_findings", {})
        with pytest.raises(InputError, match="image 3"):
            pictures.require_readable([samples], None)
    assert opened == [*images, b"broken"]
