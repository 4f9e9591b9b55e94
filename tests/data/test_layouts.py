"""Every layout of the same pictures reads as the same data."""

import hashlib
import http.server
import io
import json
import os
import shutil
import socket
import tarfile
import threading
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet
from support import shapes, write_cifar_python, write_folders

from netcarve import InputError
from netcarve.data import archives, cache, known
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source

IMAGES, LABELS = shapes(9, (5, 7), 3)
NAMES = np.array(["car", "train", "zèbre"])


def read(data, **options):
    return read_source(data, ReadOptions(**options, threads=2))


def content(source):
    return {
        split: sorted((part.names[label], image.tobytes()) for image, label in zip(part.images[:], part.labels))
        for split, part in source.parts.items()
    }


def clean(names=NAMES, **splits):
    rows = splits or {"train": slice(None)}
    return {s: sorted((str(names[y]), x.tobytes()) for x, y in zip(IMAGES[r], LABELS[r])) for s, r in rows.items()}


TWO = {"train": slice(6), "test": slice(6, None)}


def flat(folder, rows=slice(None), name="é{:02}.PNG"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index in range(9)[rows]:
        Image.fromarray(IMAGES[index]).save(Path(folder, name.format(index)), "PNG")


def table(path, rows):
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in rows), "utf-8")


@pytest.mark.parametrize(
    "pattern", ["d/{split}/{name}", "d/x/y/{SPLIT}/{name}/more", "d/seg_{split}/seg_{split}/{name}", "d/{name}/{split}"]
)
def test_folders(pattern):
    for index, label in enumerate(LABELS):
        split = "train" if index < 6 else "test"
        flat(pattern.format(split=split, SPLIT=split.upper() + "ing", name=NAMES[label]), slice(index, index + 1))
    assert content(source := read("d")) == clean(**TWO) and not source.warnings


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_archives(kind):
    write_folders("d/photos", IMAGES, LABELS, NAMES)
    Path("d/photos/car/bad.jpg").write_bytes(b"?")
    write_folders("d/__MACOSX/photos", IMAGES, LABELS, NAMES)
    source = read(path := shutil.make_archive("packed", kind, "d"))
    assert content(source) == clean() and f"{path}/photos/car/bad.jpg" in source.warnings[0]
    shutil.rmtree("d/photos/zèbre")
    assert len(read(shutil.make_archive("packed", kind, "d")).parts["train"].labels) == 6
    Path(path).write_bytes(Path(path).read_bytes()[:300])
    with pytest.raises(InputError, match="cannot be unpacked"):
        read(path)


def test_an_archive_writes_nothing_outside_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NETCARVE_CACHE", str(tmp_path / "cache"))
    with tarfile.open("d.tar", "w") as packed:
        packed.add(write_folders("d", IMAGES, LABELS, NAMES))
        (link := tarfile.TarInfo("d/out")).type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        packed.addfile(link)
        for name in ("../../../../escaped", "d/out/through"):
            packed.addfile(tarfile.TarInfo(name), io.BytesIO())
    assert content(source := read("d.tar")) == clean() and "'d/out', '../../../../escaped'" in source.warnings[0]
    assert sorted(os.listdir()) == ["cache", "d", "d.tar"]


