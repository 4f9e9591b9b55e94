"""Recognises what a user's DATA is, and reads it."""

import os
from pathlib import Path

from netcarve.data import cifar, folders, idx
from netcarve.data.arrays import read_npz
from netcarve.data.dataset import Source, Wanted, listing
from netcarve.errors import InputError

KNOWN = {"demo": Path(__file__).with_name("demo.npz")}


def locate(data: str | os.PathLike[str]) -> str:
    """A known name as it is, or an absolute path. For a folder with a known name, write ./demo."""
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"data must be a path or a known name, not a {type(data).__name__}. Save arrays as .npz.")
    if data in KNOWN:
        return str(data)
    path = Path(data).expanduser()
    if not (os.fspath(data) and os.path.exists(path)):
        raise InputError(f"There is no {os.fspath(data)!r}. Give a folder, an .npz file, or {listing(list(KNOWN))}.")
    return os.path.abspath(path)


def read_source(data: str | os.PathLike[str], wanted: Wanted, threads: int = 1) -> Source:
    place = locate(data)
    path = KNOWN.get(place, Path(place))
    if path.is_dir():
        return _read_files(path, wanted) or folders.read_folders(path, wanted, threads)
    if idx.is_idx(path):
        return idx.read_idx([path], wanted)
    if cifar.is_cifar(path):
        return cifar.read_cifar([path], wanted)
    if path.suffix.lower() == ".npz":
        return read_npz(path, wanted)
    raise InputError(
        f"{path} is not a kind of data that netcarve reads. Give a folder of class folders (unpack an "
        "archive first), a folder of IDX or CIFAR files, or an .npz file."
    )


def _read_files(folder: Path, wanted: Wanted, depth: int = 2) -> Source | None:
    """Read a data set kept in a few files, perhaps a folder or two down, as archives unpack."""
    inside = folders.entries(folder)
    if files := [path for path in inside if idx.is_idx(path)]:
        return idx.read_idx(files, wanted)
    if files := [path for path in inside if cifar.is_cifar(path)]:
        return cifar.read_cifar(files, wanted)
    below = [path for path in inside if path.is_dir()]
    archives = [path for path in inside if path.suffix.lower() == ".npz"]
    if len(archives) == 1 and not below:
        return read_npz(archives[0], wanted)
    return _read_files(below[0], wanted, depth - 1) if len(below) == 1 and depth else None
