"""The confusion matrix, the weakest classes and the surest mistakes, at a size that does not grow with the classes."""

import json
import math
from collections import Counter
from typing import NamedTuple

from PIL import Image

from netcarve.report import embedding
from netcarve.report.record import Record

_MOST_IN_TABLE, _MOST_IN_MAP, _LISTED = 12, 100, 8
_RIGHT, _WRONG = (47, 116, 208), (225, 105, 20)
_LONGEST_NAME = 120


class Cell(NamedTuple):
    pictures: int
    strength: float


class Mistake(NamedTuple):
    picture: str
    label: str
    answer: str
    probability: float


class Confusion(NamedTuple):
    split: str
    samples: int
    wrong: int
    classes: int
    rows: list[tuple[str, list[Cell]]]  # for a table, if the classes are few
    numbered: bool  # since the names are too long to head its columns
    picture: str  # or else a pixel for each cell
    shown: int
    data: str  # with which the page's script words a cell
    pairs: list[tuple[str, str, int]]
    weakest: list[tuple[str, float, int, int]]
    mistakes: list[Mistake]


def confusion(record: Record) -> Confusion | None:
    if not (found := record.diagnosis) or not found["confusion"]:
        return None
    names = [name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…" for name in record.classes]
    counts = {(label, answer): count for label, answer, count in found["confusion"]}
    errors = Counter({cell: count for cell, count in counts.items() if cell[0] != cell[1]})
    totals, involved = Counter[int](), Counter[int]()
    for (label, answer), count in counts.items():
        totals[label] += count
        involved[label] += count * (label != answer)
        involved[answer] += count * (label != answer)
    shown = sorted(sorted(range(len(names)), key=lambda label: -involved[label])[:_MOST_IN_MAP])
    places = {label: place for place, label in enumerate(shown)}
    worst = max((count / totals[label] for (label, _), count in errors.items()), default=1)
    cells = {
        (places[label], places[answer]): Cell(count, _strength(count / totals[label], 1 if label == answer else worst))
        for (label, answer), count in counts.items()
        if label in places and answer in places
    }
    data = {
        "names": [names[label] for label in shown],
        "totals": [totals[label] for label in shown],
        "cells": [n for (row, column), cell in cells.items() for n in (row * len(shown) + column, cell.pictures)],
    }
    few = len(names) <= _MOST_IN_TABLE
    rows = [(names[row], [cells.get((row, column), Cell(0, 0)) for column in shown]) for row in shown if few]
    recalls = sorted((counts.get((label, label), 0) / total, -total, label) for label, total in totals.items())
    return Confusion(
        found["split"],
        found["samples"],
        errors.total(),
        len(names),
        rows,
        any(len(name) > 3 for name in names),
        "" if few else _heat_map(cells, len(shown)),
        len(shown),
        json.dumps(data, separators=(",", ":")),
        [(names[label], names[answer], count) for (label, answer), count in errors.most_common(_LISTED)],
        [(names[k], share, counts.get((k, k), 0), totals[k]) for share, _, k in recalls[:_LISTED] if share < 1],
        [
            Mistake(embedding.checked(one["picture"]), names[one["label"]], names[one["answer"]], one["probability"])
            for one in found["mistakes"]
        ],
    )


def _strength(share: float, most: float) -> float:
    """Mistakes have a scale of their own, or those of a good model could not be seen."""
    return round(math.sqrt(share / most), 2)


def _heat_map(cells: dict[tuple[int, int], Cell], side: int) -> str:
    """Partly transparent, to suit a light page and a dark one."""
    picture = Image.new("RGBA", (side, side))
    for (row, column), cell in cells.items():
        picture.putpixel((column, row), (*(_RIGHT if row == column else _WRONG), round(40 + 215 * cell.strength)))
    return embedding.data_uri(picture)
