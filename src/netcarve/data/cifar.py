"""CIFAR-10 and CIFAR-100, in their binary and their Python version."""

import re
from pathlib import Path

import numpy as np

from netcarve.data.arrays import to_source
from netcarve.data.dataset import Source
from netcarve.data.pickles import read_table, text
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError

_PIXELS = 3 * 32 * 32
_FILE = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
Pair = tuple[np.ndarray, np.ndarray]


def is_cifar(path: Path) -> bool:
    return bool(_FILE.fullmatch(path.name)) and path.is_file()


def read_cifar(files: list[Path], wanted: ReadOptions) -> Source:
    binary = [path for path in files if path.suffix]
    files = binary or files
    folder, hundred = files[0].parent, files[0].stem in ("train", "test")
    try:
        wanted.require_room(sum(path.stat().st_size for path in files))
        groups = {s: [p for p in files if p.name.startswith("test") == (s == "test")] for s in ("train", "test")}
        pairs = {split: (_records if binary else _tables)(group, hundred) for split, group in groups.items() if group}
        names = _listed_names(folder, hundred) if binary else _pickled_names(folder, hundred)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return to_source(f"CIFAR {'binary' if binary else 'Python'} files", pairs, names or None, wanted, folder)


def _listed_names(folder: Path, hundred: bool) -> list[str]:
    meta = folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")
    lines = meta.read_text("utf-8-sig", "replace").splitlines() if meta.exists() else []
    return [line.strip() for line in lines if line.strip()]


def _pickled_names(folder: Path, hundred: bool) -> list[str]:
    meta, key = (folder / "meta", "fine_label_names") if hundred else (folder / "batches.meta", "label_names")
    names = read_table(meta).get(key) if meta.exists() else None
    return [*map(text, names)] if isinstance(names, list) else []


def _pictures(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def _records(files: list[Path], hundred: bool) -> Pair:
    """CIFAR-10 has one label byte before each picture; CIFAR-100 has a coarse and a fine one."""
    record = _PIXELS + 1 + hundred
    for path in files:
        if not (size := path.stat().st_size) or size % record:
            raise InputError(f"{path} has {size:,} bytes, not whole CIFAR records of {record}. Fetch it again.")
    count = sum(path.stat().st_size for path in files) // record
    images, labels, done = np.empty((count, 32, 32, 3), np.uint8), np.empty(count, np.int64), 0
    for path in files:
        with path.open("rb") as file:
            while len(records := np.frombuffer(file.read(1000 * record), np.uint8).reshape(-1, record)):
                rows = slice(done, done := done + len(records))
                images[rows], labels[rows] = _pictures(records[:, -_PIXELS:]), records[:, -_PIXELS - 1]
    return images, labels


def _tables(files: list[Path], hundred: bool) -> Pair:
    images, labels, key = [], [], "fine_labels" if hundred else "labels"
    for path in files:
        table = read_table(path)
        rows, classes = table.get("data"), table.get(key)
        whole = isinstance(classes, np.ndarray) or (isinstance(classes, list) and all(type(c) is int for c in classes))
        if not (whole and isinstance(rows, np.ndarray) and rows.shape == (np.size(classes), _PIXELS)):  # type: ignore[arg-type]
            raise InputError(f"{path} lacks CIFAR's 'data' of N x {_PIXELS} with N {key!r}. Fetch it again.")
        images.append(np.ascontiguousarray(_pictures(rows)))
        labels.append(np.ravel(classes))  # type: ignore[arg-type]
    return np.concatenate(images), np.concatenate(labels)
