"""Seeded, stratified splits under one label map. Duplicates, and pictures of one group, stay on one side."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from netcarve.data import groups
from netcarve.data.dataset import MAX_CLASSES, Dataset, Part, Source, Split
from netcarve.data.names import listing
from netcarve.errors import InputError

# The share of each class to hold out, and the most pictures that are worth holding out.
HELD_OUT = {"test": (0.15, 10_000), "validation": (0.12, 2_000)}
_BLANK_RANGE = 20  # pictures whose bytes span less than this are almost blank


def make_splits(source: Source, seed: int, group: str | None = None, no_test: bool = False) -> Dataset:
    """Hold out the splits that the source lacks. Only training names the classes, so a test split changes no run.

    With `no_test`, a source that has no test split gets an empty one.
    """
    if "train" not in source.parts:
        raise InputError(f"The data has only a {' and a '.join(source.parts)} split. Add a train split.")
    train_part = source.parts["train"]
    classes = tuple(dict.fromkeys(train_part.names[label] for label in np.unique(train_part.labels)))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"A classifier needs from 2 to {MAX_CLASSES:,} classes, but the training data has {len(classes):,}: "
            f"{listing(classes)}. Give each class a folder, or a label, of its own."
        )
    warnings = [*source.warnings, *groups.leak_warnings(source, group)]
    splits = {name: relabel(part, classes, name, warnings) for name, part in source.parts.items()}
    splits = {name: split for name, split in splits.items() if len(split)}  # it may have had only unknown classes
    if train_part.images.shape[1] > 1 and np.ptp(splits["train"].some(64).pixels()) < _BLANK_RANGE:
        warnings.append(
            "The pictures are almost blank as netcarve reads them. Let 16-bit values fill their range, and give "
            "light shapes on a transparent ground a dark one."
        )
    group_ids = groups.group_ids(train_part, group, warnings)
    if no_test and "test" in splits:
        warnings.append("The data has a test split of its own, which is never trained on. --no-test changes nothing.")
    elif no_test:
        splits["test"] = splits["train"].take(slice(0))
    for stream, name in enumerate(HELD_OUT):  # the test split first
        if name not in splits:
            train = splits["train"]
            rng = np.random.default_rng([seed, stream])
            held = _hold_out(train.labels, group_ids[train.rows], *HELD_OUT[name], rng)
            splits["train"] = train.take(~held)
            splits[name] = train.take(held)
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
    unknown = labels < 0
    if unknown.any():
        names = listing([part.names[label] for label in np.unique(part.labels[unknown])])
        warnings.append(f"Left out {unknown.sum()} {name} pictures of classes that training lacks: {names}.")
    rows = np.flatnonzero(~unknown)
    return Split(part.images, rows, labels[rows])


def _hold_out(labels: np.ndarray, group_ids: np.ndarray, share: float, most: int, rng: Generator) -> np.ndarray:
    """Return a mask of the pictures to hold out. Groups are taken whole, and never a class's last pictures."""
    remaining = np.bincount(labels).tolist()
    quota = [max(1, round(min(share, most / len(labels)) * count)) for count in remaining]
    taken = [0] * len(remaining)
    held = np.zeros(len(labels), bool)
    order = np.argsort(group_ids, kind="stable")
    ordered_labels = labels[order].tolist()
    bounds = [0, *(np.flatnonzero(np.diff(group_ids[order])) + 1).tolist(), len(order)]
    shuffled = [slice(bounds[index], bounds[index + 1]) for index in rng.permutation(len(bounds) - 1).tolist()]
    smallest_first = sorted(shuffled, key=lambda members: members.stop - members.start)
    for is_useful, candidates in ((_nears_quota, shuffled), (_adds_a_class, smallest_first)):
        for members in candidates:
            if all(taken[label] >= quota[label] for label in ordered_labels[members]) or held[order[members.start]]:
                continue
            counts = Counter(ordered_labels[members])
            if is_useful(counts, taken, quota) and all(count < remaining[label] for label, count in counts.items()):
                held[order[members]] = True
                for label, count in counts.items():
                    taken[label] += count
                    remaining[label] -= count
    return held


def _nears_quota(counts: Counter[int], taken: list[int], quota: list[int]) -> bool:
    """Return whether a group with these counts lowers the classes' total relative distance from their quotas."""
    return sum((abs(taken[c] + n - quota[c]) - abs(taken[c] - quota[c])) / quota[c] for c, n in counts.items()) < 0


def _adds_a_class(counts: Counter[int], taken: list[int], quota: list[int]) -> bool:
    return any(taken[label] == 0 for label in counts)
