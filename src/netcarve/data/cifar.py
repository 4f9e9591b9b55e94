"""Reads CIFAR-10 and CIFAR-100, in their binary and their Python version."""

import re
from pathlib import Path

import numpy as np

from netcarve.data.arrays import to_source
from netcarve.data.dataset import Source
from netcarve.data.names import as_text
from netcarve.data.pickles import read_dict
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError

_PIXELS = 3 * 32 * 32
_FILE = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
Pair = tuple[np.ndarray, np.ndarray]


def is_cifar(path: Path) -> bool:
    return bool(_FILE.fullmatch(path.name)) and path.is_file()


def read_cifar(files: list[Path], options: ReadOptions) -> Source:
    binary = [path for path in files if path.suffix]
    files = binary or files
    folder = files[0].parent
    is_cifar100 = files[0].stem in ("train", "test")
    test = [path for path in files if path.name.startswith("test")]
    splits = {"train": [path for path in files if path not in test], "test": test}
    read = _read_binary if binary else _read_pickled
    try:
        options.require_room(sum(path.stat().st_size for path in files))
        pairs = {split: read(paths, is_cifar100) for split, paths in splits.items() if paths}
        names = _listed_names(folder, is_cifar100) if binary else _pickled_names(folder, is_cifar100)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return to_source(f"CIFAR {'binary' if binary else 'Python'} files", pairs, names or None, options, folder)


def _listed_names(folder: Path, is_cifar100: bool) -> list[str]:
    meta = folder / ("fine_label_names.txt" if is_cifar100 else "batches.meta.txt")
    lines = meta.read_text("utf-8-sig", "replace").splitlines() if meta.exists() else []
    return [line.strip() for line in lines if line.strip()]


def _pickled_names(folder: Path, is_cifar100: bool) -> list[str]:
    meta = folder / ("meta" if is_cifar100 else "batches.meta")
    key = "fine_label_names" if is_cifar100 else "label_names"
    names = read_dict(meta).get(key) if meta.exists() else None
    return [as_text(name) for name in names] if isinstance(names, list) else []


def _as_pictures(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def _read_binary(files: list[Path], is_cifar100: bool) -> Pair:
    # CIFAR-10 has one label byte before each picture; CIFAR-100 has a coarse and a fine one.
    record = _PIXELS + (2 if is_cifar100 else 1)
    sizes = [path.stat().st_size for path in files]
    for path, size in zip(files, sizes):
        if not size or size % record:
            raise InputError(f"{path} has {size:,} bytes, not whole CIFAR records of {record}. Fetch it again.")
    images = np.empty((sum(sizes) // record, 32, 32, 3), np.uint8)
    labels = np.empty(len(images), np.int64)
    start = 0
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1000 * record):
                records = np.frombuffer(block, np.uint8).reshape(-1, record)
                images[start : start + len(records)] = _as_pictures(records[:, -_PIXELS:])
                labels[start : start + len(records)] = records[:, -_PIXELS - 1]
                start += len(records)
    return images, labels


def _read_pickled(files: list[Path], is_cifar100: bool) -> Pair:
    key = "fine_labels" if is_cifar100 else "labels"
    images, labels = [], []
    for path in files:
        content = read_dict(path)
        rows, codes = map(content.get, ("data", key))
        if isinstance(codes, list) and all(type(code) is int for code in codes):
            codes = np.array(codes)
        if not (isinstance(codes, np.ndarray) and isinstance(rows, np.ndarray) and rows.shape == (codes.size, _PIXELS)):
            raise InputError(f"{path} lacks CIFAR's 'data' of N x {_PIXELS} with N {key!r}. Fetch it again.")
        images.append(np.ascontiguousarray(_as_pictures(rows)))
        labels.append(codes.ravel())
    return np.concatenate(images), np.concatenate(labels)
