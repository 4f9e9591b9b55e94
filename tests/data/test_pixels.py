"""Pictures of more than 8 bits share one scale, colour profiles are obeyed, and predict.py does just the same."""

import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from mottled import mottled, save
from PIL import Image, ImageCms
from support import fresh_python

import netcarve
from netcarve.data import pictures
from netcarve.data.augmentation import survives_mirroring
from netcarve.data.pictures import Item
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source
from netcarve.data.splits import make_splits
from netcarve.data.tones import Tones
from netcarve.export import predict

BYTES = mottled(6, 16)
BYTES[:, 0, :2] = 0, 255


def read(data="d", **options):
    return read_source(data, ReadOptions(**options))


def save_set(stack, suffix="tif"):
    for number, values in enumerate(stack):
        save(f"d/{number // 3}/{number}.{suffix}", values)


def assert_predict_py_agrees(path, rule, channels=1):
    wanted = pictures.read(Item(path, ""), (channels, 9, 11), "stretch", rule).transpose(2, 0, 1) / np.float32(255)
    assert np.array_equal(predict.prepare(path, (channels, 9, 11), "stretch", *rule), wanted)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("u2", 0, 255),
        ("u2", 0, 4095),
        ("u2", 0, 65535),
        ("u2", 29_000, 31_000),
        ("i4", -1000, 3000),
        ("i4", 0, 2**30),
        ("f4", 0, 1),
        ("f4", -0.004, 0.004),
        ("f4", 273, 310),
    ],
)
def test_a_set_is_scaled_by_its_own_range(dtype, low, high):
    values = low + BYTES / 255 * (high - low)
    save_set((values if dtype == "f4" else values.round()).astype(dtype))
    source = read()
    assert source.tones.range == pytest.approx((low, high))
    assert np.abs(source.parts["train"].images[..., 0] - BYTES.astype(int)).max() <= 1
    assert_predict_py_agrees("d/0/0.tif", source.tones)


def test_a_faint_picture_stays_faint_and_only_training_decides():
    save_set([*BYTES[:3].astype("f4") / 255, *BYTES[3:].astype("f4")])
    os.mkdir("e"), os.rename("d", "e/train"), save("e/test/0/hot.tif", BYTES[0].astype("f4") * 100)
    source = read("e")
    assert source.tones.range == (0, 255) and source.parts["train"].images[:3].max() == 1


def test_dead_pixels_and_values_that_are_no_numbers_do_not_set_the_range():
    values = mottled(6, 64).astype("f4") * 16
    values[:, :9], values[:, 0, 1] = -32768, np.nan
    save_set(values)
    source = read()
    assert source.tones.range == (0, 4095) and not source.parts["train"].images[:, 0, :2].any()


