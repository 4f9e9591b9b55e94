"""Seeded, stratified splits under one label map. Near-duplicates, and pictures of one group, stay on one side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netcarve.data import groups, linking
from netcarve.data.dataset import CLASSES, MAX_CLASSES, MULTILABEL, SPLITS, Copies, Dataset, Part, Source, Split
from netcarve.data.names import listing
from netcarve.errors import InputError

# The share of each class to hold out, and the most pictures that are worth holding out.
HELD_OUT = {"test": (0.15, 10_000), "validation": (0.12, 2_000)}
_NOTABLY_MISSED = 0.08  # of the pictures
_BLANK_RANGE = 20  # pictures whose bytes span less than this are almost blank


def classes_of(source: Source) -> tuple[str, ...]:
    """Return the names of a model's outputs. Only training decides them, so a test split changes no run."""
    if "train" not in source.parts:
        raise InputError(f"The data has only a {' and a '.join(source.parts)} split. Add a train split.")
    part = source.parts["train"]
    if part.values is not None:
        if len(np.unique(part.values, axis=0)) < 2 or len(source.outputs) > MAX_CLASSES:
            problem = "all the same" if len(source.outputs) <= MAX_CLASSES else f"over {MAX_CLASSES:,} different ones"
            raise InputError(f"The training pictures' labels are {problem}. Choose another column with --label.")
        return tuple(source.outputs)
    classes = tuple(dict.fromkeys(part.names[label] for label in np.unique(part.labels)))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"A classifier needs from 2 to {MAX_CLASSES:,} classes, but the training data has {len(classes):,}: "
            f"{listing(classes)}. Give each class a folder, or a label, of its own. {' '.join(source.warnings)}".strip()
        )
    return classes


def make_splits(
    source: Source,
    seed: int,
    group: str | None = None,
    no_test: bool = False,
    copies: Copies | None = None,
    classes: Sequence[str] = (),
    no_validation: bool = False,
) -> Dataset:
    """Hold out the splits that the source lacks, or with `no_test` and `no_validation` give it empty ones.

    `classes` is the order of the outputs, if that is settled.
    """
    classes = tuple(classes) or classes_of(source)
    train_part = source.parts["train"]
    has_classes = source.label_kind == CLASSES
    warnings = [*source.warnings, *groups.leak_warnings(source, group)]
    if has_classes and np.median(np.unique(train_part.labels, return_counts=True)[1]) < 2:
        warnings.append("Most labels occur only once, as names do and classes do not. Check them, and --label.")
    splits = {name: relabel(source, name, classes, warnings) for name in source.ordered_parts}
    blank = [name for name, split in splits.items() if _is_blank(split)]
    if blank:
        warnings.append(
            f"The {' and '.join(blank)} pictures are almost blank as netcarve reads them. If they have more than 8 "
            "bits, give the values of black and white with --pixel-range. Give light shapes on a transparent ground a "
            "dark one."
        )
    if group:
        groups.check_group(train_part, group, warnings)
    stated = copies.stated if copies else None
    if stated is None:
        stated = groups.stated_groups([train_part], group)
    splits["train"] = replace(splits["train"], groups=_training_groups(train_part, stated, copies, warnings))
    overall = groups.stated_groups(list(source.ordered_parts.values()), group)
    if copies:
        warnings += groups.near_duplicate_warnings(source, copies.overall)
        overall = linking.combined(overall, copies.overall)
    splits = {name: split for name, split in splits.items() if len(split)}  # it may have had only unknown classes
    set_aside = tuple(name for name in SPLITS if name not in splits)
    if no_test and "test" in splits:
        warnings.append("The data has a test split of its own, which is never trained on. --no-test changes nothing.")
    elif no_test:
        splits["test"] = splits["train"].take(slice(0))
    if no_validation:
        splits.setdefault("validation", splits["train"].take(slice(0)))
    for name in HELD_OUT:  # the test split first
        if name not in splits:
            train = splits["train"]
            held = _held_out(train, stated[train.rows], name, seed, warnings)
            splits["train"] = train.take(~held)
            splits[name] = train.take(held)
            if small := sorted(_present(train, source) - _present(splits[name], source)):
                names = listing([classes[label] for label in small], 20)
                warnings.append(f"Classes too small to give the {name} split a picture: {names}.")
    if not (len(splits["validation"]) or no_validation):
        raise InputError(
            f"No picture is left for the validation split. Each class needs at least three "
            f"{'groups' if group else 'different pictures'}. {' '.join(warnings)}"
        )
    splits |= _own_splits_with_groups(splits, set_aside, source, overall)
    train, validation, test = (splits[name] for name in SPLITS)
    return Dataset(train, validation, test, classes, tuple(warnings), set_aside=set_aside, copies=copies, source=source)


def _present(split: Split, source: Source) -> set[int]:
    """Return the classes or the tags that a split has pictures of."""
    if split.values is None:
        return set(split.labels.tolist())
    return set(np.flatnonzero(split.values.any(0)).tolist()) if source.label_kind == MULTILABEL else set()


def _is_blank(split: Split) -> bool:
    return len(split) > 0 and split.store.shape[1] > 1 and np.ptp(split.some(64).pixels()) < _BLANK_RANGE


