"""Pictures and labels held in arrays, and the .npz and .npy files that store them."""

import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netcarve.data import pictures, stores
from netcarve.data.dataset import Part, Shape, Source, sample_positions
from netcarve.data.names import SPLIT_NAMES, listing, natural_order
from netcarve.data.pickles import text
from netcarve.data.read_options import DataPreview, ReadOptions
from netcarve.data.stores import Mapped, Store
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
_NPY_HELP = "Save x.npy and y.npy, or x_train.npy, y_train.npy, x_test.npy and y_test.npy."
_PICKLED = (
    "holds pickled Python objects, which are never loaded because they can run code. "
    "Save plain arrays: numbers for pictures, and numbers or labels.astype(str) for labels."
)


def read_npz(path: Path, wanted: ReadOptions) -> Source:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {_key(info.filename): info for info in archive.infolist()}
            used = {key: info for key, info in members.items() if key in _KEYS or key in _NAME_KEYS}
            wanted.require_room(sum(info.file_size for info in used.values()))
            arrays = {key: np.lib.format.read_array(archive.open(i), allow_pickle=False) for key, i in used.items()}
    except InputError:
        raise
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{path} {_PICKLED}") from error
        raise InputError(f"{path} is not a readable .npz file ({error}). {_NPZ_HELP}") from error
    held = [info.filename.removesuffix(".npy") for info in members.values()]
    return _paired(".npz file", arrays, held, wanted, path, _NPZ_HELP)


def _key(name: str) -> str:
    return re.sub(r"\.npy$|[-_ ]", "", name.lower())


def npy_files(paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() == ".npy"]


def read_npy(beside: Sequence[Path], wanted: ReadOptions, given: Path | None = None) -> Source:
    """Files named as the arrays of an .npz file are, after any start that they share, as in cats_x.npy."""
    files = npy_files(beside)
    keys = {
        path: next((k for n in (0, 1, 2) if (k := _key(path.name.split("_", n)[-1])) in (*_KEYS, *_NAME_KEYS)), None)
        for path in files
    }
    if given and keys.get(given):
        start = _key(given.name).removesuffix(keys[given] or "")
        keys = {path: key for path, key in keys.items() if key and _key(path.name) == start + key}
    arrays: dict[str, Any] = {}
    for path, key in keys.items() if not given or keys.get(given) else ():
        if key and arrays.setdefault(key, array := _mapped(path)) is not array:
            raise InputError(f"{path.parent} has several files like {path.name}. Give one of them as the data.")
    return _paired(".npy files", arrays, [path.name for path in files], wanted, (given or files[0]).parent, _NPY_HELP)


def _mapped(path: Path) -> Store:
    try:
        array = np.lib.format.open_memmap(path, "r")
        if array.ndim < 3 or not array.flags.c_contiguous or not array.size:
            return np.asarray(array)
        with path.open("rb") as file:
            return Mapped(file, array.shape, array.dtype, array.offset)
    except (OSError, EOFError, ValueError, SyntaxError, tokenize.TokenError) as error:
        cause = _PICKLED if "Python objects" in str(error) else f"is not a readable .npy file ({error}). {_NPY_HELP}"
        raise InputError(f"{path} {cause}") from error


def _paired(
    layout: str, arrays: dict[str, Any], held: list[str], wanted: ReadOptions, origin: Path, advice: str
) -> Source:
    found: dict[str, dict[int, Any]] = {}
    for key in arrays.keys() & _KEYS.keys():
        split, role = _KEYS[key]
        if found.setdefault(split, {}).setdefault(role, arrays[key]) is not arrays[key]:
            raise InputError(f"{origin} has two arrays of {split} {('pictures', 'labels')[role]}. Keep one.")
    if not found or any(len(pair) < 2 for pair in found.values()):
        raise InputError(
            f"{origin} needs pictures and labels for each split, but holds {listing(held) or 'nothing'}. {advice}"
        )
    names = next(
        ([text(name) for name in arrays[key][:].ravel()] for key in _NAME_KEYS if key in arrays and arrays[key].ndim),
        None,
    )
    return to_source(
        layout, {split: (found[split][0], found[split][1]) for split in sorted(found)}, names, wanted, origin
    )


def require_pictures(images: Store, split: str, origin: object) -> None:
    if images.ndim not in (3, 4) or images.dtype.kind not in "buif" or 0 in images.shape[1:]:
        raise InputError(
            f"The {split} pictures of {origin} are {images.dtype} of shape {images.shape}. "
            "Reshape them to numbers of N x H x W, N x H x W x C or N x C x H x W."
        )