def png_of_16_bit_colour(path, values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, {3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )


def tiff_of_16_bit_colour(path, values):
    height, width, channels = values.shape
    content = values.astype("<u2").tobytes()
    tags = {256: width, 257: height, 258: 16, 259: 1, 262: 2, 273: 8, 277: channels, 278: height, 279: len(content)}
    tags |= {338: 2} if channels == 4 else {}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(
        b"II*\0" + struct.pack("<I", 8 + len(content)) + content + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


@pytest.mark.parametrize("write", [png_of_16_bit_colour, tiff_of_16_bit_colour])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_twelve_bits_of_colour_keep_their_lower_byte(write, has_alpha):
    colours = BYTES[:3].transpose(1, 2, 0)
    values = (colours / 255 * 4095).round()
    write("d/a/0.png", np.dstack([values, np.full((16, 16), 65535)]) if has_alpha else values)
    source = read()
    assert source.tones.range == (0, 4095) and np.array_equal(source.parts["train"].images[0], colours)
    assert_predict_py_agrees("d/a/0.png", source.tones, 3)


def test_arrays_of_twelve_bits_and_a_range_that_is_given():
    data = BYTES.astype(np.uint16) * 16, np.arange(6) % 2
    for given in (data, list(zip(*data))):
        source = read(given)
        assert (
            source.tones.range == (0, 4095)
            and np.abs(source.parts["train"].images[..., 0] - BYTES.astype(int)).max() <= 1
        )
    assert netcarve.inspect(data, pixel_range="-16:8176")["pixel_range"] == [-16, 8176]
    assert read(data, tones=Tones((0, 8160))).parts["train"].images.max() == 128


def test_a_model_without_a_range_keeps_the_rule_that_it_was_trained_by():
    save("old.png", np.full((4, 4), 4095, np.uint16))
    assert pictures.read(Item("old.png", ""), (1, 4, 4), rule=Tones()).max() == 16
    assert_predict_py_agrees("old.png", Tones())


def test_the_range_is_stored_with_the_model_and_every_way_to_predict_applies_it(quick):
    values = mottled(45, 12).astype(np.uint16) * 8
    values[::3] += 2000
    for number, picture in enumerate(values):
        save(f"d/{'bright' if number % 3 == 0 else 'dark'}/{number}.png", picture)
    run = netcarve.train("d", "default", out="run", **quick | {"epochs": 8})
    assert json.loads(Path("run/model/model.json").read_text())["resize"]["pixel_range"] == [0, 4095]
    by_file, by_array = run.predict("d/dark/1.png"), run.predict(values[1])
    assert by_file[0]["probability"] == by_array[0]["probability"]
    assert run.evaluate("d")["accuracy"] == run.accuracy["test"] == 1
    lines = fresh_python("run/model/predict.py", "d").stdout.splitlines()
    assert len(lines) == 45 and all(line.split(": ")[1].startswith(line.split("/")[1]) for line in lines)
    assert f"d/dark/1.png: dark ({by_file[0]['probability']:.0%})" in lines
    onnx = Path("run/model/model.onnx")
    onnx.write_bytes(onnx.read_bytes() + b"\0")
    done = fresh_python("run/model/predict.py", "d")
    assert done.returncode == 2 and "differs from its checksum" in done.stderr and not done.stdout


def test_avif_and_a_mixture_of_modes():
    colour = np.full((16, 16, 3), (200, 100, 50), np.uint8)
    save("d/a/0.avif", colour), save("d/a/1.tif", Image.fromarray(colour).convert("CMYK")), save("d/a/2.png", BYTES[0])
    source = read()
    assert np.abs(source.parts["train"].images[:2] - colour.astype(int)).max() <= 3
    assert source.colour_modes == {"RGB": 1, "CMYK": 1, "gray": 1}
    assert_predict_py_agrees("d/a/0.avif", source.tones, 3)


def test_a_colour_profile_is_obeyed_unless_it_is_damaged():
    """Swapping the tags of sRGB's red and blue primaries gives a profile in which the first channel is blue."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    colour = np.full((8, 8, 3), (200, 100, 50), np.uint8)
    for number, profile in enumerate([swapped, srgb, swapped[:100]]):
        save(f"d/a/{number}.png", colour, icc_profile=profile)
        assert_predict_py_agrees(f"d/a/{number}.png", Tones(None, True), 3)
    found = read().parts["train"].images[:, 0, 0]
    assert np.abs(found - np.array([(50, 100, 200), (200, 100, 50), (200, 100, 50)])).max() <= 1
    assert read(tones=Tones()).parts["train"].images[0, 0, 0].tolist() == [200, 100, 50]


@pytest.mark.parametrize("shape", [(1, 33, 3), (3, 33, 1), (3, 33, 3)])
def test_an_array_whose_channels_may_be_first_or_last_is_refused(shape):
    with pytest.raises(netcarve.InputError, match="channels first or last"):
        read((np.zeros((6, *shape), np.uint8), np.arange(6) % 2))


def test_a_damaged_row_of_the_cache_is_decoded_again(monkeypatch, tmp_path):
    monkeypatch.setenv("NETCARVE_CACHE", str(tmp_path / "cache"))
    save_set(BYTES, "png")
    read()
    for path in Path(os.environ["NETCARVE_CACHE"]).rglob("*.rows"):
        content = path.read_bytes()
        if content == BYTES.tobytes():
            path.write_bytes(content[:300] + bytes(50) + content[350:])
            assert np.array_equal(read().parts["train"].images[..., 0], BYTES) and path.read_bytes() == content
            return
    pytest.fail("the pictures are not in the cache")


def weaves(degrees, glare=0):
    """Return fine stripes at one angle for each class. With `glare`, each class is also lit from its own side."""
    random, (y, x) = np.random.default_rng(0), np.mgrid[:48, :48]
    labels = np.arange(200) % 2
    images = []
    for label, angle in zip(labels, np.radians(degrees)[labels]):
        waves = np.sin((np.cos(angle) * x + np.sin(angle) * y) * random.uniform(1.4, 2) + random.uniform(0, 7))
        light = glare * (x / 48 if label else y / 48) * random.random()
        images.append((90 + 30 * waves + light + random.normal(0, 8, x.shape)).clip(0, 255).astype(np.uint8))
    return make_splits(read((np.stack(images), labels)), 0)


def test_the_mirror_check_sees_the_direction_of_a_texture():
    assert not survives_mirroring(weaves([45, 135]))
    assert survives_mirroring(weaves([0, 90]))
