"""Finds the pictures that belong together: exact copies, near-duplicates, and the groups that a user names."""

import os
import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from netcarve.data import linking
from netcarve.data.dataset import Part, Source
from netcarve.data.names import listing
from netcarve.errors import InputError

_HELP = r"Name a column of the labels, or give a regular expression for the object in a file's name, as '^(.+)_\d+'."

_SCENE_SHARE = 2 / 3  # of a class. With more in one group, what is left is too little to train on or to test on.
_FEWEST_IN_SCENE = 20
_STRETCHES = 20  # into which such a group is cut


class Copy(NamedTuple):
    split: str
    label: str
    name: str


def exact_copies(parts: Iterable[Part]) -> np.ndarray:
    """Return the groups of equal pictures, over the parts one after another."""
    return linking.by_value(np.concatenate([part.digests for part in parts]))


def duplicates(source: Source) -> list[list[Copy]]:
    """Return the sets of pictures whose pixels are equal at the input size."""
    return members(source, exact_copies(source.ordered_parts.values()))


def members(source: Source, groups: np.ndarray) -> list[list[Copy]]:
    """Name the pictures of each group that has several. `groups` covers all the source's ordered parts."""
    sets: dict[int, list[Copy]] = {}
    has_copies = linking.sizes(groups) > 1
    start = 0
    for split, part in source.ordered_parts.items():
        for row in np.flatnonzero(has_copies[start : start + len(part.labels)]).tolist():
            name = part.files[row] if part.files else f"{split} picture {row}"
            sets.setdefault(int(groups[start + row]), []).append(Copy(split, part.names[part.labels[row]], name))
        start += len(part.labels)
    return list(sets.values())


def across(sets: list[list[Copy]], field: str) -> list[list[Copy]]:
    """Return the sets whose copies differ in `field`: "split" or "label"."""
    return [copies for copies in sets if len({getattr(copy, field) for copy in copies}) > 1]


def leak_warnings(source: Source, group: str | None) -> list[str]:
    """Warn of copies and groups that straddle the data's own splits, and of copies with different labels."""
    sets = duplicates(source)
    warnings = []
    for field, harm in (("split", "splits, which flatters the accuracy"), ("label", "classes, so some label is wrong")):
        if conflicts := across(sets, field):
            example = listing(list({getattr(copy, field): copy.name for copy in conflicts[0]}.values()), 3)
            warnings.append(f"Pictures with copies in several {harm}: {len(conflicts)}. One is {example}.")
    if group and len(source.parts) > 1:
        in_training = set(_keys(source.parts["train"], group)) - {None}
        others = (key for split, part in source.parts.items() if split != "train" for key in _keys(part, group))
        if shared := sorted(map(str, in_training.intersection(others))):
            warnings.append(f"Groups that the data itself puts in training and in another split: {listing(shared)}.")
    return warnings


def _keys(part: Part, group: str) -> list[Hashable]:
    """Return each picture's group: its cell of the column, or else what the pattern captures or matches."""
    if part.groups:
        return list(part.groups)
    try:
        pattern = re.compile(group)
    except re.error as error:
        raise InputError(f"--group {group!r} is neither a column nor a pattern ({error}). {_HELP}") from error
    # Only a pattern with a slash sees the folders.
    paths = (name.replace(os.sep, "/") for name in part.files or ())
    matches = (pattern.search(path if "/" in group else path.rpartition("/")[2]) for path in paths)
    return [match and "/".join(filter(None, match.groups() or [match[0]])) for match in matches]


def near_duplicate_warnings(source: Source, near: np.ndarray) -> list[str]:
    """Warn of near-duplicates that straddle the data's own splits. `near` covers all the source's ordered parts."""
    warnings = []
    straddling = across(members(source, near), "split")
    exact = {copy for copies in across(duplicates(source), "split") for copy in copies}
    for split, part in list(source.ordered_parts.items())[1:]:
        pairs = [(copy, copies[0]) for copies in straddling for copy in copies if copy.split == split]
        pairs = [(copy, first) for copy, first in pairs if first.split == "train"]
        if examples := [(copy.name, first.name) for copy, first in pairs if copy not in exact]:
            warnings.append(
                f"Pictures of the data's own {split} split with near-duplicates in training, which flatters the "
                f"accuracy: {len(pairs):,} of {len(part.labels):,}. One pair is {listing(examples[0])}."
            )
    return warnings


def cut_scenes(near: np.ndarray, part: Part) -> tuple[np.ndarray, list[str]]:
    """Cut up each group that is most of its class, into stretches of consecutive pictures. Also return those classes.

    Such a group is one video, or the view of a fixed camera. Kept whole, it could not be both trained and tested on.
    """
    classes = part.labels
    sizes = linking.sizes(linking.by_key(zip(near.tolist(), classes.tolist())))  # within each class
    is_most = (sizes > _SCENE_SHARE * linking.sizes(classes)) & (sizes > 1)
    is_every_class = np.array_equal(np.unique(classes[is_most]), np.unique(classes))
    scenes = np.unique(near[is_most & (is_every_class | (sizes >= _FEWEST_IN_SCENE))])
    near = near.copy()
    for scene in scenes:
        rows = np.flatnonzero(near == scene)
        for stretch in np.array_split(rows, min(_STRETCHES, len(rows))):
            near[stretch] = stretch[0]
    return near, [part.names[label] for label in np.unique(classes[scenes])]


def stated_groups(parts: list[Part], group: str | None) -> np.ndarray:
    """Return the groups of exact copies, joined with those of --group, over the parts one after another."""
    copies = exact_copies(parts)
    if not group:
        return copies
    keys = [key for part in parts for key in _keys(part, group) or [None] * len(part.labels)]
    return linking.combined(copies, linking.by_key(keys))


def check_group(part: Part, group: str, warnings: list[str]) -> None:
    """Refuse a --group that finds no groups in the training part, and warn of the pictures that it does not cover."""
    keys = _keys(part, group)
    if len(set(keys) - {None, ""}) < 2:
        example = f" such as {os.path.basename(part.files[0])!r}" if part.files else ""
        raise InputError(f"--group {group!r} is no column, and finds no two groups in file names{example}. {_HELP}")
    if ungrouped := [key for key in keys if not key]:
        warnings.append(f"Pictures in no group, each of which stands alone: {len(ungrouped)}.")
