"""Which pictures belong together: copies of one picture, and shots of one object."""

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
    """The sets of pictures whose pixels are equal at the input size."""
    values, counts = np.unique(np.concatenate([part.digests for part in source.parts.values()]), return_counts=True)
    found: dict[int, list[Copy]] = {}
    for split, part in source.parts.items():
        for row in np.flatnonzero(np.isin(part.digests, values[counts > 1])).tolist():
            name = part.files[row] if part.files else f"{split} picture {row}"
            found.setdefault(int(part.digests[row]), []).append(Copy(split, part.names[part.labels[row]], name))
    return list(found.values())


def across(sets: list[list[Copy]], what: str) -> list[list[Copy]]:
    return [copies for copies in sets if len({getattr(copy, what) for copy in copies}) > 1]


def leaks(source: Source, group: str | None) -> list[str]:
    """Warnings of what the data's own splits and labels get wrong."""
    sets, warnings = duplicates(source), []
    for what, harm in (("split", "splits, which flatters the accuracy"), ("label", "classes, so some label is wrong")):
        if found := across(sets, what):
            example = listing(list({getattr(copy, what): copy.name for copy in found[0]}.values()), 3)
            warnings.append(f"Pictures with copies in several {harm}: {len(found)}. One is {example}.")
    if group and len(source.parts) > 1:
        own = set(_keys(source.parts["train"], group)) - {None}
        others = (key for split, part in source.parts.items() if split != "train" for key in _keys(part, group))
        if shared := sorted(map(str, own.intersection(others))):
            warnings.append(f"Groups that the data itself puts in training and in another split: {listing(shared)}.")
    return warnings


def _keys(part: Part, group: str) -> list[Hashable]:
    """A pattern with a slash sees the folders too. Its groups in brackets, if any, are the key."""
    if part.groups:
        return list(part.groups)
    try:
        pattern = re.compile(group)
    except re.error as error:
        raise InputError(f"--group {group!r} is neither a column nor a pattern ({error}). {_HELP}") from error
    paths = (name.replace(os.sep, "/") for name in part.files or ())
    matches = (pattern.search(path if "/" in group else path.rpartition("/")[2]) for path in paths)
    return [match and "/".join(filter(None, match.groups() or [match[0]])) for match in matches]


def together(part: Part, group: str | None, warnings: list[str]) -> np.ndarray:
    """For each picture, the first of those that must stay with it."""
    _, first, inverse = np.unique(part.digests, return_index=True, return_inverse=True)
    if not group:
        return first[inverse]
    if len(set(keys := _keys(part, group)) - {None, ""}) < 2:
        example = f" such as {os.path.basename(part.files[0])!r}" if part.files else ""
        raise InputError(f"--group {group!r} is no column, and finds no two groups in file names{example}. {_HELP}")
    if alone := sum(not key for key in keys):
        warnings.append(f"Pictures in no group, each of which stands alone: {alone}.")
    leader, seen = first[inverse].tolist(), dict[Hashable, int]()

    def head(row: int) -> int:
        while leader[row] != row:
            leader[row] = leader[leader[row]]
            row = leader[row]
        return row

    for row, key in enumerate(keys):
        if key:
            low, high = sorted((head(seen.setdefault(key, row)), head(row)))
            leader[high] = low
    return np.array([*map(head, range(len(leader)))])
