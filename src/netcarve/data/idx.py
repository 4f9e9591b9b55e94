"""Reads IDX files, the format of MNIST and its kin."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from netcarve.data.arrays import to_source
from netcarve.data.dataset import Source
from netcarve.data.names import split_in
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError

_IDX_IMAGES = re.compile(r"(.*?)images([-._]?idx)\d(.*)", re.IGNORECASE)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(path: Path) -> bool:
    return bool(_IDX_IMAGES.fullmatch(path.name)) and path.is_file()


def read_idx(files: list[Path], options: ReadOptions) -> Source:
    splits: dict[str, Path] = {}
    for path in files:
        split = split_in(path.name) or "train"
        other = splits.setdefault(split, path)
        if _prefix(other) != _prefix(path):  # a file and its .gz are one
            raise InputError(f"{other} and {path} are both {split} pictures. Keep one data set in a folder.")
    pairs = {split: (_read(path, options), _read(_labels_of(path), options)) for split, path in splits.items()}
    return to_source("IDX files", pairs, None, options, files[0].parent)


def _prefix(path: Path) -> str:
    return re.split("images|labels", path.name.lower())[0]


def _labels_of(images: Path) -> Path:
    for path in sorted(images.parent.iterdir()):
        if re.search(r"labels[-._]?idx", path.name.lower()) and _prefix(path) == _prefix(images) and path.is_file():
            return path
    raise InputError(f"{images} has no labels. Put {_prefix(images)}labels-idx1-ubyte beside it.")


def _read(path: Path, options: ReadOptions) -> np.ndarray:
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            zeros, type_code, axes = struct.unpack(">HBB", file.read(4))
            if zeros or type_code not in _IDX_TYPES or not 1 <= axes <= 4:
                raise ValueError("it does not begin as an IDX file does")
            shape = struct.unpack(f">{axes}I", file.read(4 * axes))
            dtype = np.dtype(_IDX_TYPES[type_code])
            size = math.prod(shape) * dtype.itemsize
            options.require_room(size)
            content = bytearray()  # filled in pieces, since a damaged header may promise any size
            while chunk := file.read(1 << 20):
                content += chunk
                if len(content) > size:
                    raise ValueError(f"its header promises {size:,} bytes, and it has more")
            if len(content) < size:
                raise ValueError(f"its header promises {size:,} bytes, and it has fewer")
            return np.frombuffer(content, dtype).reshape(shape)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}. Fetch it again.") from error
