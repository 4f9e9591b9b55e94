"""A folder of class folders, with or without split folders above them."""

import os
import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from netcarve.data import pictures
from netcarve.data.dataset import SPLIT_NAMES, Part, Shape, Source, Wanted, listing, natural_order
from netcarve.errors import InputError

_STRAYS = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}
_CHUNK = 64


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in order, less hidden files and the system's droppings."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return [folder / name for name in names if not name.startswith(".") and name.lower() not in _STRAYS]


def picture_files(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """Every picture below a folder. One without a picture's suffix is known by its content."""
    if (real := folder.resolve()) in above:  # a link back to a parent
        return []
    found = []
    for path in entries(folder):
        if path.is_dir():
            found += picture_files(path, (*above, real))
        elif _is_picture(path):
            found.append(path)
    return found


def _is_picture(path: Path) -> bool:
    if path.suffix.lower() in pictures.SUFFIXES:
        return True
    return path.is_file() and not isinstance(_attempt(pictures.peek, path), InputError)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except InputError as error:
        return error.with_traceback(None)


def _subfolders(folder: Path) -> list[Path]:
    # A run folder, or a folder of them, is never a class: it appears when the data is given as ".".
    return [path for path in entries(folder) if path.is_dir() and not _holds_runs(path)]


def _holds_runs(folder: Path) -> bool:
    return (folder / "events.jsonl").exists() or (folder.name == "runs" and any(folder.glob("*/events.jsonl")))


def _split_folders(root: Path, warnings: list[str]) -> dict[str, Path]:
    inside = _subfolders(root)
    named = [path for path in inside if path.name.lower() in SPLIT_NAMES]
    if not any(_subfolders(path) for path in named):  # "train" may be a class, beside "car" and "ship"
        if len(inside) == 1 and _subfolders(inside[0]):  # an archive unpacked into a folder of its own
            return _split_folders(inside[0], warnings)
        if len(named) == len(inside) > 1:
            raise InputError(f"{named[0]} has no class folders. Put each class's pictures in a folder inside it.")
        return {"train": root}
    splits: dict[str, Path] = {}
    for path in named:
        if (other := splits.setdefault(SPLIT_NAMES[path.name.lower()], path)) != path:
            raise InputError(f"{other} and {path} name the same split. Merge them, or rename one.")
    if others := [path.name for path in inside if path not in named]:
        warnings.append(f"Folders beside the splits are not used: {listing(others)}.")
    return splits


def _labelled_files(folder: Path, warnings: list[str]) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    for path in _subfolders(folder):  # macOS stores an accent apart from its letter
        classes.setdefault(unicodedata.normalize("NFC", path.name), []).extend(picture_files(path))
    if loose := sum(not path.is_dir() and _is_picture(path) for path in entries(folder)):
        warnings.append(f"Pictures directly in {folder} have no class and are not used: {loose}.")
    if empty := [name for name, files in classes.items() if not files]:
        warnings.append(f"Folders in {folder} without pictures are not classes: {listing(empty)}.")
    return {name: classes[name] for name in natural_order(classes) if classes[name]}


def read_folders(root: Path, wanted: Wanted, threads: int) -> Source:
    warnings: list[str] = []
    with pictures.quiet_decoders():
        found = {split: _labelled_files(path, warnings) for split, path in _split_folders(root, warnings).items()}
        files = {split: [f for group in classes.values() for f in group] for split, classes in found.items()}
        if not any(files.values()):
            raise InputError(
                f"No labelled pictures in {root}. Give it one folder per class, such as {root / 'cat' / '1.jpg'}, "
                "or use IDX files, CIFAR's binary files or an .npz file."
            )
        shape = _shape(files.get("train") or max(files.values(), key=len), wanted)
        if wanted.vet and found.get("train"):
            wanted.vet(shape, len(found["train"]))
        wanted.require_room(sum(map(len, files.values())) * int(np.prod(shape)))
        parts: dict[str, Part] = {}
        problems: list[str] = []
        for split, classes in found.items():
            images, failed = read_files(files[split], shape, threads)
            labels = np.repeat(np.arange(len(classes)), [len(group) for group in classes.values()])
            problems += failed.values()
            if len(images):
                parts[split] = Part(images, np.delete(labels, list(failed)), list(classes))
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        warnings.append(f"Unreadable pictures skipped: {len(problems)}. {'; '.join(problems[:5])}{more}.")
    if not parts:
        raise InputError(f"{warnings[-1]} None is left: convert them to JPEG or PNG.")
    return Source("class folders", parts, warnings)


def _shape(files: Sequence[Path], wanted: Wanted) -> Shape:
    if wanted.size and wanted.channels:
        return wanted.channels, *wanted.size
    seen = [_attempt(pictures.peek, path) for path in files]
    if not (shapes := [shape for shape in seen if not isinstance(shape, InputError)]):
        raise InputError(f"No picture can be read: {seen[0]}. Convert them to JPEG or PNG.")
    size = wanted.size or pictures.default_size([shape[1:] for shape in shapes])
    return wanted.channels or max(shape[0] for shape in shapes), *size


def read_files(files: Sequence[Path], shape: Shape, threads: int) -> tuple[np.ndarray, dict[int, str]]:
    """The pictures that can be read, in order, and why each of the others cannot, by its position."""
    images = np.empty((len(files), shape[1], shape[2], shape[0]), np.uint8)
    failed: dict[int, str] = {}

    def read_chunk(first: int) -> None:
        for index in range(first, min(first + _CHUNK, len(files))):
            try:
                images[index] = pictures.read(files[index], shape)
            except InputError as error:
                failed[index] = str(error)

    pool = ThreadPoolExecutor(threads)
    try:
        list(pool.map(read_chunk, range(0, len(files), _CHUNK)))
    finally:
        pool.shutdown(cancel_futures=True)
    kept = [index for index in range(len(files)) if index not in failed]
    for position, index in enumerate(kept):  # close the gaps in place, as a copy would double the memory
        if position != index:
            images[position] = images[index]
    return images[: len(kept)], dict(sorted(failed.items()))