def to_source(
    layout: str,
    pairs: Mapping[str, tuple[Store, np.ndarray]],
    names: Sequence[str] | None,
    wanted: ReadOptions,
    origin: object,
    any_range: bool = False,
) -> Source:
    """Bring each split's pictures to N x H x W x C bytes, by rules that the training split decides."""
    for split, (images, labels) in pairs.items():
        require_pictures(images, split, origin)
        if labels.shape[:1] != images.shape[:1]:
            raise InputError(
                f"{origin} has {len(images)} {split} pictures, but labels of shape {labels.shape}. "
                "Give each picture one label."
            )
    if not (pairs := {split: pair for split, pair in pairs.items() if len(pair[0])}):
        raise InputError(f"{origin} holds no pictures.")
    codes = {split: numbered(labels[:], names, origin) for split, (_, labels) in pairs.items()}
    first, warnings = "train" if "train" in pairs else next(iter(pairs)), list[str]()
    scales = scales_of(
        {split: images for split, (images, _) in pairs.items()}, first, origin, warnings if any_range else None
    )

    def converted(split: str, images: np.ndarray, shape: Shape) -> np.ndarray:
        return pictures.conform(scales[split].bytes(channels_last(images)), shape, wanted.resize)

    given, (_, height, width, channels) = pairs[first][0], channels_last(pairs[first][0][:1]).shape
    wanted.require_few(classes := len(np.unique(codes[first][0])))
    some = given[sample_positions(len(given), DataPreview.SAMPLE)]
    glance = DataPreview.of(
        np.array([[channels, height, width]]), classes, lambda side: converted(first, some, (3, side, side)), len(given)
    )
    shape, parts = wanted.shape_for(glance), {}
    in_memory = wanted.has_room(sum(len(images) for images, _ in pairs.values()) * math.prod(shape))
    for split, (images, _) in pairs.items():
        form = (len(images), *shape[1:], shape[0])
        if (
            isinstance(images, np.ndarray)
            and images.dtype == np.uint8
            and (view := channels_last(images)).shape == form
        ):
            is_ready = view.flags.c_contiguous and view.flags.writeable
        else:
            is_ready = False
        made = (converted(split, chunk, shape) for chunk in stores.chunks(images))
        parts[split] = Part(view if is_ready else stores.collect(made, form, in_memory), *codes[split])
    return Source(layout, parts, warnings, glance.sizes)


def scales_of(
    values: Mapping[str, Store], first: str, origin: object, warnings: list[str] | None
) -> dict[str, "Scale"]:
    """Each split has its own, unless the first is normalised: then all must be, alike."""
    before = len(warnings or ())
    own = Scale.of(values[first], origin, warnings)
    shared = len(warnings or ()) > before
    return {split: own if shared or split == first else Scale.of(values[split], origin) for split in values}


def channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    first, last = images.shape[1], images.shape[3]
    is_last = last in (1, 3) if (first in (1, 3)) != (last in (1, 3)) else last <= first
    return images if is_last else images.transpose(0, 2, 3, 1)


class Scale(NamedTuple):
    """The values that stand for black and for white."""

    low: float
    high: float

    @staticmethod
    def of(images: Store, origin: object, warnings: list[str] | None = None) -> "Scale":
        """With `warnings`, any finite range will do, as a Dataset that normalises has."""
        if images.dtype == np.uint8:
            return Scale(0, 255)
        ends = np.array([(chunk.min(), chunk.max()) for chunk in stores.chunks(images)], float)
        low, high = float(ends.min()), float(ends.max())
        sixteen_bits = images.dtype.kind == "u" and images.dtype.itemsize == 2 and high > 255
        full = 65535 if sixteen_bits else 1 if high <= 1.01 else 255
        if -0.01 * full <= low <= high <= 1.01 * full and (full != 255 or low >= (0 if high < 8 else -0.5)):
            return Scale(0, full)
        if warnings is None or not 0 < high - low < math.inf:
            raise InputError(
                f"The pixels of {origin} run from {low:g} to {high:g}. Scale them to 0..1 or 0..255; "
                "netcarve normalises them itself."
            )
        warnings.append(
            f"The pixels run from {low:g} to {high:g}, so the model takes (x - {low:g}) / {high - low:g}. For a model "
            "that takes ordinary pictures, leave the normalisation out: netcarve does its own."
        )
        return Scale(low, high)

    def bytes(self, images: np.ndarray) -> np.ndarray:
        if images.dtype == np.uint8:
            return images
        return (
            ((images.astype(np.float32) - self.low) * (255 / (self.high - self.low)))
            .round()
            .clip(0, 255)
            .astype(np.uint8)
        )


def numbered(labels: np.ndarray, names: Sequence[str] | None, origin: object) -> tuple[np.ndarray, list[str]]:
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
