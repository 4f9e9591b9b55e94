"""Reads .npz and .npy files, whose arrays are told apart by their names."""

import re
import tokenize
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from netcarve.data.arrays import to_source
from netcarve.data.dataset import Source
from netcarve.data.names import SPLIT_NAMES, as_text, listing
from netcarve.data.read_options import ReadOptions
from netcarve.data.stores import Mapped, Store
from netcarve.errors import InputError

_ROLES = {
    **dict.fromkeys(["x", "images", "image", "imgs", "data", "inputs", "arr0"], "pictures"),
    **dict.fromkeys(["y", "labels", "label", "targets", "target", "arr1"], "labels"),
}
# From an array's name, such as x, x_train or train_x, to its split and its role.
_KEYS = {name: ("train", role) for name, role in _ROLES.items()} | {
    key: (split, role)
    for name, role in _ROLES.items()
    for word, split in SPLIT_NAMES.items()
    for key in (name + word, word + name)
}
_NAME_KEYS = ("classes", "classnames", "labelnames")
_NPZ_HELP = "Save it as np.savez(path, x=images, y=labels), or with x_train, y_train, x_test and y_test."
_NPY_HELP = "Save x.npy and y.npy, or x_train.npy, y_train.npy, x_test.npy and y_test.npy."
_PICKLED = (
    "holds pickled Python objects, which are never loaded because they can run code. "
    "Save plain arrays: numbers for pictures, and numbers or labels.astype(str) for labels."
)


def read_npz(path: Path, options: ReadOptions) -> Source:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {_key(info.filename): info for info in archive.infolist()}
            used = {key: info for key, info in members.items() if key in _KEYS or key in _NAME_KEYS}
            options.require_room(sum(info.file_size for info in used.values()))
            arrays = {key: np.lib.format.read_array(archive.open(i), allow_pickle=False) for key, i in used.items()}
    except InputError:
        raise
    except Exception as error:  # zipfile and NumPy's parser of headers fail in many ways
        if "allow_pickle" in str(error):
            raise InputError(f"{path} {_PICKLED}") from error
        raise InputError(f"{path} is not a readable .npz file ({error}). {_NPZ_HELP}") from error
    contents = [info.filename.removesuffix(".npy") for info in members.values()]
    return _pair_up(".npz file", arrays, contents, options, path, _NPZ_HELP)


def _key(name: str) -> str:
    return re.sub(r"\.npy$|[-_ ]", "", name.lower())


def npy_files(paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() == ".npy"]


def _file_key(path: Path) -> str | None:
    """Return the array that a file's name stands for, after a prefix of up to two words, as in cats_x.npy."""
    keys = (_key(path.name.split("_", words)[-1]) for words in (0, 1, 2))
    return next((key for key in keys if key in _KEYS or key in _NAME_KEYS), None)


def read_npy(paths: Sequence[Path], options: ReadOptions, chosen: Path | None = None) -> Source:
    """Read the .npy files among `paths`. With `chosen`, read only those that share that file's prefix."""
    files = npy_files(paths)
    keys = {path: _file_key(path) for path in files}
    if chosen and keys.get(chosen):
        prefix = _key(chosen.name).removesuffix(keys[chosen] or "")
        keys = {path: key for path, key in keys.items() if key and _key(path.name) == prefix + key}
    elif chosen:
        keys = {}
    arrays: dict[str, Any] = {}
    for path, key in keys.items():
        if key in arrays:
            raise InputError(f"{path.parent} has several files like {path.name}. Give one of them as the data.")
        if key:
            arrays[key] = _open_npy(path)
    folder = (chosen or files[0]).parent
    return _pair_up(".npy files", arrays, [path.name for path in files], options, folder, _NPY_HELP)


def _open_npy(path: Path) -> Store:
    try:
        array = np.lib.format.open_memmap(path, "r")
        if array.ndim < 3 or not array.flags.c_contiguous or not array.size:
            return np.asarray(array)
        with path.open("rb") as file:
            return Mapped(file, array.shape, array.dtype, array.offset)
    except (OSError, EOFError, ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        cause = _PICKLED if "Python objects" in str(error) else f"is not a readable .npy file ({error}). {_NPY_HELP}"
        raise InputError(f"{path} {cause}") from error


def _pair_up(
    layout: str, arrays: dict[str, Any], contents: list[str], options: ReadOptions, origin: Path, advice: str
) -> Source:
    splits: dict[str, dict[str, Any]] = {}
    for key in arrays.keys() & _KEYS.keys():
        split, role = _KEYS[key]
        if role in splits.setdefault(split, {}):
            raise InputError(f"{origin} has two arrays of {split} {role}. Keep one.")
        splits[split][role] = arrays[key]
    if not splits or any(len(roles) < 2 for roles in splits.values()):
        raise InputError(
            f"{origin} needs pictures and labels for each split, but holds {listing(contents) or 'nothing'}. {advice}"
        )
    name_arrays = [arrays[key] for key in _NAME_KEYS if key in arrays and arrays[key].ndim]
    names = [as_text(name) for name in name_arrays[0][:].ravel()] if name_arrays else None
    pairs = {split: (splits[split]["pictures"], splits[split]["labels"]) for split in sorted(splits)}
    source = to_source(layout, pairs, names, options, origin)
    named = [name for name in contents if re.search("split|fold|train|val|test|label|class", name.lower())]
    if unused := [name for name in named if _key(name) not in arrays and not _file_key(Path(name))]:
        source.warnings.append(f"Arrays that are not used: {listing(unused)}. {advice}")
    return source
