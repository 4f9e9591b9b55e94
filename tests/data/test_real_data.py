"""The cache, resizing, duplicates, groups and imbalance."""

import json
import os
import string
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from support import fresh_python, shapes, temperature_of, weights, write_folders
from typer.testing import CliRunner

import netcarve
from netcarve.cli.commands import app
from netcarve.data import pictures, read_options
from netcarve.data.augmentation import Augmentation, survives_mirroring
from netcarve.data.batches import Feed
from netcarve.data.dataset import Part, Source, fingerprint
from netcarve.data.decoding import Item
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source
from netcarve.data.splits import make_splits
from netcarve.data.stores import Mapped
from netcarve.training.prediction import as_input


def read(data, **options):
    return read_source(data, ReadOptions(**options, threads=2))


def test_the_cache_decodes_only_what_has_changed(monkeypatch):
    images, labels = shapes(12)
    write_folders("d", images, labels)
    Path("d/down/bad.png").write_bytes(b"?")
    decoded, plain = [], pictures.read
    monkeypatch.setattr(
        pictures, "read", lambda item, *more: decoded.append(Path(item.name).name) or plain(item, *more)
    )
    first = read("d")
    assert len(decoded) == 13 and fingerprint(again := read("d")) == fingerprint(first) and len(decoded) == 13
    assert again.warnings == first.warnings != []
    before = os.stat(path := "d/across/0000.png")
    Image.fromarray(255 - images[0, ..., 0]).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    os.remove("d/across/0003.png")
    changed = read("d").parts["train"].images
    assert sorted(decoded[13:]) == ["0000.png", "bad.png"]
    assert np.array_equal(changed[0], 255 - images[0]) and np.array_equal(changed[1:], first.parts["train"].images[2:])
    for torn in Path(os.environ["NETCARVE_CACHE"]).rglob("*.rows"):
        os.truncate(torn, 5)
    assert np.array_equal(read("d").parts["train"].images, changed)


def test_data_that_does_not_fit_streams_the_same_batches():
    write_folders("d", *shapes(60, (9, 7), 3))
    held, streamed = (make_splits(read("d", max_bytes=room), 0).train for room in (None, 1000))
    assert isinstance(streamed.store, Mapped) and isinstance(held.store, np.ndarray)
    changes = Augmentation(True, 2, 0.5)
    feeds = [Feed(split, torch.device("cpu"), [0.5] * 3, [0.2] * 3, True) for split in (held, streamed)]
    made = [[next(f.training(40, changes, 0, 3)), f.of_epoch(8, changes, [0], 1, 2), *f.in_order(7)] for f in feeds]
    torch.testing.assert_close(*made, rtol=0, atol=0)


def test_a_run_on_more_data_than_memory_stays_within_it():
    np.save("y.npy", np.arange(1200) % 2)
    pixels = np.lib.format.open_memmap("x.npy", "w+", np.uint8, (1200, 256, 256, 3))  # 236 MB
    pixels[:, 0, :, 0] = np.random.default_rng(0).integers(256, size=(1200, 256))
    del pixels
    script = """
import torch
from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source
from netcarve.data.splits import make_splits
peak = lambda: int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]) * 1024
before = peak()
train = make_splits(read_source(".", ReadOptions(max_bytes=10**8)), 0).train
for _ in Feed(train, torch.device("cpu"), [0] * 3, [1] * 3, True).in_order(16):
    pass
print(peak() - before)
"""
    done = fresh_python("-c", script)
    os.remove("x.npy")
    assert int(done.stdout) < 150e6, done.stderr


def test_the_three_ways_to_resize():
    stripes = np.repeat(np.uint8([[50, 150, 150, 250]]), 20, 0).repeat(10, 1)
    Image.fromarray(stripes).save("wide.png")
    stretch, pad, crop = (pictures.read(Item("wide.png", ""), (1, 20, 20), how)[..., 0] for how in read_options.RESIZES)
    assert (stretch[:, [0, 10, 19]] == (50, 150, 250)).all() and (crop == 150).all()
    assert np.array_equal(pad[5:15], stretch[:10]) and not pad[:5].any() and not pad[15:].any()


def test_every_format_under_any_extension_and_a_bomb():
    colour = np.full((16, 16, 3), (200, 100, 50), np.uint8)
    for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"):
        Path("d", kind).mkdir(parents=True)
        Image.fromarray(colour).save(f"d/{kind}/图片.JPG", kind)
    Image.fromarray(colour).convert("CMYK").save("d/JPEG/print.png", "JPEG")
    head = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 0, 0, 0, 0)
    bomb = Path("d/PNG/图片.JPG").read_bytes()
    Path("d/PNG/bomb.png").write_bytes(bomb[:12] + head + struct.pack(">I", zlib.crc32(head)) + bomb[33:])
    source = read("d")
    assert len(images := source.parts["train"].images) == 7 and np.abs(images - colour.astype(int)).max() <= 3
    assert "bomb.png is past the limit of 250,000,000 pixels" in source.warnings[0]