def test_an_archive_that_grows_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED", 10**6)
    with zipfile.ZipFile("d.zip", "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("a/1.bmp", bytes(2 * 10**6))
    with pytest.raises(InputError, match="past the limit of 200 times"):
        read("d.zip")


@given(
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([[], ["My labels", ""], ["sep=;"]]),
    st.sampled_from([None, ("file", "label"), ("Image ID", " Class "), ("Datei", "Tier")]),
    st.sampled_from(
        ["é{:02}.PNG", "é{:02}", "images/É{:02}.png", "C:\\old\\images\\é{:02}.jpg", "./images/e\u0301{:02}"]
    ),
    st.sampled_from(["{}", " {} ", '"{}"']),
    st.booleans(),
    st.randoms(),
)
def test_tables(tmp_path_factory, separator, encoding, end, title, header, file, cell, flipped, random):
    flat((root := tmp_path_factory.mktemp("table")) / "images")
    rows = [(file.format(index), NAMES[LABELS[index]]) for index in random.sample(range(9), 9)]
    lines = [separator.join(map(cell.format, row[:: -1 if flipped else 1])) for row in [header] * bool(header) + rows]
    text = end.join([*title, *lines[:3], "", separator, *lines[3:], ""])
    (root / "labels.csv").write_bytes(
        (unicodedata.normalize("NFC", text) if encoding == "cp1252" else text).encode(encoding)
    )
    for data in (root, root / "labels.csv"):
        assert content(source := read(data)) == clean() and len(source.warnings) == (encoding == "cp1252")


def test_tables_with_splits_numbers_and_one_hot_rows():
    flat("a", name="{:03}.png")
    numbers = np.random.default_rng(0).permutation(9)
    rows = [(row, i, f"{LABELS[i]}.0", "Training" if i < 6 else "test", "x") for row, i in enumerate(numbers)]
    table("a/all.csv", [("", "id", "label", "split", "note"), *rows])
    assert content(read("a")) == clean("012", **TWO)
    for split, part in TWO.items():
        flat(f"b/{split}", part)
        table(
            f"b/{split}/_classes.csv",
            [("filename", *NAMES), *((f"é{i:02}", *np.eye(3, dtype=int)[LABELS[i]]) for i in range(9)[part])],
        )
        for place, index in enumerate(range(9)[part]):  # the same names in both splits
            flat(f"c/{split}", slice(index, index + 1), f"{place}.png")
        table(f"c/{split}.csv", [(f"{place}.png", NAMES[label]) for place, label in enumerate(LABELS[part])])
    table("c/sample_submission.csv", [("0.png", "car")])
    assert content(read("b")) == content(read("c")) == clean(**TWO)


def test_a_table_beside_folders_labels_only_if_its_labels_are_its_own():
    write_folders("d", IMAGES, LABELS, NAMES)
    table("d/guesses.csv", [("file", "class", "probability"), ("car/0000.png", "train", 0.5)])
    assert content(source := read("d")) == clean() and "guesses.csv" in source.warnings[0]
    flat("e/part1", slice(4)), flat("e/part2", slice(4, None))
    table("e/meta.csv", [("image_id", "label"), *((f"é{i:02}", NAMES[y]) for i, y in enumerate(LABELS))])
    assert content(read("e")) == clean()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [("file", "colour", "shape"), ("é00", "a", "b"), ("é01", "a", "b")],
            "--label colour.*--label shape",
        ),
        ([("é00", "a"), ("é00.png", "b")], "line 2, gives 'é00.PNG' the label 'b', but it has 'a'"),
        ([("twice", "a")], "line 1: 'twice' may be"),
        ([("file", "label", "split"), ("é00", "a", "train"), ("é01", "a", "later")], "line 3, has the split 'later'"),
        ([("file", "label"), ("é00", "tench", "Tinca")], "line 2, has more cells"),
        ([("other.png", "a")], "names none of the 11 pictures"),
        ([("é00", '"a'), ("é01", "b")], "quotation mark"),
    ],
)
def test_an_ambiguous_table_is_explained(rows, message):
    flat("d"), flat("d/x", slice(1), "twice.png"), flat("d/y", slice(1), "twice.png")
    table("d/t.csv", rows)
    with pytest.raises(InputError, match=message):
        read("d/t.csv")


def test_what_a_table_leaves_out_is_counted():
    flat("d")
    table("d/t.csv", [("gone.png", "car"), ("é00", "car"), ("é01", ""), ("é02", "Car")])
    unlabelled, missing, unused, case = read("d").warnings
    assert "'gone.png'" in missing and "'é01'" in unlabelled and "not used: 7" in unused and "'Car', 'car'" in case


