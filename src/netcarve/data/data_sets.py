"""Finds where the data set lies in a folder that may hold other things too, as a repository's root does."""

import os
import re

from netcarve.data.folders import Folder
from netcarve.data.names import SPLIT_NAMES, listing, plain_name, split_in
from netcarve.errors import InputError

# Names of folders that hold the data and are not a class of it.
_CONTAINERS = re.compile(r"(image|img|raw)?(data|datasets?)|(jpeg|all)?(images|imgs?)|src")
# The words that make up the names of the folders that projects keep beside their data.
_BESIDE_DATA = {"doc", "docs", "readme", "example", "examples", "sample", "samples", "demo", "assets", "static"}
_BESIDE_DATA |= {"figure", "figures", "figs", "plots", "images", "imgs", "img", "media", "logo", "screenshots"}
_BESIDE_DATA |= {"output", "outputs", "results", "notebooks", "resources", "src", "pics"}
_FEWEST_IN_CLASS = 3


def find_data_set(folder: Folder, is_told_depth: bool = False) -> Folder:
    """Return the folder whose subfolders are the splits or the classes.

    With `is_told_depth`, the user has said that folders are the classes, so a folder without any is never the answer.
    """
    children = folder.filled
    has_splits = any(child.filled for child in children if split_in(child.name))
    if splits_lie_in_classes(folder, is_told_depth) or (has_splits and split_folders(children)):
        return folder
    data_sets = list(filter(_is_split_data_set, children))
    if len(data_sets) > 1 and not is_told_depth:
        raise InputError(_several_data_sets(folder, data_sets))
    inner = data_sets[0] if len(data_sets) == 1 else _main_folder(folder)
    if inner is None or (is_told_depth and not inner.filled):
        return folder
    return find_data_set(inner, is_told_depth)


def _several_data_sets(folder: Folder, data_sets: list[Folder]) -> str:
    return (
        f"{folder.path} holds several data sets: {listing([each.name for each in data_sets])}. Give one of them as the "
        f"data, such as {data_sets[0].path}. If they are the classes, add --class-depth 1."
    )


def _main_folder(folder: Folder) -> Folder | None:
    """Return the subfolder that holds the data, if the others are clearly not its fellow classes."""
    if not folder.filled:
        return None
    largest = max(folder.filled, key=lambda child: len(child.pictures))
    others = [child for child in folder.filled if child is not largest]
    if len(largest.pictures) <= sum(len(child.pictures) for child in others):
        return None
    if _CONTAINERS.fullmatch(plain_name(largest.name)):
        return largest
    are_beside = all(is_beside_data(child.name) or len(child.pictures) < _FEWEST_IN_CLASS for child in others)
    has_inner_folders = len(largest.filled) > 1 if others else bool(largest.children)
    return largest if are_beside and has_inner_folders and not largest.path.is_symlink() else None


def is_beside_data(name: str) -> bool:
    """Return whether a folder has a name that projects give to their figures, examples and code."""
    words = set(re.findall(r"[^\W\d_]+", name.lower()))
    return bool(words) and words <= _BESIDE_DATA


def is_project(folder: Folder) -> bool:
    """Return whether a folder looks like the root of a repository."""
    has_readme = any(path.stem.lower() in ("readme", "license", "licence") for path in folder.other_files)
    return has_readme or os.path.exists(folder.path / ".git")


def split_folders(folders: list[Folder]) -> dict[str, Folder]:
    """Return those of the folders that are named for a split, by that split."""
    # A word such as train within a longer name counts only beside another split, or it might be a class.
    loosely = len({split_in(folder.name) for folder in folders} - {None}) > 1
    splits: dict[str, Folder] = {}
    for folder in folders:
        split = split_in(folder.name) if loosely else SPLIT_NAMES.get(folder.name.lower())
        if split in splits:
            raise InputError(
                f"{splits[split].path} and {folder.path} name the same split. Merge them, or move one away."
            )
        if split:
            splits[split] = folder
    return splits


def _holds_only_splits(folder: Folder) -> bool:
    return bool(folder.children) and all(child.name.lower() in SPLIT_NAMES for child in folder.children)


def _is_split_data_set(folder: Folder) -> bool:
    """Return whether a folder holds several splits, of which some have class folders."""
    splits = [child for child in folder.filled if child.name.lower() in SPLIT_NAMES]
    return len(splits) > 1 and any(split.filled for split in splits) and not folder.path.is_symlink()


def are_splits(folders: list[Folder]) -> bool:
    """Return whether each of the folders is named for another split."""
    return len({split_in(folder.name) for folder in folders} - {None}) == len(folders)


def splits_lie_in_classes(folder: Folder, is_told_depth: bool) -> bool:
    """Return whether the layout is cat/train, cat/test, dog/train, and not several data sets with the same classes."""
    children = folder.filled
    if len(children) < 2 or are_splits(children) or not all(map(_holds_only_splits, children)):
        return False
    inner_names = [{inner.name for split in child.children for inner in split.filled} for child in children]
    return is_told_depth or len(set.intersection(*inner_names)) < 2
