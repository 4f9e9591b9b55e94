"""A folder of class folders, with or without split folders above them."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from netcarve.data import pictures
from netcarve.data.decoding import Item
from netcarve.data.names import SPLIT_NAMES, listing, natural_order, split_in
from netcarve.errors import InputError

OF_LABELS = ("labels", "annotations", "meta", "metadata", "csv", "splits")  # folders that lie beside the pictures
_STRAYS = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "$recycle.bin"}


def _scan(folder: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as listed:
            found = [
                entry
                for entry in listed
                if not entry.name.startswith((".", "~$")) and entry.name.lower() not in _STRAYS
            ]
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return sorted(found, key=lambda entry: entry.name)


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in order, less pictures, hidden files and the system's droppings."""
    return [Path(entry) for entry in _scan(folder) if os.path.splitext(entry.name)[1].lower() not in pictures.SUFFIXES]


def picture_files(folder: Path) -> list[str]:
    """Every picture below a folder. One without a picture's suffix is known by its content."""
    return list(_walk(folder))


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    if (real := folder.resolve()) in above or (above and _holds_runs(folder)):  # a link back to a parent
        return
    for entry in _scan(folder):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from _walk(Path(entry), (*above, real))
        elif _is_picture(entry.path):
            yield entry.path


def _loose(folder: Path) -> int:
    return sum(_is_picture(entry.path) for entry in _scan(folder))


def _has_classes(folder: Path) -> bool:
    """Rather than being one, with a subfolder or two."""
    return bool(inside := subfolders(folder)) and _loose(folder) <= sum(len(_scan(path)) for path in inside)


def _is_picture(path: str) -> bool:
    if not os.path.isfile(path) and os.path.exists(path):  # a pipe would never end
        return False
    with suppress(InputError):
        return os.path.splitext(path)[1].lower() in pictures.SUFFIXES or bool(pictures.peek(Item(path, "")))
    return False


def subfolders(folder: Path) -> list[Path]:
    # A run folder, or a folder of them, is never a class: it appears when the data is given as ".".
    inside = (Path(entry) for entry in _scan(folder) if not entry.is_file(follow_symlinks=False))
    return [path for path in inside if os.path.isdir(path) and not _holds_runs(path)]


def _holds_runs(folder: Path) -> bool:
    return os.path.exists(folder / "events.jsonl") or (folder.name == "runs" and any(folder.glob("*/events.jsonl")))


def _unwrapped(folder: Path) -> Path:
    """An archive often unpacks into a folder of its own, as in train/train/cat."""
    inside = subfolders(folder)
    return (
        _unwrapped(inside[0]) if len(inside) == 1 and not inside[0].is_symlink() and subfolders(inside[0]) else folder
    )


def _by_split(folders: list[Path]) -> dict[str, Path]:
    """A word such as train within a longer name counts only beside another split, or it might be a class."""
    loosely = len({split_in(path.name) for path in folders} - {None}) > 1
    splits: dict[str, Path] = {}
    for path in folders:
        split = split_in(path.name) if loosely else SPLIT_NAMES.get(path.name.lower())
        if split and (other := splits.setdefault(split, path)) != path:
            raise InputError(f"{other} and {path} name the same split. Merge them, or rename one.")
    return splits


def _holds_only_splits(folder: Path) -> bool:
    return bool(inside := subfolders(folder)) and all(path.name.lower() in SPLIT_NAMES for path in inside)


def _is_data_set(folder: Path, alone: bool) -> bool:
    inside = subfolders(folder)
    is_split = len(inside) > 1 and _holds_only_splits(folder) and any(map(subfolders, inside))
    return not folder.is_symlink() and (is_split or (alone and bool(inside)))


def _class_folders(root: Path, warnings: list[str]) -> dict[str, list[tuple[str, Path]]]:
    """For each split, the classes with their folders."""
    inside = [path for path in subfolders(root) if any(_walk(path))]
    are_splits = len({split_in(path.name) for path in inside} - {None}) == len(inside)
    if len(inside) > 1 and not are_splits and all(map(_holds_only_splits, inside)):  # cat/train, cat/test
        found: dict[str, list[tuple[str, Path]]] = {}
        for folder in inside:
            for split, path in _by_split(subfolders(folder)).items():
                found.setdefault(split, []).append((folder.name, path))
            _warn_of_loose(folder, warnings)
        return found
    if any(_has_classes(path) for path in inside if split_in(path.name)) and (splits := _by_split(inside)):
        if others := [path.name for path in inside if path not in splits.values()]:
            warnings.append(f"Folders beside the splits are not used: {listing(others)}.")
        tops = {split: _unwrapped(path) for split, path in splits.items()}
    elif len(own := [path for path in inside if _is_data_set(path, alone=len(inside) == 1)]) == 1:
        if others := [path.name for path in inside if path not in own]:
            warnings.append(f"Folders beside {own[0].name} are not used: {listing(others)}.")
        return _class_folders(own[0], warnings)
    elif len(inside) > 1 and are_splits:
        raise InputError(f"{inside[0]} has no class folders. Put each class's pictures in a folder inside it.")
    else:
        tops = {"train": root}  # "train" may be a class, beside "car" and "ship"
    for top in tops.values():
        _warn_of_loose(top, warnings)
    return {split: [(path.name, path) for path in subfolders(top)] for split, top in tops.items()}


def _warn_of_loose(folder: Path, warnings: list[str]) -> None:
    if loose := _loose(folder):
        warnings.append(f"Pictures directly in {folder} have no class and are not used: {loose}.")


def by_folders(root: Path, warnings: list[str]) -> dict[str, list[Item]]:
    found = {}
    for split, folders in _class_folders(root, warnings).items():
        classes: dict[str, list[str]] = {}
        for name, path in folders:  # macOS stores an accent apart from its letter
            classes.setdefault(unicodedata.normalize("NFC", name), []).extend(picture_files(path))
            if split == "train" and len(folders) < 4 and len(inner := subfolders(path)) > 1 and not _loose(path):
                names = listing([folder.name for folder in inner], 3)
                warnings.append(
                    f"All of {path} is one class. If the classes are its folders ({names}), give it as the data."
                )
        if empty := [name for name, files in classes.items() if not files]:
            warnings.append(f"Folders of the {split} split without pictures are not classes: {listing(empty)}.")
        found[split] = [Item(file, name) for name in natural_order(classes) for file in classes[name]]
    return found
