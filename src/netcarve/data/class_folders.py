"""Labels pictures by their class folders, with or without split folders above them."""

import os
import statistics
import unicodedata

from netcarve.data.data_sets import find_data_set, is_beside_data, is_project, split_folders, splits_lie_in_classes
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
    folders = _class_folders(top, keeps_all=depth is not None)
    first, _, last = (depth or "1").partition("-")
    levels = slice(int(first) - 1, int(last or first))
    items = {split: _items(classes, levels) for split, classes in folders.items()}
    for split, classes in folders.items():
        if empty := [name for name, folder in classes if not folder.pictures]:
            warnings.append(f"Folders of the {split} split without pictures are not classes: {listing(empty)}.")

    training = [(name, folder) for name, folder in folders.get("train", ()) if folder.pictures]
    if depth is None and (choices := _other_depths(training)):
        doubt = f"The class folders in {top.path} hold further folders. {choices}"
        if len(top.pictures) < len(root.pictures):  # where the data lies was a guess already
            raise InputError(f"{doubt} Add one of these.")
        warnings.append(f"{doubt} This run takes the first.")
    if depth and not last and len(_labels(training, slice(levels.stop))) > len(_labels(training, levels)):
        warnings.append(f"Folders of the same name are one class. --class-depth 1-{first} would keep them apart.")
    place = f"the folders in {top.path}" if depth is None else f"the folders at depth {depth} in {top.path}"
    return Labelling(items, "class folders", place, warnings)


def _class_folders(top: Folder, keeps_all: bool) -> ClassFolders:
    if splits_lie_in_classes(top):
        classes: ClassFolders = {}
        for folder in top.filled:
            for split, part in split_folders(folder.children).items():
                classes.setdefault(split, []).append((folder.name, part))
        return classes
    if any(_has_classes(child) for child in top.filled if split_in(child.name)):
        splits = {split: _unwrapped(folder) for split, folder in split_folders(top.filled).items()}
        if splits:
            return {split: [(child.name, child) for child in folder.children] for split, folder in splits.items()}
    if len(top.filled) > 1 and len({split_in(child.name) for child in top.filled} - {None}) == len(top.filled):
        return {}  # split folders without classes
    # "train" may be a class, beside "car" and "ship".
    return {"train": [(child.name, child) for child in top.children if keeps_all or _may_be_class(child, top)]}


def _has_classes(folder: Folder) -> bool:
    """Return whether a folder holds classes, rather than being a class with a subfolder or two."""
    return bool(folder.children) and folder.loose_count <= len(folder.pictures) / 2


def _unwrapped(folder: Folder) -> Folder:
    """Descend through lone folders. An archive often unpacks into a folder of its own, as in train/train/cat."""
    if len(folder.children) == 1 and folder.children[0].children and not folder.children[0].path.is_symlink():
        return _unwrapped(folder.children[0])
    return folder


def _may_be_class(folder: Folder, parent: Folder) -> bool:
    """Rule out a second copy of the classes, and a project's code and figures."""
    if len(folder.filled) > 1 and {child.name for child in folder.filled} <= {child.name for child in parent.filled}:
        return False
    if folder.pictures and not is_beside_data(folder.name):
        return True
    if not is_project(parent):
        return True
    usual_size = statistics.median([len(child.pictures) for child in parent.filled] or [0])
    return len(folder.pictures) > usual_size / 2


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
