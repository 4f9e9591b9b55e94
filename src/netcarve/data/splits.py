"""Seeded, stratified splits under one label map."""

from collections.abc import Sequence

import numpy as np

from netcarve.data.dataset import MAX_CLASSES, Dataset, Part, Source, Split, listing
from netcarve.errors import InputError

# The share of each class to hold out, and the most pictures that are worth holding out.
HELD_OUT = {"test": (0.15, 10_000), "validation": (0.12, 2_000)}


def make_splits(source: Source, seed: int) -> Dataset:
    """Only the training part names the classes, so a given test split can change nothing in a run."""
    if "train" not in source.parts:
        raise InputError(f"The data has only a {' and a '.join(source.parts)} split. Add a train split.")
    given = source.parts["train"]
    classes = tuple(dict.fromkeys(given.names[label] for label in np.unique(given.labels)))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"A classifier needs from 2 to {MAX_CLASSES:,} classes, but the training data has {len(classes):,}: "
            f"{listing(classes)}. Give each class a folder, or a label, of its own."
        )
    warnings = list(source.warnings)
    splits = {name: relabel(part, classes, name, warnings) for name, part in source.parts.items()}
    for stream, name in enumerate(HELD_OUT):  # the test split first
        if name not in splits:
            random = np.random.default_rng([seed, stream])
            splits["train"], splits[name], small = _hold_out(splits["train"], *HELD_OUT[name], random)
            if small:
                names = listing([classes[label] for label in small], 20)
                warnings.append(f"Classes too small to give the {name} split a picture: {names}.")
        if not len(splits[name]) and name == "validation":
            raise InputError(
                f"No picture is left for the validation split. {warnings[-1]} Each class needs at least three."
            )
    return Dataset(splits["train"], splits["validation"], splits["test"], classes, tuple(warnings))


def relabel(part: Part, classes: Sequence[str], name: str, warnings: list[str]) -> Split:
    """Number a part's labels by `classes`, leaving out the pictures of any other class."""
    index = {label: position for position, label in enumerate(classes)}
    labels = np.array([index.get(label, -1) for label in part.names])[part.labels]
    if (unknown := labels < 0).any():
        names = listing([part.names[label] for label in np.unique(part.labels[unknown])])
        warnings.append(f"Left out {unknown.sum()} {name} pictures of classes that training lacks: {names}.")
    rows = np.flatnonzero(~unknown)
    return Split(part.images, rows, labels[rows])


def _hold_out(split: Split, share: float, most: int, random: np.random.Generator) -> tuple[Split, Split, list[int]]:
    """What stays, what is held out, and the classes with nothing to spare."""
    share = min(share, most / len(split))
    order = random.permutation(len(split))
    order = order[np.argsort(split.labels[order], kind="stable")]
    held, small = np.zeros(len(split), bool), []
    for label, members in enumerate(np.split(order, np.cumsum(np.bincount(split.labels))[:-1])):
        if len(members) > 1:
            held[members[: max(1, round(share * len(members)))]] = True
        else:
            small.append(label)
    return split.take(~held), split.take(held), small
