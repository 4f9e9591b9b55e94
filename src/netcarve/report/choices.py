"""Which choices mattered: from a learned distribution, or else from the candidates' scores."""

import json
import math
from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

from netcarve.models import macro, nb201
from netcarve.models.darts.operations import STANDARD
from netcarve.report.record import Record, score_of
from netcarve.report.wording import counted

_FEWEST, _ENOUGH = 4, 30  # candidates
_VALUES = 4
_OPERATIONS = {"darts": STANDARD, "nb201": nb201.OPERATIONS, "macro": macro.OPERATIONS}


class Choice(NamedTuple):
    label: str
    share: float
    values: list[tuple[str, str]]  # the best first, each with its figure


class Choices(NamedTuple):
    caption: str
    rows: list[Choice]


def choices(record: Record) -> Choices | None:
    found = _learned(record) if record.last("probabilities") else _scored(record)
    return Choices(found.caption, sorted(found.rows, key=lambda row: -row.share)) if found.rows else None


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _learned(record: Record) -> Choices:
    kept: dict[str, Any] = {}
    for event in record.all("pruned", "probabilities"):
        if event["event"] == "pruned":
            kept = event["kept"]
        else:
            probabilities, named = event["probabilities"], event.get("values", kept)
    rows = []
    for label, row in probabilities.items():
        if len(row) < 2 or None in row:
            continue
        names = named.get(label, _OPERATIONS.get(record.space, ()))
        names = names if len(names) == len(row) else [f"option {index + 1}" for index in range(len(row))]
        ranked = sorted(zip(names, row), key=lambda pair: -pair[1])
        rows.append(Choice(label, ranked[0][1], [(_word(name), f"{p:.0%}") for name, p in ranked[:_VALUES]]))
    return Choices("The bar is the probability that the search learned for the likeliest value.", rows)


def _scored(record: Record) -> Choices:
    scored = [(one["architecture"], score) for one in record.candidates if (score := score_of(one)) is not None]
    groups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for architecture, score in scored:
        for label, value in architecture.items():
            groups[label][_word(value)].append(score)
    spread = max(score for _, score in scored) - min(score for _, score in scored) if scored else 0
    digits, rows = max(0, 2 - math.floor(math.log10(spread or 1))), []
    for label, by_value in groups.items():
        scores = [score for group in by_value.values() for score in group]
        if len(by_value) > 1 and len(scores) >= _FEWEST:
            mean = fmean(scores)
            leads = sorted(((fmean(group) - mean, value) for value, group in by_value.items()), reverse=True)
            leads = leads if len(leads) <= _VALUES else [*leads[: _VALUES - 1], leads[-1]]
            values = [(value, f"{lead:+.{digits}f}") for lead, value in leads]
            rows.append(Choice(label, explained([*by_value.values()]), values))
    caption = (
        f"The bar is the share of the spread in score, over {counted(len(scored), 'candidate')}, that goes with the "
        "choice. Each value has its lead over the mean."
    )
    return Choices(caption + " With so few candidates, take it as a hint." * (len(scored) < _ENOUGH), rows)


def explained(groups: list[list[float]]) -> float:
    """Kelley's epsilon squared. Unlike the plain share of variance, it does not grow with the number of values."""

    def squares(scores: list[float]) -> float:
        mean = fmean(scores)
        return sum((score - mean) ** 2 for score in scores)

    scores = [score for group in groups for score in group]
    if len(scores) == len(groups) or min(scores) == max(scores):
        return 0.0
    within = sum(map(squares, groups)) / (len(scores) - len(groups))
    return max(0.0, 1 - within / (squares(scores) / (len(scores) - 1)))