def test_parquet():
    def png(image):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    about = {
        "huggingface": json.dumps({"info": {"features": {"label": {"names": list(NAMES), "_type": "ClassLabel"}}}})
    }
    Path("d/data").mkdir(parents=True)
    for name, rows in {
        "train-00000-of-00002": slice(3),
        "train-00001-of-00002": slice(3, 6),
        "test-0": TWO["test"],
    }.items():
        columns = {"image": [*map(png, IMAGES[rows]), png(IMAGES[0])], "label": [*LABELS[rows], -1]}
        parquet.write_table(pa.table(columns, metadata=about), f"d/data/{name}.parquet", row_group_size=2)
    assert content(source := read("d")) == clean(**TWO) and len(source.warnings) == 3
    parquet.write_table(pa.table({"text": ["a"], "label": [0]}), "e.parquet")
    Path("f.parquet").write_bytes(b"PAR1")
    for name, message in (("e", "one column of pictures"), ("f", "not a readable Parquet")):
        with pytest.raises(InputError, match=message):
            read(f"{name}.parquet")


@pytest.mark.parametrize("room", [None, 100])
@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.transpose(0, 3, 1, 2) / 255, np.asfortranarray])
def test_npy(form, room):
    for split, rows in TWO.items():
        np.save(f"cars_X_{split}.npy", form(IMAGES[rows])), np.save(f"cars_y_{split}.npy", NAMES[LABELS[rows]])
    assert content(read(".", max_bytes=room)) == content(read("cars_X_train.npy")) == clean(**TWO)
    np.save("cars_y_test.npy", np.array([None] * 3))
    with pytest.raises(InputError, match="pickled"):
        read(".")


class Pictures(torch.utils.data.Dataset):
    classes = list(NAMES)

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return Image.fromarray(IMAGES[index]), LABELS[index]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"image": x, "label": NAMES[y]} for x, y in zip(IMAGES, LABELS))


def test_python_objects():
    floats, flat_labels = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255, torch.from_numpy(LABELS)
    flat("d")
    files = [f"d/é{index:02}.PNG" for index in range(9)]
    for data in (
        (IMAGES, NAMES[LABELS]),
        Pictures(),
        Stream(),
        iter(Stream()),
        (files, list(NAMES[LABELS])),
        [*zip(IMAGES, NAMES[LABELS])],
    ):
        assert content(read(data)) == clean()
    assert content(read(Pictures(), max_bytes=100)) == clean()
    assert content(
        read({"Train": torch.utils.data.Subset(Pictures(), range(6)), "test": (IMAGES[6:], LABELS[6:])})
    ) == clean(**TWO)
    assert content(read((floats, flat_labels))) == clean("012")
    source = read(torch.utils.data.TensorDataset(floats * 4 - 2, flat_labels))
    assert content(source) == clean("012") and "from -2 to 2" in source.warnings[0]
    for data, message in (
        (3, "is a int"),
        ({"x": 1}, "not splits"),
        ([1, 2, 3], "not a picture"),
        ([1, 2], "not a picture"),
        (torch.utils.data.DataLoader(Pictures()), "DataLoader"),
    ):
        with pytest.raises(InputError, match=message):
            read(data)


