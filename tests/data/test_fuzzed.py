"""Whatever is done to a file's bytes, reading it gives data or an InputError."""

import gzip
import io
import json
import struct
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mottled import mottled, save_all

from netcarve import InputError
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source
from netcarve.data.splits import make_splits

TOKENS = [
    b'"',
    b",",
    b"\n",
    b"\0",
    b"\xff\xff\xff\xff",
    b"../",
    b"/",
    b"[",
    b"{",
    b"%00",
    b"NA",
    b"train",
    b".png",
    b" ",
]
edits = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 6), st.sampled_from(TOKENS) | st.binary(max_size=4)),
    min_size=1,
    max_size=4,
)


def edited(content, changes):
    for place, removed, inserted in changes:
        start = int(place * len(content))
        content = content[:start] + inserted + content[start + removed :]
    return content


def samples(folder):
    """Write pictures and IDX labels into a folder, and return by name the content of files that describe them."""
    rows = [(Path(path).name, label) for path, label in save_all(f"{folder}/images/p{{n}}.png", 9).items()]
    (folder / "train-labels-idx1-ubyte").write_bytes(struct.pack(">II", 0x801, 9) + bytes(np.uint8(np.arange(9) % 3)))
    idx = struct.pack(">4I", 0x803, 9, 4, 4) + mottled(9, 4).tobytes()
    zipped, tarred, arrays = io.BytesIO(), io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as one, tarfile.open(fileobj=tarred, mode="w") as other:
        for name, label in rows:
            (
                one.write(folder / "images" / name, f"{label}/{name}"),
                other.add(folder / "images" / name, f"{label}/{name}"),
            )
    np.savez(arrays, x=mottled(9, 4), y=np.arange(9) % 3)
    records = [{"path": name, "label": {"label": label}, "category": "training"} for name, label in rows]
    return {
        "labels.csv": "\n".join(
            ["file,label,split", *(f"images/{name},{label},train" for name, label in rows)]
        ).encode(),
        "hot.csv": "\n".join(
            ["file;a;b", *(f"{name};{n % 2};{1 - n % 2}" for n, (name, _) in enumerate(rows))]
        ).encode(),
        "info.labels": json.dumps({"files": records}).encode(),
        "metadata.jsonl": "\n".join(map(json.dumps, records)).encode(),
        "train-images-idx3-ubyte": idx,
        "train-images-idx3-ubyte.gz": gzip.compress(idx, mtime=0),
        "d.zip": zipped.getvalue(),
        "d.tar": tarred.getvalue(),
        "d.tar.gz": gzip.compress(tarred.getvalue(), mtime=0),
        "d.npz": arrays.getvalue(),
    }


def read_as(path, content):
    path.write_bytes(content)
    try:
        return make_splits(read_source(path, ReadOptions(max_bytes=10**8)), 0)
    finally:
        path.unlink()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    return {folder / name: content for name, content in samples(folder).items()}


@pytest.mark.parametrize("number", range(10))
def test_a_file_that_is_whole_is_read(files, number):
    assert sum(read_as(*list(files.items())[number]).samples.values()) == 9


@pytest.mark.parametrize("number", range(10))
@given(changes=edits)
def test_a_file_that_is_edited_is_read_or_refused(files, number, changes):
    path, content = list(files.items())[number]
    with suppress(InputError):
        data = read_as(path, edited(content, changes))
        assert sum(data.samples.values()) <= 9


@pytest.mark.parametrize(
    ("name", "field", "damaged"),
    [
        ("d.npz", b"PK\1\2-\3-", b"PK\1\2-\3\xef"),
        ("d.npz", b"'shape': (9,)", b"'shape': (9,("),
        ("d.zip", b"\0\0\x08\0", b"\0\x08\x08\0"),
    ],
)
def test_a_damaged_header_is_refused(files, name, field, damaged):
    ((path, content),) = [(path, content) for path, content in files.items() if path.name == name]
    with pytest.raises(InputError, match=r"not a readable \.npz file|cannot be unpacked"):
        read_as(path, content.replace(field, damaged).replace(b"ash/", b"\xa4sh/"))
