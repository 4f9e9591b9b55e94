"""Labels pictures by their class folders, with or without split folders above them."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from netcarve.data import pictures
from netcarve.data.names import SPLIT_NAMES, listing, natural_order, split_in
from netcarve.data.pictures import Item
from netcarve.errors import InputError

LABEL_FOLDERS = ("labels", "annotations", "meta", "metadata", "csv", "splits")  # folders that lie beside the pictures
_IGNORED = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "$recycle.bin"}


def _scan(folder: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith((".", "~$"))]
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return sorted((entry for entry in visible if entry.name.lower() not in _IGNORED), key=lambda entry: entry.name)


def non_pictures(folder: Path) -> list[Path]:
    """List a folder in order, without pictures, hidden files and the system's own files."""
    return [Path(entry) for entry in _scan(folder) if not pictures.has_suffix(entry.name)]


def picture_files(folder: Path) -> list[str]:
    """List every picture below a folder. One without a picture's suffix is known by its content."""
    return list(_walk(folder))


def _walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    real = folder.resolve()
    if real in ancestors or (ancestors and _holds_runs(folder)):  # a link back to a parent, or a run folder
        return
    for entry in _scan(folder):
        is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
        if is_folder:
            yield from _walk(Path(entry), (*ancestors, real))
        elif _is_picture(entry.path):
            yield entry.path


def _count_loose(folder: Path) -> int:
    return sum(1 for entry in _scan(folder) if _is_picture(entry.path))


def _has_classes(folder: Path) -> bool:
    """Return whether a folder holds classes, rather than being a class with a subfolder or two."""
    children = subfolders(folder)
    return bool(children) and _count_loose(folder) <= sum(len(_scan(path)) for path in children)


def _is_picture(path: str) -> bool:
    if not os.path.isfile(path) and os.path.exists(path):  # a pipe would never end
        return False
    with suppress(InputError):
        return pictures.has_suffix(path) or bool(pictures.peek(Item(path, "")))
    return False


def subfolders(folder: Path) -> list[Path]:
    # A run folder, or a folder of them, is never a class: it appears when the data is given as ".".
    children = (Path(entry) for entry in _scan(folder) if not entry.is_file(follow_symlinks=False))
    return [path for path in children if os.path.isdir(path) and not _holds_runs(path)]


def _holds_runs(folder: Path) -> bool:
    return os.path.exists(folder / "events.jsonl") or (folder.name == "runs" and any(folder.glob("*/events.jsonl")))


def _unwrap(folder: Path) -> Path:
    """Descend through lone folders. An archive often unpacks into a folder of its own, as in train/train/cat."""
    children = subfolders(folder)
    if len(children) == 1 and not children[0].is_symlink() and subfolders(children[0]):
        return _unwrap(children[0])
    return folder


def _by_split(folders: list[Path]) -> dict[str, Path]:
    # A word such as train within a longer name counts only beside another split, or it might be a class.
    loosely = len({split_in(path.name) for path in folders} - {None}) > 1
    splits: dict[str, Path] = {}
    for path in folders:
        split = split_in(path.name) if loosely else SPLIT_NAMES.get(path.name.lower())
        if split in splits:
            raise InputError(f"{splits[split]} and {path} name the same split. Merge them, or rename one.")
        if split:
            splits[split] = path
    return splits


def _holds_only_splits(folder: Path) -> bool:
    children = subfolders(folder)
    return bool(children) and all(path.name.lower() in SPLIT_NAMES for path in children)


def _is_data_set(folder: Path, is_only_child: bool) -> bool:
    children = subfolders(folder)
    is_split = len(children) > 1 and _holds_only_splits(folder) and any(map(subfolders, children))
    return not folder.is_symlink() and (is_split or (is_only_child and bool(children)))


def _class_folders(root: Path, warnings: list[str]) -> dict[str, list[tuple[str, Path]]]:
    """Return, for each split, the names of the classes with their folders."""
    children = [path for path in subfolders(root) if any(_walk(path))]
    are_splits = len({split_in(path.name) for path in children} - {None}) == len(children)
    if len(children) > 1 and not are_splits and all(map(_holds_only_splits, children)):  # cat/train, cat/test
        classes: dict[str, list[tuple[str, Path]]] = {}
        for folder in children:
            for split, path in _by_split(subfolders(folder)).items():
                classes.setdefault(split, []).append((folder.name, path))
            _warn_of_loose(folder, warnings)
        return classes
    has_split_of_classes = any(_has_classes(path) for path in children if split_in(path.name))
    splits = _by_split(children) if has_split_of_classes else {}
    if splits:
        if others := [path.name for path in children if path not in splits.values()]:
            warnings.append(f"Folders beside the splits are not used: {listing(others)}.")
        tops = {split: _unwrap(path) for split, path in splits.items()}
    else:
        data_sets = [path for path in children if _is_data_set(path, is_only_child=len(children) == 1)]
        if len(data_sets) == 1:
            if others := [path.name for path in children if path not in data_sets]:
                warnings.append(f"Folders beside {data_sets[0].name} are not used: {listing(others)}.")
            return _class_folders(data_sets[0], warnings)
        if len(children) > 1 and are_splits:
            raise InputError(f"{children[0]} has no class folders. Put each class's pictures in a folder inside it.")
        tops = {"train": root}  # "train" may be a class, beside "car" and "ship"
    for top in tops.values():
        _warn_of_loose(top, warnings)
    return {split: [(path.name, path) for path in subfolders(top)] for split, top in tops.items()}


def _warn_of_loose(folder: Path, warnings: list[str]) -> None:
    if loose := _count_loose(folder):
        warnings.append(f"Pictures directly in {folder} have no class and are not used: {loose}.")


def _warn_of_nested(folder: Path, warnings: list[str]) -> None:
    children = [path.name for path in subfolders(folder)]
    if len(children) > 1 and not _count_loose(folder):
        names = listing(children, 3)
        warnings.append(f"All of {folder} is one class. If the classes are its folders ({names}), give it as the data.")


def label_by_folders(root: Path, warnings: list[str]) -> dict[str, list[Item]]:
    """Return the pictures below `root` by split, each labelled with the name of its class folder."""
    items = {}
    for split, folders in _class_folders(root, warnings).items():
        classes: dict[str, list[str]] = {}
        for name, path in folders:  # macOS stores an accent apart from its letter
            classes.setdefault(unicodedata.normalize("NFC", name), []).extend(picture_files(path))
            if split == "train" and len(folders) < 4:
                _warn_of_nested(path, warnings)
        if empty := [name for name, files in classes.items() if not files]:
            warnings.append(f"Folders of the {split} split without pictures are not classes: {listing(empty)}.")
        items[split] = [Item(file, name) for name in natural_order(classes) for file in classes[name]]
    return items
