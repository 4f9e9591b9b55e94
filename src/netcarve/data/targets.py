"""Labels that are tags or numbers, and not one class.

A reader delivers such a label as text, like any other: as it stood in the data, or as JSON. `with_targets` then
turns the texts into rows of numbers. It also sorts the pictures into *strata*, which take the place of classes
wherever pictures are split or sampled.
"""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from netcarve.data.cells import labels_in, odd_label_warnings
from netcarve.data.dataset import MULTILABEL, Source
from netcarve.data.names import listing, natural_order
from netcarve.errors import InputError

Target = dict[str, float]  # of one picture: a value for each name. A tag that is left out is 0.
UNNAMED = "value"
_SEPARATORS = "|;,"  # of tags. The first that a column has anywhere is its own.
_FEWEST_IN_STRATUM = 20
_MOST_RANGES = 10
LARGEST = 1e15  # of a number, so that its square is a float32


def tags_in(cells: Sequence[str], may_split_at_spaces: bool = True) -> list[list[str]]:
    """Return the tags in each cell of a column: a list as JSON or Python writes it, or words with a separator."""
    distinct = list(set(cells))
    bare = [cell for cell in distinct if not cell.startswith(("[", "{"))]
    otherwise = " " if may_split_at_spaces and _words_recur(bare) else _SEPARATORS[0]
    separator = next((mark for mark in _SEPARATORS if any(mark in cell for cell in bare)), otherwise)
    tags = {}
    for cell in distinct:
        if cell.startswith(("[", "{")):
            parts = _listed(cell)
        else:
            parts = [labels[0] for labels in labels_in(cell.split(separator)) if labels]
        tags[cell] = list(dict.fromkeys(filter(None, map(str.strip, parts))))
    return [tags[cell] for cell in cells]


def _words_recur(cells: list[str]) -> bool:
    """Return whether most words of the longer cells are in other cells too, as tags are."""
    counts = Counter(word for cell in cells for word in set(cell.split()))
    words = {word for cell in cells if " " in cell for word in cell.split()}
    return sum(counts[word] > 1 for word in words) > len(words) / 2


def _listed(cell: str) -> Sequence[str]:
    with suppress(ValueError):
        if isinstance(items := json.loads(cell), list):
            return [str(item) for item in items]
    (quoted,) = labels_in([cell])
    return quoted if quoted != (cell,) else re.split(r"\s*," if "," in cell else r"\s", cell.strip("[]"))


def number_in(cell: str) -> float | None:
    """Return a cell's number, which may have a decimal comma. 1,234 may mean two things, and gives None."""
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) or "_" in cell:
        return None
    with suppress(ValueError):
        number = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        return number if abs(number) < LARGEST else None
    return None


def as_label(target: Target | list[str]) -> str:
    return json.dumps(target, ensure_ascii=False)


def parse(labels: Sequence[str], kind: str) -> list[Target]:
    """Return what each of a reader's labels stands for."""
    if all(label.startswith('{"') for label in labels):
        with suppress(ValueError, TypeError):
            return [{name: float(value) for name, value in json.loads(label).items()} for label in labels]
    if kind == MULTILABEL:
        return [dict.fromkeys(tags, 1.0) for tags in tags_in(labels)]
    numbers = list(map(number_in, labels))
    if words := sorted(label for label, number in zip(labels, numbers) if number is None):
        raise InputError(
            f"--task regression needs labels that are numbers, not {listing(words, 4)}. Give a table with a column "
            "of numbers, or leave --task out."
        )
    return [{UNNAMED: number or 0.0} for number in numbers]


def output_names(targets: Collection[Target]) -> list[str]:
    """Return the names in the order of their columns, if the data has one for each, and else sorted."""
    orders = {tuple(target) for target in targets}
    return list(orders.pop()) if len(orders) == 1 else natural_order(set(itertools.chain(*orders)))


def with_targets(source: Source, kind: str) -> Source:
    """Give each part its rows of numbers, and strata as its labels. The first part decides the names and strata."""
    texts = list(dict.fromkeys(name for part in source.ordered_parts.values() for name in part.names))
    targets = dict(zip(texts, parse(texts, kind)))
    first = next(iter(source.ordered_parts.values()))
    outputs = output_names([targets[first.names[label]] for label in np.unique(first.labels)])
    warnings = list(source.warnings)
    values = {}
    for split, part in source.ordered_parts.items():
        own = [targets[name] for name in part.names]
        others = natural_order(set(output_names(own)) - set(outputs))
        if others and kind != MULTILABEL:
            raise InputError(
                f"The {split} split has the numbers {listing(others)}, not {listing(outputs)}. Rename them."
            )
        if others:
            warnings.append(f"Tags of the {split} split that training lacks are ignored: {listing(others)}.")
        table = np.array([[target.get(name, 0) for name in outputs] for target in own], np.float32)
        values[split] = table[part.labels]
    if kind == MULTILABEL:
        warnings += odd_label_warnings(outputs)
        for split in [split for split in list(values)[1:] if not values[split].any()]:
            warnings.append(f"No picture of the {split} split has a tag, so that split is left out as unlabelled.")
            del values[split]

    reference = next(iter(values.values()))
    stratify = _strata_of_tags if kind == MULTILABEL else _strata_of_numbers
    parts = {}
    for split, rows in values.items():
        strata, names = stratify(rows, reference, outputs)
        parts[split] = replace(source.parts[split], labels=strata, names=names, values=rows)
    return replace(source, parts=parts, warnings=warnings, label_kind=kind, outputs=outputs)


def _strata_of_tags(rows: np.ndarray, reference: np.ndarray, tags: list[str]) -> tuple[np.ndarray, list[str]]:
    """A combination of tags that is common in `reference` is a stratum. Any other picture goes by its rarest tag."""
    combinations = Counter(tuple(np.flatnonzero(row)) for row in reference)
    common = sorted(given for given, count in combinations.items() if count >= _FEWEST_IN_STRATUM or not given)
    numbers = {given: len(tags) + 1 + place for place, given in enumerate(common)}
    by_rarest = np.where(rows.any(1), np.where(rows > 0, reference.sum(0), math.inf).argmin(1), len(tags))
    strata = np.array([numbers.get(tuple(np.flatnonzero(row)), rarest) for row, rarest in zip(rows, by_rarest)])
    names = [*(f"{tag} among others" for tag in tags), "none"]
    return strata, names + ["|".join(tags[index] for index in given) or "no tag" for given in common]


def _strata_of_numbers(rows: np.ndarray, reference: np.ndarray, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """The strata are ranges of the first number, which divide `reference` about evenly."""
    count = min(max(len(reference) // _FEWEST_IN_STRATUM, 2), _MOST_RANGES)
    tops = np.unique(np.quantile(reference[:, 0], np.arange(1, count + 1) / count, method="lower"))
    strata = np.searchsorted(tops[:-1], rows[:, 0])
    return strata, [f"{names[0]} up to {top:.9g}" for top in tops]
