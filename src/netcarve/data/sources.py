"""Recognises what a user's DATA is, and reads it."""

import os
from pathlib import Path
from typing import Any

from netcarve.data import archives, cifar, folders, idx, known, numpy_files, parquet, tables, targets
from netcarve.data.dataset import Source
from netcarve.data.labelled import read_pictures
from netcarve.data.names import listing, split_in
from netcarve.data.objects import read_object
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError
from netcarve.own_code import IN_PYTHON

_HELP = (
    "Give a folder of class folders, a CSV file of names and labels, a zip or tar archive, or Parquet, .npz, .npy, "
    "IDX or CIFAR files"
)
_MAX_DEPTH = 3


def locate(data: Any) -> str:
    """Return an absolute path, a known name, or a mark for an object. A path comes before any name but demo."""
    if not isinstance(data, str | os.PathLike):
        return IN_PYTHON + "data"
    path = Path(os.path.expanduser(data))
    if data != "demo" and os.fspath(data) and os.path.exists(path):
        return os.path.abspath(path)
    name = known.name_of(data) if isinstance(data, str) else None
    if name:
        return name
    if str(data).startswith(IN_PYTHON):
        raise InputError("This run's data was given from Python. Give it again, as netcarve.resume(run, data=...).")
    raise InputError(f"There is no {os.fspath(data)!r}. {_HELP}; or one of {listing(['demo', *known.KNOWN])}.")


def read_source(data: Any, options: ReadOptions) -> Source:
    """Read a path, the name of a known data set, or a Python object."""
    source = (
        _read_location(locate(data), options) if isinstance(data, str | os.PathLike) else read_object(data, options)
    )
    for flag, value in (("--label", options.label), ("--class-depth", options.class_depth)):
        if value is not None and not source.labels_from:
            raise InputError(f"{flag} chooses the labels of picture files, and this is {source.layout}. Leave it out.")
    return targets.with_targets(source, str(options.label_kind)) if options.reads_targets else source


def _read_location(location: str, options: ReadOptions) -> Source:
    if location not in known.KNOWN:
        return _read(known.DEMO if location == "demo" else Path(location), options)
    source = _read(known.fetch(location, options), options)
    if classes := known.KNOWN[location].classes:
        for part in source.parts.values():
            part.names = [classes[int(name)] for name in part.names]
    return source


def _read(path: Path, options: ReadOptions) -> Source:
    if path.is_dir():
        return _read_folder(path, options)
    if idx.is_idx(path):
        return idx.read_idx([path], options)
    if cifar.is_cifar(path):
        return cifar.read_cifar([path], options)
    if archives.is_archive(path):
        return _read_archive(path, options)
    if parquet.is_parquet(path):
        return parquet.read_parquet(path.parent, [path], options)
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return numpy_files.read_npz(path, options)
    if suffix == ".npy":
        return numpy_files.read_npy(folders.non_pictures(path.parent), options, path)
    if suffix in tables.SUFFIXES:
        return read_pictures(path, options)
    advice = "Save it as CSV" if suffix in (".xlsx", ".xls", ".ods", ".numbers") else _HELP
    raise InputError(f"{path} is not a kind of data that netcarve reads. {advice}.")


def _read_archive(path: Path, options: ReadOptions) -> Source:
    """Read an archive's copy in the cache, but name the archive itself in messages."""
    folder, warnings = archives.unpack(path, options)

    def rename(text: str) -> str:
        return text.replace(str(folder), str(path))

    try:
        source = _read_folder(folder, options, is_in_archive=True)
    except InputError as error:
        raise InputError(" ".join([rename(str(error)), *warnings])) from error
    source.warnings = [*warnings, *map(rename, source.warnings)]
    source.labels_from = rename(source.labels_from)
    source.skipped = list(map(rename, source.skipped))
    for part in source.parts.values():
        part.files = part.files and list(map(rename, part.files))
    return source


def _read_folder(root: Path, options: ReadOptions, is_in_archive: bool = False) -> Source:
    """Find the data in a folder, or a few levels down, where archives often put it."""
    folder = root
    for _ in range(_MAX_DEPTH + 1):
        entries = folders.non_pictures(folder)
        subfolders = folders.subfolders(folder)
        if files := [path for path in entries if idx.is_idx(path)]:
            return idx.read_idx(files, options)
        if files := [path for path in entries if cifar.is_cifar(path)]:
            return cifar.read_cifar(files, options)
        places = [folder, *(path for path in subfolders if split_in(path.name) or path.name == "data")]
        if files := [path for place in places for path in folders.non_pictures(place) if parquet.is_parquet(path)]:
            return parquet.read_parquet(folder, files, options)
        if not subfolders and numpy_files.npy_files(entries):
            return numpy_files.read_npy(entries, options)
        packed = [path for path in entries if path.suffix.lower() == ".npz"]
        if not is_in_archive:
            packed += filter(archives.is_archive, entries)
        has_table = any(path.suffix.lower() in (".csv", ".tsv", ".tab", ".jsonl") for path in entries)
        if len(packed) == 1 and not (subfolders or has_table):
            return _read(packed[0], options)
        if len(subfolders) != 1 or has_table or split_in(subfolders[0].name):
            break
        folder = subfolders[0]
    return read_pictures(root, options, may_leave=not is_in_archive)
