"""Recognises what a user's DATA is, and reads it."""

import os
from pathlib import Path
from typing import Any

from netcarve.data import archives, arrays, cifar, folders, idx, known, parquet, tables
from netcarve.data.dataset import Source
from netcarve.data.labelled import read_pictures
from netcarve.data.names import listing, split_in
from netcarve.data.objects import read_object
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError
from netcarve.own_code import IN_PYTHON

_KINDS = (
    "Give a folder of class folders, a CSV file of names and labels, a zip or tar archive, or Parquet, .npz, .npy, "
    "IDX or CIFAR files"
)
_DEEPEST = 3


def locate(data: Any) -> str:
    """An absolute path, a known name, or a mark for an object. What is on the disk comes before any name but demo."""
    if not isinstance(data, str | os.PathLike):
        return IN_PYTHON + "data"
    path = Path(data).expanduser()
    if data != "demo" and os.fspath(data) and os.path.exists(path):
        return os.path.abspath(path)
    if isinstance(data, str) and (name := known.name_of(data)):
        return name
    if str(data).startswith(IN_PYTHON):
        raise InputError("This run's data was given from Python. Give it again, as netcarve.resume(run, data=...).")
    raise InputError(f"There is no {os.fspath(data)!r}. {_KINDS}; or one of {listing(['demo', *known.KNOWN])}.")


def read_source(data: Any, wanted: ReadOptions) -> Source:
    if not isinstance(data, str | os.PathLike):
        return read_object(data, wanted)
    if (place := locate(data)) not in known.KNOWN:
        return _read(known.DEMO if place == "demo" else Path(place), wanted)
    source = _read(known.fetched(place, wanted), wanted)
    for part in source.parts.values() if (classes := known.KNOWN[place].classes) else ():
        part.names = [classes[int(name)] for name in part.names]
    return source


def _read(path: Path, wanted: ReadOptions) -> Source:
    if path.is_dir():
        return _read_folder(path, wanted)
    if idx.is_idx(path):
        return idx.read_idx([path], wanted)
    if cifar.is_cifar(path):
        return cifar.read_cifar([path], wanted)
    if archives.is_archive(path):
        return _read_archive(path, wanted)
    if parquet.is_parquet(path):
        return parquet.read_parquet(path.parent, [path], wanted)
    if (suffix := path.suffix.lower()) == ".npz":
        return arrays.read_npz(path, wanted)
    if suffix == ".npy":
        return arrays.read_npy(folders.entries(path.parent), wanted, path)
    if suffix in (*tables.SUFFIXES, ".txt"):
        lies_apart = not folders.picture_files(path.parent) and path.parent.name.lower() in folders.OF_LABELS
        return read_pictures(path.parent.parent if lies_apart else path.parent, wanted, path)
    advice = "Save it as CSV" if suffix in (".xlsx", ".xls", ".ods", ".numbers") else _KINDS
    raise InputError(f"{path} is not a kind of data that netcarve reads. {advice}.")


def _read_archive(path: Path, wanted: ReadOptions) -> Source:
    """Messages name the archive, not its copy in the cache."""
    folder, warnings = archives.unpacked(path, wanted)

    def shown(text: str) -> str:
        return text.replace(str(folder), str(path))

    try:
        source = _read_folder(folder, wanted, may_unpack=False)
    except InputError as error:
        raise InputError(" ".join([shown(str(error)), *warnings])) from error
    source.warnings, source.skipped = [*warnings, *map(shown, source.warnings)], [*map(shown, source.skipped)]
    for part in source.parts.values():
        part.files = part.files and [*map(shown, part.files)]
    return source


def _read_folder(root: Path, wanted: ReadOptions, may_unpack: bool = True) -> Source:
    """The data may lie a few folders down, as archives unpack."""
    folder = top = root
    for _ in range(_DEEPEST + 1):
        inside, below = folders.entries(folder), folders.subfolders(folder)
        if files := [path for path in inside if idx.is_idx(path)]:
            return idx.read_idx(files, wanted)
        if files := [path for path in inside if cifar.is_cifar(path)]:
            return cifar.read_cifar(files, wanted)
        parted = [folder, *(path for path in below if split_in(path.name) or path.name == "data")]
        if files := [path for place in parted for path in folders.entries(place) if parquet.is_parquet(path)]:
            return parquet.read_parquet(folder, files, wanted)
        if not below and arrays.npy_files(inside):
            return arrays.read_npy(inside, wanted)
        single = [
            path for path in inside if path.suffix.lower() == ".npz" or (may_unpack and archives.is_archive(path))
        ]
        has_table = any(path.suffix.lower() in tables.SUFFIXES for path in inside)
        if len(single) == 1 and not (below or has_table):
            return _read(single[0], wanted)
        if has_table or len(below) > 1:
            top = folder
        if len(below) != 1 or has_table or split_in(below[0].name):
            break
        folder = below[0]
    return read_pictures(top, wanted)
