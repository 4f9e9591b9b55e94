"""Pictures and labels held in arrays, and the .npz files that store them."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netcarve.data import pictures
from netcarve.data.dataset import SPLIT_NAMES, Part, Source, Wanted, listing, natural_order
from netcarve.data.pickles import text
from netcarve.errors import InputError

_ROLES = {
    **dict.fromkeys(["x", "images", "image", "imgs", "data", "inputs", "arr0"], 0),
    **dict.fromkeys(["y", "labels", "label", "targets", "target", "arr1"], 1),
}
_KEYS = {role: ("train", index) for role, index in _ROLES.items()} | {
    key: (split, index)
    for role, index in _ROLES.items()
    for word, split in SPLIT_NAMES.items()
    for key in (role + word, word + role)
}
_NAME_KEYS = ("classes", "classnames", "labelnames")
_NPZ_HELP = "Save it as np.savez(path, x=images, y=labels), or with x_train, y_train, x_test and y_test."


def read_npz(path: Path, wanted: Wanted) -> Source:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {re.sub(r"\.npy$|[-_ ]", "", info.filename.lower()): info for info in archive.infolist()}
            used = {key: info for key, info in members.items() if key in _KEYS or key in _NAME_KEYS}
            wanted.require_room(sum(info.file_size for info in used.values()))
            arrays = {key: np.lib.format.read_array(archive.open(i), allow_pickle=False) for key, i in used.items()}
    except InputError:
        raise
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds pickled Python objects, which are never loaded because they can run code. "
                "Save plain arrays: numbers for pictures, and numbers or labels.astype(str) for labels."
            ) from error
        raise InputError(f"{path} is not a readable .npz file ({error}). {_NPZ_HELP}") from error
    found: dict[str, dict[int, np.ndarray]] = {}
    for key in arrays.keys() & _KEYS.keys():
        split, role = _KEYS[key]
        if found.setdefault(split, {}).setdefault(role, arrays[key]) is not arrays[key]:
            raise InputError(f"{path} has two arrays of {split} {('pictures', 'labels')[role]}. Keep one.")
    if not found or any(len(pair) < 2 for pair in found.values()):
        held = listing([info.filename.removesuffix(".npy") for info in members.values()]) or "nothing"
        raise InputError(f"{path} needs pictures and labels for each split, but holds {held}. {_NPZ_HELP}")
    names = next(([text(name) for name in arrays[key].ravel()] for key in _NAME_KEYS if key in arrays), None)
    pairs = {split: (found[split][0], found[split][1]) for split in sorted(found)}
    return Source(".npz file", to_parts(pairs, names, wanted, path))


def to_parts(
    pairs: dict[str, tuple[np.ndarray, np.ndarray]], names: Sequence[str] | None, wanted: Wanted, origin: Path
) -> dict[str, Part]:
    """Bring each split's pictures to N x H x W x C bytes, by rules that the training split decides."""
    for split, (images, labels) in pairs.items():
        if images.ndim not in (3, 4) or images.dtype.kind not in "buif" or 0 in images.shape[1:]:
            raise InputError(
                f"The {split} pictures of {origin} are {images.dtype} of shape {images.shape}. "
                "Reshape them to numbers of N x H x W, N x H x W x C or N x C x H x W."
            )
        if labels.shape[:1] != images.shape[:1]:
            raise InputError(
                f"{origin} has {len(images)} {split} pictures, but labels of shape {labels.shape}. "
                "Give each picture one label."
            )
    if not (pairs := {split: pair for split, pair in pairs.items() if len(pair[0])}):
        raise InputError(f"{origin} holds no pictures.")
    first = pairs.get("train", next(iter(pairs.values())))[0]
    _, height, width, channels = _channels_last(first).shape
    shape = (wanted.channels or channels, *(wanted.size or pictures.default_size([(height, width)])))
    wanted.require_room(sum(len(images) for images, _ in pairs.values()) * int(np.prod(shape)))
    return {
        split: Part(pictures.conform(_bytes(_channels_last(images), origin), shape), *_labels(labels, names, origin))
        for split, (images, labels) in pairs.items()
    }


def _channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    first, last = images.shape[1], images.shape[3]
    is_last = last in (1, 3) if (first in (1, 3)) != (last in (1, 3)) else last <= first
    return images if is_last else images.transpose(0, 2, 3, 1)


def _bytes(images: np.ndarray, origin: Path) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    low, high = float(images.min()), float(images.max())
    sixteen_bits = images.dtype.kind == "u" and images.itemsize == 2 and high > 255
    full = 65535 if sixteen_bits else 1 if high <= 1.01 else 255
    if not -0.01 * full <= low <= high <= 1.01 * full or (full == 255 and low < -0.5):
        raise InputError(
            f"The pixels of {origin} run from {low:g} to {high:g}. Scale them to 0..1 or 0..255; "
            "netcarve normalises them itself."
        )
    result = np.empty(images.shape, np.uint8)
    for start in range(0, len(images), 256):
        part = images[start : start + 256].astype(np.float32)
        result[start : start + 256] = (part * (255 / full)).round().clip(0, 255)
    return result


def _labels(labels: np.ndarray, names: Sequence[str] | None, origin: Path) -> tuple[np.ndarray, list[str]]:
    numeric = labels.dtype.kind in "buif"
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and numeric and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1 or (numeric and not (np.isfinite(labels).all() and (labels % 1 == 0).all())):
        raise InputError(
            f"The labels of {origin} ({labels.dtype}, shape {labels.shape}) are not one class per picture. "
            "Use whole numbers, text or one-hot rows."
        )
    if numeric and names is not None:
        if labels.min() < 0 or labels.max() >= len(names):
            raise InputError(
                f"{origin} names {len(names)} classes, but its labels run from {labels.min()} to "
                f"{labels.max()}. Number them from 0, or remove the names."
            )
        return labels.astype(np.int64), list(names)
    values, codes = np.unique(labels.astype(np.int64) if numeric else labels, return_inverse=True)
    names = [text(value) for value in values]
    ordered = natural_order(set(names))
    position = {name: index for index, name in enumerate(ordered)}
    return np.array([position[name] for name in names])[codes], ordered
