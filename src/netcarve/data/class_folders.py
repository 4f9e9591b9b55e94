"""Labels pictures by their class folders, with or without split folders above them."""

import math
import os
import statistics
import unicodedata

from netcarve.data.data_sets import (
    are_splits,
    find_data_set,
    is_beside_data,
    is_project,
    split_folders,
    splits_lie_in_classes,
)
from netcarve.data.folders import Folder
from netcarve.data.labelling import Labelling
from netcarve.data.names import listing, natural_order, split_in
from netcarve.data.pictures import Item
from netcarve.errors import InputError

ClassFolders = dict[str, list[tuple[str, Folder]]]  # for each split, the classes' names with their folders
_DEEPEST_OFFERED = 4


def label_by_folders(root: Folder, depth: str | None) -> Labelling:
    """Label the pictures below `root`. `depth` is --class-depth: a level of folders, as "2", or a range, as "1-2"."""
    top = find_data_set(root, is_told_depth=depth is not None)
    warnings: list[str] = []
    folders = _class_folders(top, depth is not None, warnings)
    first, _, last = (depth or "1").partition("-")
    levels = slice(int(first) - 1, int(last or first))
    items = {split: _items(classes, levels) for split, classes in folders.items()}
    for split, classes in folders.items():
        if empty := [name for name, folder in classes if not folder.pictures]:
            warnings.append(f"Folders of the {split} split without pictures are not classes: {listing(empty)}.")

    training = [(name, folder) for name, folder in folders.get("train", ()) if folder.pictures]
    choices = _other_depths(training) if depth is None else None
    doubt = choices and f"The class folders in {top.path} hold further folders. {choices}"
    if doubt and _was_chosen_by_name(top, root):  # one guess is enough
        raise InputError(f"{doubt} Add one of these.")
    if depth and not last and len(_labels(training, slice(levels.stop))) > len(_labels(training, levels)):
        warnings.append(f"Folders of the same name are one class. --class-depth 1-{first} would keep them apart.")
    place = f"the folders in {top.path}" if depth is None else f"the folders at depth {depth} in {top.path}"
    return Labelling(items, "class folders", place, warnings, doubt)


def _was_chosen_by_name(top: Folder, root: Folder) -> bool:
    """Return whether other folders with pictures were passed over for one that shows no splits."""
    passed_over = len(root.pictures) - root.loose_count - len(top.pictures)
    return passed_over > 0 and not split_folders(top.filled)


def _class_folders(top: Folder, is_told_depth: bool, warnings: list[str]) -> ClassFolders:
    if splits_lie_in_classes(top, is_told_depth):
        classes: ClassFolders = {}
        for folder in top.filled:
            for split, part in split_folders(folder.children).items():
                classes.setdefault(split, []).append((folder.name, part))
        return classes
    if any(_has_classes(child) for child in top.filled if split_in(child.name)):
        splits = {split: _unwrapped(folder) for split, folder in split_folders(top.filled).items()}
        if splits:
            return {split: [(child.name, child) for child in folder.children] for split, folder in splits.items()}
    if len(top.filled) > 1 and are_splits(top.filled):
        return {}  # split folders without classes
    # "train" may be a class, beside "car" and "ship".
    others = [] if is_told_depth else _not_classes(top)
    if others:
        warnings.append(f"Not taken for classes: {listing(others)}. --class-depth 1 takes every folder.")
    return {"train": [(child.name, child) for child in top.children if child.name not in others]}


def _has_classes(folder: Folder) -> bool:
    """Return whether a folder holds classes, rather than being a class with a subfolder or two."""
    return bool(folder.children) and folder.loose_count <= len(folder.pictures) / 2


def _unwrapped(folder: Folder) -> Folder:
    """Descend through lone folders. An archive often unpacks into a folder of its own, as in train/train/cat."""
    if len(folder.children) == 1 and folder.children[0].children and not folder.children[0].path.is_symlink():
        return _unwrapped(folder.children[0])
    return folder


def _not_classes(top: Folder) -> list[str]:
    """Return the names of the subfolders that are a second copy of the classes, or a project's figures and code."""
    flat = {child.name for child in top.filled if not _has_classes(child)}
    copies = [child for child in top.filled if len(child.filled) > 1 and {inner.name for inner in child.filled} <= flat]
    usual_size = statistics.median([len(c.pictures) for c in top.filled if not is_beside_data(c.name)] or [math.inf])
    small = [child for child in top.filled if is_beside_data(child.name) and len(child.pictures) < usual_size / 2]
    return [child.name for child in [*copies, *(small if is_project(top) else ())]]


def _items(classes: list[tuple[str, Folder]], levels: slice) -> list[Item]:
    files: dict[str, list[str]] = {}
    for name, folder in classes:
        labels = _labels_by_path(name, folder, levels)
        for path in folder.pictures:
            files.setdefault(labels[os.path.dirname(path)], []).append(path)
    return [Item(path, label) for label in natural_order(files) for path in files[label]]


def _labels_by_path(name: str, top: Folder, levels: slice) -> dict[str, str]:
    """Return the label of the pictures in each folder. Those that lie above the levels get their own folder's name."""
    labels = {}
    for folder in top.walk():
        if folder.loose_count:
            names = [name, *folder.path.relative_to(top.path).parts]
            # macOS stores an accent apart from its letter.
            labels[str(folder.path)] = unicodedata.normalize("NFC", "/".join(names[levels] or names[-1:]))
    return labels


def _labels(classes: list[tuple[str, Folder]], levels: slice) -> list[str]:
    return natural_order({label for pair in classes for label in _labels_by_path(*pair, levels).values()})


def _branches(folder: Folder) -> bool:
    """Return whether most of a folder's pictures lie in several folders below it."""
    children = folder.filled
    return _has_classes(folder) and (len(children) > 1 or any(map(_branches, children)))


def _other_depths(classes: list[tuple[str, Folder]]) -> str | None:
    """Say which classes each depth would give, if the class folders look as if the classes might lie deeper."""
    nested = [folder for _, folder in classes if _branches(folder)]
    if not nested or len(nested) < len(classes) / 3:
        return None
    choices: dict[tuple[str, ...], str] = {}
    for depth in range(1, _DEEPEST_OFFERED + 1):
        labels = _labels(classes, slice(depth - 1, depth))
        if len(labels) > 1:
            choices.setdefault(tuple(labels), f"--class-depth {depth} gives the classes {listing(labels, 3)}.")
    return " ".join(choices.values())
