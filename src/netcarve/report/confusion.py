"""The confusion matrix, the weakest classes and the surest mistakes, at a size that does not grow with the classes."""

import json
import math
from collections import Counter
from typing import NamedTuple

from PIL import Image

from netcarve.report.data_uris import data_uri, require_data_uri
from netcarve.report.record import Record

_MAX_IN_TABLE, _MAX_IN_HEAT_MAP = 12, 100  # classes
_MAX_LISTED = 8
_RIGHT_COLOUR, _WRONG_COLOUR = (47, 116, 208), (225, 105, 20)
_LONGEST_NAME = 120


class Cell(NamedTuple):
    pictures: int
    strength: float  # of its colour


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
    data: str  # JSON from which the page's script describes a cell
    pairs: list[tuple[str, str, int]]
    weakest: list[tuple[str, float, int, int]]
    mistakes: list[Mistake]


def confusion(record: Record) -> Confusion | None:
    diagnosis = record.diagnosis
    if not diagnosis or not diagnosis["confusion"]:
        return None
    names = [name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…" for name in record.classes]
    counts = Counter({(label, answer): count for label, answer, count in diagnosis["confusion"]})
    errors = Counter({(label, answer): count for (label, answer), count in counts.items() if label != answer})
    totals = Counter[int]()
    for (label, _), count in counts.items():
        totals[label] += count
    shown = _most_confused(errors, len(names))
    positions = {label: position for position, label in enumerate(shown)}
    # Mistakes have a colour scale of their own, or those of a good model could not be seen.
    worst = max((count / totals[label] for (label, _), count in errors.items()), default=1)
    cells = {}
    for (label, answer), count in counts.items():
        if label in positions and answer in positions:
            scale = 1 if label == answer else worst
            cells[positions[label], positions[answer]] = Cell(count, round(math.sqrt(count / totals[label] / scale), 2))
    data = {
        "names": [names[label] for label in shown],
        "totals": [totals[label] for label in shown],
        "cells": [n for (row, column), cell in cells.items() for n in (row * len(shown) + column, cell.pictures)],
    }
    as_table = len(names) <= _MAX_IN_TABLE
    recalls = sorted((counts[label, label] / total, -total, label) for label, total in totals.items())
    return Confusion(
        split=diagnosis["split"],
        samples=diagnosis["samples"],
        wrong=errors.total(),
        classes=len(names),
        rows=[(names[row], [cells.get((row, col), Cell(0, 0)) for col in shown]) for row in shown] if as_table else [],
        numbered=any(len(name) > 3 for name in names),
        picture="" if as_table else _heat_map(cells, len(shown)),
        shown=len(shown),
        data=json.dumps(data, separators=(",", ":")),
        pairs=[(names[label], names[answer], count) for (label, answer), count in errors.most_common(_MAX_LISTED)],
        weakest=[(names[k], recall, counts[k, k], totals[k]) for recall, _, k in recalls[:_MAX_LISTED] if recall < 1],
        mistakes=[
            Mistake(require_data_uri(m["picture"]), names[m["label"]], names[m["answer"]], m["probability"])
            for m in diagnosis["mistakes"]
        ],
    )


def _most_confused(errors: Counter[tuple[int, int]], classes: int) -> list[int]:
    """Return, in order, as many classes as the heat map holds: those with a part in most mistakes."""
    involved = Counter[int]()
    for (label, answer), count in errors.items():
        involved[label] += count
        involved[answer] += count
    return sorted(sorted(range(classes), key=lambda label: -involved[label])[:_MAX_IN_HEAT_MAP])


def _heat_map(cells: dict[tuple[int, int], Cell], side: int) -> str:
    """Return a picture with a pixel for each cell. It is partly transparent, to suit a light page and a dark one."""
    picture = Image.new("RGBA", (side, side))
    for (row, column), cell in cells.items():
        colour = _RIGHT_COLOUR if row == column else _WRONG_COLOUR
        picture.putpixel((column, row), (*colour, round(40 + 215 * cell.strength)))
    return data_uri(picture)