def test_a_known_name_downloads_once_and_is_checked(tmp_path, monkeypatch):
    write_cifar_python("served")
    served, asked, shown = Path(shutil.make_archive("cifar", "gztar", "served")).read_bytes(), [], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", str(len(served)))
            self.end_headers()
            self.wfile.write(served)

    monkeypatch.setenv("NETCARVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("NETCARVE_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(InputError, match=f"Put cifar-10-python.tar.gz from https.* into {cache.root()}/cifar10"):
            read("cifar10")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("NETCARVE_MIRROR", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(InputError, match="wrong checksum"):
            read("cifar10")
        assert not list(cache.root().rglob("*.gz*"))
        monkeypatch.setitem(known.KNOWN["cifar10"].checksums, "cifar-10-python.tar.gz", hashlib.md5(served).hexdigest())
        for name in ("CIFAR-10", "cifar10"):
            assert content(read(name, progress=lambda *both: shown.append(both))) == content(read("served"))
        server.shutdown()
    assert asked == ["/cifar10/cifar-10-python.tar.gz"] * 2 and ("downloading cifar-10-python.tar.gz", 1) in shown
    Path("data").mkdir()
    shutil.move(cache.root() / "cifar10/cifar-10-python.tar.gz", "data")
    assert content(read("cifar10")) == content(read("served"))


@pytest.mark.parametrize("names", [("TrainData", "TestData"), ("trainingSet", "testset"), ("data/train", "data/test")])
def test_split_folders_are_never_taken_for_classes(names):
    for name, rows in zip(names, TWO.values()):
        write_folders(f"d/{name}", IMAGES[rows], LABELS[rows], NAMES)
    flat("d/docs", slice(1))
    assert content(source := read("d")) == clean(**TWO) and "'docs'" in source.warnings[0]
    flat("e/train"), flat("e/test1")
    with pytest.raises(InputError, match=r"No labelled pictures.*e/train/cat"):
        read("e")


def test_a_class_named_train_may_have_a_subfolder_and_a_folder_of_notes_is_no_class():
    write_folders("d/images", IMAGES, LABELS, NAMES)
    os.makedirs("d/meta"), os.makedirs("d/images/train/more")
    os.rename("d/images/train/0001.png", "d/images/train/more/0001.png")
    assert content(read("d")) == clean()


def test_row_numbers_are_not_taken_for_numbered_files():
    flat("d", name="{}.png")
    for header in (("id", "Foto", "label"), (0, 1, "label")):
        table("d/t.csv", [header, *((row, f"{8 - row}.png", NAMES[LABELS[8 - row]]) for row in range(9))])
        assert content(read("d")) == clean()
    table("d/t.csv", [(0, 1), *((f"{i}.png", NAMES[y]) for i, y in enumerate(LABELS))])
    assert content(read("d")) == clean()


def test_captions_and_predictions_do_not_replace_class_folders():
    for split, rows in TWO.items():
        write_folders(f"d/{split}", IMAGES[rows], LABELS[rows], NAMES)
    files = [path.relative_to("d") for path in Path("d").rglob("*.png")]
    table("d/metadata.csv", [("file_name", "text"), *((path, f"caption {n}") for n, path in enumerate(files))])
    table("d/test_predictions.csv", [("file", "label"), *((path, "car") for path in files if path.parts[0] == "test")])
    assert content(source := read("d")) == clean(**TWO) and "not used for labels" in source.warnings[0]


def test_a_competitions_tables():
    flat("d/train", slice(1, None)), flat("d/test")
    table("d/trainLabels.csv", [("id", "sex", "target"), *((f"é{i:02}", "m", NAMES[y]) for i, y in enumerate(LABELS))])
    table("d/test.csv", [("id", "sex"), *((f"é{i:02}", "mf"[i % 2]) for i in range(9))])
    table("d/Meta.csv", [("path", "label"), ("test/é00.png", "x")])
    assert content(source := read("d")) == clean(train=slice(1, None)) and "'é00'" in source.warnings[0]


def test_one_table_of_json_lines_over_split_folders():
    for split, rows in TWO.items():
        flat(f"d/data/{split}", rows)
    records = ({"file_name": f"é{index:02}.PNG", "label": int(label)} for index, label in enumerate(LABELS))
    Path("d/metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert content(read("d")) == clean("012", **TWO)


def test_each_dataset_has_its_own_class_names_and_scale_and_may_hold_a_bad_file():
    test = torch.utils.data.TensorDataset(torch.from_numpy(IMAGES[6:]) / 255, 2 - torch.from_numpy(LABELS[6:]))
    test.classes = list(NAMES[::-1])
    assert content(read({"train": torch.utils.data.Subset(Pictures(), range(6)), "test": test})) == clean(**TWO)
    flat("d")
    source = read([*((f"d/é{i:02}.PNG", NAMES[y]) for i, y in enumerate(LABELS)), ("gone.png", "car")])
    assert content(source) == clean() and "gone.png" in source.warnings[0]
