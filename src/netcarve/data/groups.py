"""Finds the pictures that belong together: copies of one picture, and shots of one object."""

import os
import re
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from netcarve.data.dataset import Part, Source
from netcarve.data.names import listing
from netcarve.errors import InputError

_HELP = r"Name a column of the labels, or give a regular expression for the object in a file's name, as '^(.+)_\d+'."


class Copy(NamedTuple):
    split: str
    label: str
    name: str


def duplicates(source: Source) -> list[list[Copy]]:
    """Return the sets of pictures whose pixels are equal at the input size."""
    values, counts = np.unique(np.concatenate([part.digests for part in source.parts.values()]), return_counts=True)
    copies: dict[int, list[Copy]] = {}
    for split, part in source.parts.items():
        for row in np.flatnonzero(np.isin(part.digests, values[counts > 1])).tolist():
            name = part.files[row] if part.files else f"{split} picture {row}"
            copies.setdefault(int(part.digests[row]), []).append(Copy(split, part.names[part.labels[row]], name))
    return list(copies.values())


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


def group_ids(part: Part, group: str | None, warnings: list[str]) -> np.ndarray:
    """Return, for each picture, the row of the first picture that it must share a split with."""
    _, first, inverse = np.unique(part.digests, return_index=True, return_inverse=True)
    if not group:
        return first[inverse]
    keys = _keys(part, group)
    if len(set(keys) - {None, ""}) < 2:
        example = f" such as {os.path.basename(part.files[0])!r}" if part.files else ""
        raise InputError(f"--group {group!r} is no column, and finds no two groups in file names{example}. {_HELP}")
    if ungrouped := [key for key in keys if not key]:
        warnings.append(f"Pictures in no group, each of which stands alone: {len(ungrouped)}.")
    # A union-find that starts with the copies joined, and then joins each picture to the first of its group.
    parent = first[inverse].tolist()
    first_of_group: dict[Hashable, int] = {}

    def root(row: int) -> int:
        while parent[row] != row:
            parent[row] = parent[parent[row]]
            row = parent[row]
        return row

    for row, key in enumerate(keys):
        if key:
            low, high = sorted((root(first_of_group.setdefault(key, row)), root(row)))
            parent[high] = low
    return np.array([root(row) for row in range(len(parent))])
