import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import shapes, write_folders, write_npz

from netcarve import InputError
from netcarve.data import pictures
from netcarve.data.augmentation import Augmentation, survives_mirroring
from netcarve.data.batches import Feed
from netcarve.data.dataset import Part, Source, Split
from netcarve.data.decoding import Item
from netcarve.data.known import DEMO
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source
from netcarve.data.splits import make_splits


def read(path, **options):
    return read_source(path, ReadOptions(**options, threads=2))


def holds(part, images, names):
    found = sorted((part.names[label], image.tobytes()) for image, label in zip(part.images, part.labels))
    assert part.images.shape == images.shape
    assert found == sorted((str(name), image.tobytes()) for image, name in zip(images, names))


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def test_class_folders_with_strays_and_a_broken_file():
    images, labels = shapes(12, (5, 9), 3)
    names = ["car", "train", "zèbre"]
    root = write_folders("photos", images, labels, names)
    for stray in (".DS_Store", "car/._0000.png", "car/Thumbs.db", "car/notes.txt", "car/0002.png"):
        (root / stray).write_bytes(b"no picture")
    (root / "__MACOSX").mkdir()
    (root / "car/0000.png").rename(root / "car/no-suffix")
    (root / "car/loop").symlink_to(root.absolute() / "car")
    source = read(root)
    holds(source.parts["train"], images, np.array(names)[labels])
    assert len(source.warnings) == 1 and "skipped: 1." in source.warnings[0] and "0002.png" in source.warnings[0]


def test_split_folders_share_one_label_map():
    images, labels = shapes(30)
    write_folders("d/Train", images, labels, "abc")
    write_folders("d/val", images[:2], [1, 2], "abc")
    write_folders("d/test", shapes(2, (20, 20), 3)[0], [0, 1], "cz")
    data = make_splits(read("d"), 0)
    assert data.classes == ("a", "b", "c") and data.shape == (1, 12, 12) and len(data.train) == 30
    assert data.validation.labels.tolist() == [1, 2] and data.test.labels.tolist() == [2]
    assert "'z'" in data.warnings[-1]


def test_every_mode_gives_the_same_pixels():
    gray = np.arange(240, dtype=np.uint8).reshape(12, 20)
    plain, turned = Image.fromarray(gray), Image.Exif()
    turned[0x0112] = 6
    plain.rotate(90, expand=True).save("turned.png", exif=turned)
    plain.rotate(90, expand=True).save("turned.tiff", exif=turned)
    Image.fromarray(gray.astype(np.uint16) * 257).save("deep.png")
    plain.convert("CMYK").save("cmyk.tiff")
    for mode in ("P", "RGBA", "LA", "RGB"):
        plain.convert(mode).save(f"{mode}.png")
    for path in Path().iterdir():
        assert np.array_equal(pictures.read(Item(str(path), ""), (1, 12, 20))[..., 0], gray), path
        assert pictures.peek(Item(str(path), ""))[1:] == (12, 20), path
    Image.new("RGBA", (3, 3), (9, 9, 9, 0)).save("clear.png")
    assert pictures.read(Item("clear.png", ""), (3, 2, 2)).min() == 255


def test_large_pictures_shrink_and_keep_their_proportions():
    write_folders("d", *shapes(6, (300, 1200)))
    assert read("d").parts["train"].images.shape == (6, 32, 128, 1)
    assert read("d", size=(7, 9)).parts["train"].images.shape == (6, 7, 9, 1)