def _training_groups(part: Part, stated: np.ndarray, copies: Copies | None, warnings: list[str]) -> np.ndarray:
    """Return the groups that a split must not part. They owe nothing to the source's other splits."""
    if copies is None:
        return stated
    near, scenes = groups.cut_scenes(copies.in_training, part)
    if scenes:
        warnings.append(
            f"Most pictures of {listing(scenes)} look like one object or scene, so a split that is set aside takes "
            "stretches of consecutive files. If they are of one object, the accuracy says little about others."
        )
    sizes = linking.sizes(copies.in_training)
    if np.median(sizes) > 1 and np.mean(sizes == 1) > _NOTABLY_MISSED:
        warnings.append(
            f"Most pictures have near-duplicates, but none was found for {np.mean(sizes == 1):.0%}. If those have some "
            "too, the accuracy is still too high: name each picture's object with --group."
        )
    if copies.missed > _NOTABLY_MISSED * len(copies.overall):
        warnings.append(
            f"A sample suggests that {copies.missed / len(copies.overall):.0%} of the pictures have near-duplicates "
            "that were not sought, which flatters the accuracy. --near-duplicates seeks them all."
        )
    return linking.combined(stated, near)


def _own_splits_with_groups(
    splits: dict[str, Split], set_aside: tuple[str, ...], source: Source, overall: np.ndarray
) -> dict[str, Split]:
    """Give groups to the source's own validation and test splits. `overall` has those of all its parts.

    A group that reaches into the training part gets the number that it has there, if possible in the training split.
    """
    numbers = np.arange(len(overall))
    for name in reversed(["train", *set_aside]):
        numbers[overall[splits[name].rows]] = splits[name].groups_or_singles()
    lengths = [len(part.labels) for part in source.ordered_parts.values()]
    by_part = dict(zip(source.ordered_parts, np.split(numbers[overall], np.cumsum(lengths))))
    own = [name for name in SPLITS[1:] if name not in set_aside]
    return {name: replace(splits[name], groups=by_part[name][splits[name].rows]) for name in own}


def _held_out(train: Split, stated: np.ndarray, name: str, seed: int, warnings: list[str]) -> np.ndarray:
    """Return a mask of the pictures for a split. `stated` are the groups without the near-duplicates."""
    rng = np.random.default_rng([seed, list(HELD_OUT).index(name)])
    # Near-duplicates take the turn of their first picture, so one link more or less changes few other pictures.
    turns = rng.permutation(np.unique(stated))
    held = _hold_out(train.labels, train.groups_or_singles(), turns, *HELD_OUT[name])
    if name == "validation" and not held.any():
        held = _hold_out(train.labels, stated, turns, *HELD_OUT[name])
        if held.any():
            warnings.append(
                "The data has too few distinct objects for three splits, so the validation pictures have "
                "near-duplicates in training. Trust only the test accuracy."
            )
    return held


def relabel(source: Source, name: str, classes: Sequence[str], warnings: list[str]) -> Split:
    """Number the labels of the part `name` by `classes`, leaving out the pictures of any other class."""
    part = source.parts[name]
    places = source.first_place(name) + np.arange(len(part.labels))
    if part.values is not None:
        values = _in_order_of(classes, part.values, source, warnings)
        return Split(part.images, np.arange(len(values)), part.labels, None, part.digests, values, places)
    index = {label: position for position, label in enumerate(classes)}
    labels = np.array([index.get(label, -1) for label in part.names])[part.labels]
    unknown = labels < 0
    if unknown.any():
        names = listing([part.names[label] for label in np.unique(part.labels[unknown])])
        which = name if len(source.parts) > 1 else "new"
        warnings.append(
            f"Left out {unknown.sum()} {which} pictures of classes that training lacks: {names}. "
            f"It has {listing(classes)}."
        )
    rows = np.flatnonzero(~unknown)
    return Split(part.images, rows, labels[rows], store_digests=part.digests, places=places[rows])


def _in_order_of(names: Sequence[str], values: np.ndarray, source: Source, warnings: list[str]) -> np.ndarray:
    """Return the columns of tags or numbers that have these names. A single number may have any name."""
    columns = dict(zip(source.outputs, values.T))
    if source.label_kind != MULTILABEL:
        if len(names) == len(columns) == 1:
            return values
        if set(names) != set(columns):
            raise InputError(
                f"The data's numbers ({listing(source.outputs)}) are not the model's ({listing(names)}). Choose "
                "those with --label, or rename the columns."
            )
    elif others := [name for name in columns if name not in names]:
        if len(others) == len(columns):
            raise InputError(
                f"The data's tags ({listing(others)}) are not the model's ({listing(names)}). Rename them."
            )
        warning = f"Tags that the model lacks are ignored: {listing(others)}."
        warnings += [warning] if warning not in warnings else []
    return np.stack([columns.get(name, np.zeros(len(values), np.float32)) for name in names], 1)


def _hold_out(labels: np.ndarray, group_ids: np.ndarray, turns: np.ndarray, share: float, most: int) -> np.ndarray:
    """Return a mask of the pictures to hold out. Groups are taken whole, in turn, and never a class's last pictures."""
    remaining = np.bincount(labels).tolist()
    quota = [max(1, round(min(share, most / len(labels)) * count)) for count in remaining]
    taken = [0] * len(remaining)
    held = np.zeros(len(labels), bool)
    order = np.argsort(group_ids, kind="stable")
    ordered_labels = labels[order].tolist()
    bounds = [0, *(np.flatnonzero(np.diff(group_ids[order])) + 1).tolist(), len(order)]
    spans = dict(zip(np.unique(group_ids).tolist(), map(slice, bounds, bounds[1:])))  # of each group, in `order`
    shuffled = [spans[group] for group in turns.tolist() if group in spans]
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