def test_pictures_that_come_out_blank_get_a_warning():
    images, labels = shapes(30)
    assert "almost blank" in make_splits(read((images // 16, labels)), 0).warnings[0]


def test_too_many_classes_are_refused_before_decoding(monkeypatch):
    monkeypatch.setattr(read_options, "MAX_CLASSES", 2)
    monkeypatch.setattr(pictures, "read", None)
    with pytest.raises(netcarve.InputError, match="to 2 classes, but the data has 3"):
        read(write_folders("d", *shapes(3)))


@given(st.integers(0, 999), st.integers(1, 12), st.booleans())
def test_copies_and_groups_never_straddle_a_split(seed, shots, mixed):
    random = np.random.default_rng(seed)
    objects = np.repeat(np.arange(40), random.integers(1, shots + 1, 40))
    labels = random.integers(2, size=len(objects)) if mixed else objects % 2
    values = np.arange(len(objects))
    values[random.integers(len(values), size=5)] = random.integers(len(values), size=5)
    files = [f"d/cup{number}_{shot}.jpg" for shot, number in enumerate(objects)]
    part = Part(values.view(np.uint8).reshape(-1, 8, 1, 1), labels, "ab", files)
    data = make_splits(Source("", {"train": part}), seed, r"^(.+)_\d+")
    splits = (data.train, data.validation, data.test)
    for key in (objects, values):
        assert sum(len(set(key[split.rows])) for split in splits) == len(set(key))
    assert all(set(split.labels) == {0, 1} for split in splits) and 0.07 < len(data.test) / len(labels) < 0.25


def test_a_group_may_be_a_column_and_one_that_finds_nothing_is_refused():
    write_folders("d", *shapes(60))
    rows = [f"{index:04}.png,{index % 3},p{index // 6}" for index in range(60)]
    Path("d/labels.csv").write_text("\n".join(["file,kind,Patient ID", *rows]))
    source = read("d", group="patient_id")
    data, groups = make_splits(source, 0, "patient_id"), np.array(source.parts["train"].groups)
    assert [len(set(groups[split.rows])) * 6 for split in (data.train, data.validation, data.test)] == [
        *data.samples.values()
    ]
    for group, message in (("doctor", "is no column, and finds no two groups"), ("(", "nor a pattern")):
        with pytest.raises(netcarve.InputError, match=message):
            make_splits(read(write_folders("e", *shapes(9)), group=group), 0, group)


def test_inspect_shows_sizes_imbalance_and_duplicates():
    images, labels = shapes(30)
    write_folders("d/train", images, labels)
    write_folders("d/test", images[[0, 1]], [0, 1])
    write_folders("d/train/down", [images[3], *shapes(9, (20, 30), seed=1)[0]], [0] * 10, ["more"])
    facts = netcarve.inspect("d")
    assert facts["sizes"] == {"smallest": [12, 12], "median": [12, 12], "largest": [20, 30]} and facts["imbalance"] == 2
    assert [len(found) for found in facts["duplicates"].values()] == [3, 2, 1]
    assert [Path(name).parent.name for name in facts["duplicates"]["across_classes"][0]] == ["across", "more"]
    said = CliRunner().invoke(app, ["inspect", "d"], catch_exceptions=False).stdout
    assert "from 12x12 to 20x30" in said and "across splits: 2, across classes: 1" in said and "2 times the" in said


@pytest.mark.parametrize("alphabet", [string.digits, string.ascii_uppercase, string.ascii_lowercase])
@pytest.mark.parametrize("ink", [0, 255])
def test_digits_and_letters_are_not_mirrored(alphabet, ink):
    random, images = np.random.default_rng(0), []
    for letter in alphabet * 20:
        font, place = ImageFont.load_default(int(random.integers(19, 25))), 14 + random.uniform(-1.5, 1.5, 2)
        ImageDraw.Draw(image := Image.new("L", (28, 28), 255 - ink)).text(tuple(place), letter, ink, font, "mm")
        images.append(np.asarray(image.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR, fillcolor=255 - ink)))
    assert not survives_mirroring(make_splits(read((np.stack(images), [f"a {c}" for c in alphabet * 20])), 0))


@pytest.mark.usefixtures("method_alone")
def test_imbalanced_data_is_trained_for_balanced_accuracy(quick):
    """Half of the common class looks just like the rare one, so plain accuracy does best to ignore the rare one."""
    images, kinds = shapes(400, classes=2)
    data, quick = (images, (kinds == 1) & (np.arange(400) < 80)), quick | {"epochs": 3}
    balanced, plain = (netcarve.train(data, "default", metric=m, out=m, **quick).result for m in ("auto", "accuracy"))
    assert (balanced["metric"], plain["metric"]) == ("balanced", "accuracy")
    assert balanced["recall"]["test"][1] > 0.8 > 0.2 > plain["recall"]["test"][1]
    assert balanced["balanced_accuracy"]["test"] == np.mean(balanced["recall"]["test"])


def test_predict_prepares_a_picture_as_training_did(quick):
    write_folders("d", *shapes(45, (12, 40), 3))
    run = netcarve.train("d", "default", image_size="16x20", resize="pad", out="run", **quick | {"epochs": 1})
    part = read("d", size=(16, 20), resize="pad").parts["train"]
    expected = (run.model(as_input(part.images)) / temperature_of(run)).softmax(1).amax(1).tolist()
    assert [row["probability"] for row in run.predict(part.files, device="cpu")] == pytest.approx(expected, abs=1e-4)
    assert run.evaluate("d", device="cpu")["accuracy"] == run.accuracy["test"]
    assert json.loads(Path("run/model/model.json").read_text())["resize"]["mode"] == "pad"
    cell = np.asarray(Image.open("run/inputs.png"))[:48:3, :60:3]
    assert any(np.array_equal(cell, image) for image in part.images[part.labels == 0])


def test_a_run_on_python_data_resumes_when_it_is_given_again(quick, interrupt):
    data, quick = shapes(90), quick | {"epochs": 2}
    netcarve.train(data, "default", out="whole", **quick)
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        netcarve.train(data, "default", out="run", **quick)
    interrupt(10**6)
    with pytest.raises(netcarve.InputError, match="Give it again"):
        netcarve.resume("run")
    netcarve.resume("run", data=data, progress=False)
    assert weights("run") == weights("whole")