@given(st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_idx(tmp_path_factory, height, width, zipped):
    folder, (images, labels) = tmp_path_factory.mktemp("idx"), shapes(7, (height, width))
    for stem, rows in (("train", slice(5)), ("t10k", slice(5, 7))):
        for name, array in (("images-idx3", images[rows, ..., 0]), ("labels-idx1", labels[rows])):
            content = gzip.compress(idx(array)) if zipped else idx(array)
            (folder / f"{stem}-{name}-ubyte{'.gz' * zipped}").write_bytes(content)
    holds(read(folder).parts["train"], images[:5], labels[:5])
    holds(read(folder).parts["test"], images[5:], labels[5:])


@pytest.mark.parametrize("hundred", [False, True])
def test_cifar(hundred):
    images, labels = shapes(6, (32, 32), 3)
    heads = np.stack([labels * 0, labels], 1)[:, 1 - hundred :]
    records = np.hstack([heads, images.transpose(0, 3, 1, 2).reshape(6, -1)]).astype(np.uint8)
    (folder := Path("d/unpacked")).mkdir(parents=True)
    files = (
        ["train.bin", "test.bin", "fine_label_names.txt"]
        if hundred
        else ["data_batch_1.bin", "test_batch.bin", "batches.meta.txt"]
    )
    for name, content in zip(files, (records[:4].tobytes(), records[4:].tobytes(), b"z\r\ny\r\nx\r\n\r\n")):
        (folder / name).write_bytes(content)
    holds(read("d").parts["train"], images[:4], "zyxz")
    holds(read("d").parts["test"], images[4:], "yx")
    (folder / files[1]).write_bytes(records.tobytes()[:-1])
    with pytest.raises(InputError, match="not whole CIFAR records"):
        read("d")


@given(
    st.sampled_from(
        [("x", "y"), ("images", "labels"), ("X_train", "y_train"), ("train_images", "train_labels"), ("arr_0", "arr_1")]
    ),
    st.sampled_from([1, 3]),
    st.booleans(),
    st.sampled_from([lambda x: x, lambda x: x / 255, lambda x: x.astype(">f4"), lambda x: x.astype(np.uint16) * 257]),
    st.sampled_from([lambda y: y, lambda y: y[:, None] * 1.0, lambda y: np.eye(3)[y], lambda y: y.astype("S")]),
)
def test_npz_in_its_many_forms(keys, channels, channels_first, pixels, codes):
    images, labels = shapes(9, (5, 7), channels)
    stored = images.transpose(0, 3, 1, 2) if channels_first else images
    np.savez("d.npz", **dict(zip(keys, (pixels(stored), codes(labels)))))
    holds(read("d.npz").parts["train"], images, labels)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros((4, 5, 5)), "y": np.array([0, "a", None, 1], object)}, "pickled"),
        ({"x": np.zeros((4, 5, 5)), "y": np.zeros(3)}, "4 train pictures"),
        ({"x": np.zeros((4, 25)), "y": np.zeros(4)}, "Reshape"),
        ({"x": np.zeros((4, 5, 5)) - 2, "y": np.zeros(4)}, "run from -2"),
        ({"x": np.zeros((4, 5, 5)) * np.nan, "y": np.zeros(4)}, "run from nan"),
        ({"x": np.zeros((4, 5, 5)), "y": np.arange(4) / 3}, "one class per picture"),
        ({"x": np.zeros((4, 5, 5)), "y": np.arange(4), "classes": ["a", "b"]}, "names 2 classes"),
        ({"x": np.zeros((4, 5, 5)), "y": np.zeros(4)}, "from 2 to"),
        ({"x": np.zeros((4, 5, 5)), "y": np.arange(4)}, "at least three"),
        ({"x_test": np.zeros((4, 5, 5)), "y_test": np.arange(4)}, "Add a train split"),
        ({"pixels": np.zeros((4, 5, 5))}, "holds 'pixels'"),
    ],
)
def test_a_bad_npz_is_explained(arrays, message):
    np.savez("d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        make_splits(read("d.npz"), 0)


@given(st.sampled_from(["d.npz", "train-images-idx3-ubyte", "train-images-idx3-ubyte.gz"]), st.data())
def test_a_damaged_file_is_read_or_refused_but_never_crashes(name, data):
    images, labels = shapes(6, (3, 3))
    Path("train-labels-idx1-ubyte").write_bytes(idx(labels))
    whole = write_npz(Path("d.npz"), images, labels).read_bytes() if name == "d.npz" else idx(images[..., 0])
    content = bytearray(gzip.compress(whole) if name.endswith(".gz") else whole)
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    Path(name).write_bytes(content[: data.draw(st.just(len(content)) | st.integers(0, len(content)))])
    try:
        assert read(name, max_bytes=10**6).parts["train"].images.shape == (6, 3, 3, 1)
    except InputError as error:
        assert name in str(error) or "--memory" in str(error)


def test_data_that_cannot_fit_is_refused(shapes_npz):
    with pytest.raises(InputError, match="--memory"):
        read(shapes_npz, max_bytes=1000)


def source_with(counts):
    labels = np.repeat(np.arange(len(counts)), counts)
    return Source("", {"train": Part(np.arange(len(labels)).view(np.uint8).reshape(-1, 8, 1, 1), labels, "abcdef")})


@given(st.lists(st.integers(3, 300), min_size=2, max_size=6), st.integers(0, 99))
def test_splits_are_seeded_stratified_and_disjoint(counts, seed):
    data, again = (make_splits(source_with(counts), seed) for _ in range(2))
    splits = (data.train, data.validation, data.test)
    assert sorted(np.concatenate([split.rows for split in splits])) == list(range(sum(counts)))
    assert all(set(split.labels) == set(range(len(counts))) for split in splits)
    assert np.abs(np.bincount(data.test.labels) - 0.15 * np.array(counts)).max() < 1
    assert np.array_equal(data.validation.rows, again.validation.rows)


def test_small_classes_are_named_and_the_seed_matters():
    data = make_splits(source_with([100, 2, 1]), 0)
    assert data.warnings[0].endswith("test split a picture: 'c'.")
    assert data.warnings[1].endswith("validation split a picture: 'b', 'c'.")
    assert set(data.train.labels) == {0, 1, 2}
    assert set(data.test.rows) != set(make_splits(source_with([100, 2, 1]), 1).test.rows)


def test_the_demo_is_small_and_its_statistics_come_from_training():
    data = make_splits(read("demo"), 0)
    assert DEMO.stat().st_size < 2_500_000 and sum(data.samples.values()) == 5000
    pixels = data.train.pixels() / 255
    assert data.statistics() == ([pytest.approx(pixels.mean())], [pytest.approx(pixels.std())])
    assert survives_mirroring(data)


def test_data_whose_classes_are_mirror_images_is_not_mirrored():
    images, labels = shapes(200, classes=2)
    images[labels == 0, :, :3], images[labels == 1, :, -3:] = 255, 255
    assert not survives_mirroring(make_splits(read(write_npz(Path("d.npz"), images, labels)), 0))


def feed_of(images):
    rows, channels = np.arange(len(images)), images.shape[3]
    return Feed(Split(images, rows, rows), torch.device("cpu"), [0.5] * channels, [0.25] * channels, True)


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3]), st.integers(0, 2), st.booleans())
def test_an_augmented_picture_is_a_shifted_or_mirrored_original(height, width, channels, shift, mirror):
    images = np.random.default_rng(0).integers(0, 256, (5, height, width, channels), np.uint8)
    x, y = next(feed_of(images).training(7, Augmentation(mirror, shift), seed=0))
    assert x.is_contiguous(memory_format=torch.channels_last)
    for found, row in zip(x.permute(0, 2, 3, 1).numpy(), y):
        padded = np.pad((images[row] / 255 - 0.5) / 0.25, [(shift, shift)] * 2 + [(0, 0)], "reflect")
        crops = [padded[i : i + height, j : j + width] for i in range(2 * shift + 1) for j in range(2 * shift + 1)]
        assert any(np.allclose(found, crop, atol=1e-5) for crop in crops + [c[:, ::-1] for c in crops] * mirror)


def test_each_epoch_has_every_picture_once_and_any_step_can_be_resumed():
    feed, augmentation = feed_of(shapes(10)[0]), Augmentation(True, 1, 0.5)
    steps = [batch for _, batch in zip(range(5), feed.training(4, augmentation, seed=3))]
    first, second = torch.cat([y for _, y in steps]).view(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert torch.equal(next(feed.training(4, augmentation, seed=3, first_step=3))[0], steps[3][0])
    assert 3 < sum((x == 0).flatten(1).any(1).sum() for x, _ in steps) < 17
