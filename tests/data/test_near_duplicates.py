"""Copies of one picture are found by their content, and stay on one side of every split."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mottled import CLASSES, mottled, save
from PIL import Image, ImageDraw

import netcarve
from netcarve.data import linking
from netcarve.data.copies import find_copies, read_copies, write_copies
from netcarve.data.near_duplicates import search
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source
from netcarve.data.splits import make_splits

BILINEAR = Image.Resampling.BILINEAR


def recompressed(image):
    image.save(file := io.BytesIO(), "JPEG", quality=70)
    return Image.open(file)


CHANGES = {
    "exposure": lambda image: image.point(lambda value: 0.6 * value),
    "gamma": lambda image: image.point(lambda value: 255 * (value / 255) ** 0.6),
    "compression": recompressed,
    "shift": lambda image: image.rotate(0, translate=(5, -4)),
    "crop": lambda image: image.resize(image.size, BILINEAR, (2, 6, 42, 46)),
    "turn": lambda image: image.rotate(14, BILINEAR),
    "mirror": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "quarter turn": lambda image: image.rotate(90),
}


def changed(pictures, kind):
    return np.stack([CHANGES[kind](Image.fromarray(picture)) for picture in pictures])


def source_of(data):
    return read_source(data, ReadOptions())


def copies_in(source, is_thorough=False):
    return find_copies(source, is_thorough, lambda *_: None)


def groups_in(pictures, labels=None):
    return copies_in(source_of((pictures, np.zeros(len(pictures)) if labels is None else labels))).overall


@pytest.mark.parametrize("kind", CHANGES)
def test_each_kind_of_copy_is_linked_with_its_original_alone(kind):
    originals = mottled(30)
    groups = groups_in(np.concatenate([originals, changed(originals, kind)]))
    assert groups.tolist() == 2 * list(range(30))


def test_the_frames_of_a_pan_are_one_group_though_its_ends_share_nothing():
    frames = [scene[:48, left : left + 48] for scene in mottled(3, 120) for left in range(0, 72, 3)]
    assert groups_in(np.stack(frames)).tolist() == [0] * 24 + [24] * 24 + [48] * 24


def test_look_alikes_stay_apart():
    random, drawings = np.random.default_rng(0), []
    for _ in range(100):
        image = Image.new("L", (56, 56))
        ImageDraw.Draw(image).ellipse([*random.integers(2, 20, 2).tolist(), *random.integers(36, 54, 2).tolist()], 220)
        drawings.append(np.asarray(image))
    assert linking.sizes(groups_in(np.stack(drawings))).max() <= 2
    demo = np.load(netcarve.data.known.DEMO)
    shirts = demo["x_train"][demo["y_train"] == 0]
    sizes = linking.sizes(groups_in(shirts))
    assert sizes.max() <= 3 and (sizes > 1).mean() < 0.03


def test_a_class_larger_than_a_cell_is_searched_in_several_partitions(monkeypatch):
    monkeypatch.setattr(search, "_CELL", 32)
    originals = mottled(60, 32)
    groups = groups_in(np.concatenate([originals, changed(originals, "exposure")]))
    assert (groups[:60] == np.arange(60)).all() and (groups[60:] == np.arange(60)).mean() > 0.9


def test_a_sample_with_few_copies_ends_the_aligning_unless_all_are_asked_for(monkeypatch):
    monkeypatch.setattr(search, "_SAMPLE", 10)
    monkeypatch.setattr(search, "_BLOCK", 20)
    for name in ("_LEAST_YIELD", "_MOST_ASKED_YIELD", "_FULL_OF_COPIES"):
        monkeypatch.setattr(search, name, 0.9)
    originals = mottled(80, seed=1)
    source = source_of((np.concatenate([originals, changed(originals[:40], "turn")]), np.zeros(120)))
    quick, thorough = copies_in(source), copies_in(source, is_thorough=True)
    assert len(set(thorough.overall)) == 80 and thorough.missed == 0
    assert len(set(quick.overall)) >= 100 and 30 < quick.missed < 90


def exposures(objects=36, shots=4):
    pictures = np.stack(
        [(picture * gain).astype(np.uint8) for picture in mottled(objects) for gain in np.linspace(0.6, 1, shots)]
    )
    return pictures, np.repeat(np.arange(objects), shots)


@pytest.mark.parametrize("seed", range(3))
def test_no_object_straddles_a_split_that_is_made(seed):
    pictures, objects = exposures()
    source = source_of((pictures, objects % 3))
    data = make_splits(source, seed, copies=copies_in(source))
    assert [len(set(objects[split.rows])) for split in (data.train, data.validation, data.test)] == [27, 3, 6]
    assert not data.warnings


def test_without_near_duplicates_the_splits_are_those_of_a_run_that_seeks_none():
    source = source_of((mottled(60), np.arange(60) % 3))
    sought, plain = make_splits(source, 5, copies=copies_in(source)), make_splits(source, 5)
    assert np.array_equal(sought.test.rows, plain.test.rows) and np.array_equal(sought.train.rows, plain.train.rows)


def test_a_test_split_that_bridges_two_training_pictures_changes_no_other_split():
    (scene,) = mottled(1, 80)
    train = np.concatenate([[scene[:48, :48], scene[:48, 14:62]], mottled(40, seed=1)]), np.arange(42) // 21
    alone, bridged = (
        source_of({"train": train}),
        source_of({"train": train, "test": (scene[None, :48, 7:55], np.zeros(1))}),
    )
    assert np.array_equal(copies_in(alone).in_training, copies_in(bridged).in_training)
    assert copies_in(bridged).overall[[0, 1, 42]].tolist() == [0, 0, 0]


def test_roboflows_names_join_copies_that_are_changed_beyond_recognition():
    for number, pixels in enumerate(mottled(60, 16)):
        save(f"d/train/{CLASSES[number // 4 % 3]}/shot{number // 4}_jpg.rf.{number:032x}.jpg", pixels)
    facts = netcarve.inspect("d")
    assert [len(group) for group in facts["near_duplicates"]["all"]] == [4] * 15
    assert all(count % 4 == 0 for counts in facts["counts"].values() for count in counts)
    assert facts["description"]["copies"].startswith("60 pictures are near-duplicates, in 15 groups of up to 4")
    assert netcarve.inspect("d", near_duplicates=False)["near_duplicates"]["all"] == []


def test_near_duplicates_across_the_datas_own_splits_are_counted_and_named():
    pictures = mottled(30)
    for number, pixels in enumerate(pictures):
        save(f"d/{'train' if number < 24 else 'test'}/{CLASSES[number % 3]}/{number}.png", pixels)
    save("d/test/ash/again.png", changed(pictures[:1], "crop")[0])
    facts = netcarve.inspect("d")
    (pair,) = facts["near_duplicates"]["across_splits"]
    assert [Path(name).name for name in pair] == ["0.png", "again.png"]
    assert "flatters the accuracy: 1 of 7" in facts["warnings"][0] and "again.png" in facts["warnings"][0]


def test_a_class_that_is_one_video_is_split_in_stretches_with_a_warning():
    frames = [scene[:48, left : left + 48] for scene in mottled(2, 108) for left in range(60)]
    source = source_of((np.stack(frames), np.arange(120) // 60))
    data = make_splits(source, 0, copies=copies_in(source))
    assert "'0', '1' look like one object or scene" in data.warnings[0]
    assert len(data.test) == 18 and len(set(data.test.rows // 3)) == 6


def test_one_video_on_both_sides_of_the_datas_own_split_is_reported():
    frames = np.stack([scene[:48, left : left + 48] for scene in mottled(2, 108) for left in range(60)])
    labels, is_test = np.arange(120) // 60, np.arange(120) % 5 == 0
    source = source_of({"train": (frames[~is_test], labels[~is_test]), "test": (frames[is_test], labels[is_test])})
    data = make_splits(source, 0, copies=copies_in(source))
    assert "flatters the accuracy: 24 of 24" in data.warnings[1] and np.isin(data.test.groups, data.train.groups).all()


def test_with_two_objects_in_a_class_the_test_split_gets_one_of_its_own():
    pictures, objects = exposures(4, 8)
    source = source_of((pictures, objects % 2))
    data = make_splits(source, 0, copies=copies_in(source))
    assert set(objects[data.test.rows]).isdisjoint(objects[[*data.train.rows, *data.validation.rows]])
    assert len(data.test) == 16 and len(data.validation) and "Trust only the test accuracy" in data.warnings[-1]


def test_a_damaged_file_of_groups_is_found_again_in_the_cache_and_refused_in_a_run():
    source = source_of((exposures(6)[0], np.zeros(24)))
    found = copies_in(source)
    write_copies(Path("groups.npz"), found, {})
    for path in [Path("groups.npz"), *Path(os.environ["NETCARVE_CACHE"]).rglob("groups.npz")]:
        path.write_bytes(path.read_bytes().replace(np.int64(4).tobytes(), np.int64(0).tobytes(), 1))
    assert np.array_equal(copies_in(source).in_training, found.in_training)
    with pytest.raises(netcarve.InputError, match=r"groups\.npz cannot be read"):
        read_copies(Path("groups.npz"), 24)


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=12))
def test_linking_gives_each_picture_the_first_that_it_can_reach(pairs):
    first, second = np.array(pairs, int).reshape(-1, 2).T
    reach = np.eye(12, dtype=bool)
    reach[first, second] = reach[second, first] = True
    expected = np.linalg.matrix_power(reach, 12).argmax(1)
    halfway = linking.linked(np.arange(12), first[:5], second[:5])
    assert np.array_equal(linking.linked(halfway, first[5:], second[5:]), expected)
