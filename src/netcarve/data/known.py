"""Public data sets by name: a copy on this machine, or else one download."""

import hashlib
import http.client
import os
import urllib.request
from pathlib import Path
from typing import NamedTuple

import filelock

from netcarve.data import cache
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError
from netcarve.files import atomic

DEMO = Path(__file__).with_name("demo.npz")
_IDX = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
_TIMEOUT, _LARGEST = 30, 1_000_000_000


class Known(NamedTuple):
    address: str
    checksums: dict[str, str]  # MD5, as the authors publish them
    copies: tuple[str, ...]  # where other programs leave it
    classes: tuple[str, ...] = ()  # if its files do not name them


KNOWN = {
    "mnist": Known(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        dict(
            zip(
                _IDX,
                (
                    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
                    "d53e105ee54ea40749a09fcbcd1e9432",
                    "9fb629c4189551a2d022fa330f9573f3",
                    "ec29112dd5afa0611ce80d1b7f02629c",
                ),
            )
        ),
        ("data/MNIST/raw",),
    ),
    "fashion-mnist": Known(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        dict(
            zip(
                _IDX,
                (
                    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
                    "25c81989df183df01b3e8a0aad5dffbe",
                    "bef4ecab320f06d8554ea6380940ec79",
                    "bb300cfdad3c16e7a12a480ee83cd310",
                ),
            )
        ),
        ("data/FashionMNIST/raw", "/usr/share/datasets/fashion-mnist"),
        ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    "cifar10": Known(
        "https://www.cs.toronto.edu/~kriz", {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}, ("data",)
    ),
    "cifar100": Known(
        "https://www.cs.toronto.edu/~kriz", {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"}, ("data",)
    ),
}


def name_of(text: str) -> str | None:
    """However it is hyphenated."""
    plain = text.lower().replace("-", "").replace("_", "")
    return next((name for name in ("demo", *KNOWN) if name.replace("-", "") == plain), None)


def _is_whole(path: Path, checksum: str) -> bool:
    try:
        with path.open("rb") as file:
            found = hashlib.md5(usedforsecurity=False)
            while block := file.read(1 << 20):
                found.update(block)
    except OSError:
        return False
    return found.hexdigest() == checksum


def fetched(name: str, wanted: ReadOptions) -> Path:
    """Its archive, or the folder of its files."""
    known = KNOWN[name]
    for folder in map(Path.absolute, map(Path, known.copies)):  # Debian compresses anew, so no checksum would hold
        if all(os.path.isfile(folder / file) for file in known.checksums):
            break
    else:
        folder = cache.root() / name
        if not all(_is_whole(folder / file, checksum) for file, checksum in known.checksums.items()):
            with filelock.FileLock((folder := cache.writable(name)) / ".lock"):
                for file, checksum in known.checksums.items():
                    if not _is_whole(folder / file, checksum):
                        _download(name, folder / file, wanted)
    return folder / next(iter(known.checksums)) if len(known.checksums) == 1 else folder


def _download(name: str, path: Path, wanted: ReadOptions) -> None:
    known, mirror = KNOWN[name], os.environ.get("NETCARVE_MIRROR")
    address = f"{mirror.rstrip('/')}/{name}" if mirror else known.address
    way_out = (
        f"Put {', '.join(known.checksums)} from {known.address}/ into {cache.root() / name}, or give their folder."
    )
    with atomic(path) as file:
        try:
            with urllib.request.urlopen(f"{address}/{path.name}", timeout=_TIMEOUT) as answer:
                total, found = int(answer.headers.get("Content-Length") or 0), hashlib.md5(usedforsecurity=False)
                while file.tell() < _LARGEST and (block := answer.read(1 << 16)):
                    found.update(block)
                    file.write(block)
                    wanted.progress(f"downloading {path.name}", file.tell() / total if total else 0)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InputError(f"{name} cannot be downloaded ({getattr(error, 'reason', error)}). {way_out}") from error
        if found.hexdigest() != known.checksums[path.name]:
            raise InputError(f"{address}/{path.name} arrived with the wrong checksum. Try again. Or: {way_out}")
