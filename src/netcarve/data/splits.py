"""Seeded, stratified splits under one label map. Duplicates, and pictures of one group, stay on one side."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from netcarve.data import groups
from netcarve.data.dataset import MAX_CLASSES, Dataset, Part, Source, Split
from netcarve.data.names import listing
from netcarve.errors import InputError

# The share of each class to hold out, and the most pictures that are worth holding out.
HELD_OUT = {"test": (0.15, 10_000), "validation": (0.12, 2_000)}
_LEAST_RANGE = 20  # of 255


def make_splits(source: Source, seed: int, group: str | None = None) -> Dataset:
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
    warnings = [*source.warnings, *groups.leaks(source, group)]
    splits = {name: relabel(part, classes, name, warnings) for name, part in source.parts.items()}
    splits = {name: split for name, split in splits.items() if len(split)}  # one of unknown classes alone is none
    if given.images.shape[1] > 1 and np.ptp(splits["train"].some(64).pixels()) < _LEAST_RANGE:
        warnings.append(
            "The pictures are almost blank as netcarve reads them. Let 16-bit values fill their range, and give "
            "light shapes on a transparent ground a dark one."
        )
    together = groups.together(given, group, warnings)
    for stream, name in enumerate(HELD_OUT):  # the test split first
        if name not in splits:
            train, random = splits["train"], np.random.default_rng([seed, stream])
            held = _hold_out(train.labels, together[train.rows], *HELD_OUT[name], random)
            splits["train"], splits[name] = train.take(~held), train.take(held)
            if small := sorted(set(range(len(classes))) - set(splits[name].labels.tolist())):
                names = listing([classes[label] for label in small], 20)
                warnings.append(f"Classes too small to give the {name} split a picture: {names}.")
        if not len(splits[name]) and name == "validation":
            raise InputError(
                f"No picture is left for the validation split. {warnings[-1]} Each class needs at least three "
                f"{'groups' if group else 'different pictures'}."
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


def _hold_out(
    labels: np.ndarray, together: np.ndarray, share: float, most: int, random: np.random.Generator
) -> np.ndarray:
    """Which pictures. Groups are taken in a random order while they bring the classes nearer to their shares."""
    left = np.bincount(labels).tolist()
    quota = [max(1, round(min(share, most / len(labels)) * count)) for count in left]
    order = np.argsort(together, kind="stable")
    bounds = [0, *(np.flatnonzero(np.diff(together[order])) + 1).tolist(), len(order)]
    held, taken, ordered = np.zeros(len(labels), bool), [0] * len(left), labels[order].tolist()
    shuffled = random.permutation(len(bounds) - 1).tolist()

    def helps(counts: Counter[int]) -> bool:
        return sum((abs(taken[c] + n - quota[c]) - abs(taken[c] - quota[c])) / quota[c] for c, n in counts.items()) < 0

    def fills_a_gap(counts: Counter[int]) -> bool:
        return not all(taken[c] for c in counts)

    for wanted, turns in ((helps, shuffled), (fills_a_gap, sorted(shuffled, key=lambda i: bounds[i + 1] - bounds[i]))):
        for index in turns:
            members = slice(bounds[index], bounds[index + 1])
            if all(taken[c] >= quota[c] for c in ordered[members]) or held[order[members.start]]:
                continue
            if wanted(counts := Counter(ordered[members])) and all(n < left[c] for c, n in counts.items()):
                held[order[members]] = True
                for label, count in counts.items():
                    taken[label], left[label] = taken[label] + count, left[label] - count
    return held
