"""Which choices mattered: from a learned distribution, or else from the candidates' scores."""

import json
import math
from collections import defaultdict
from statistics import fmean, pvariance, variance
from typing import Any, NamedTuple

from netcarve.models import macro, nb201
from netcarve.models.darts.operations import STANDARD
from netcarve.report.formatting import plural
from netcarve.report.record import Record, score_of

_MIN_CANDIDATES = 4
_ENOUGH_CANDIDATES = 30
_MAX_VALUES = 4
_OPERATIONS = {"darts": STANDARD, "nb201": nb201.OPERATIONS, "macro": macro.OPERATIONS}


class Choice(NamedTuple):
    label: str
    share: float
    values: list[tuple[str, str]]  # the best first, each with its figure


class Choices(NamedTuple):
    caption: str
    rows: list[Choice]


def choices(record: Record) -> Choices | None:
    result = _from_probabilities(record) if record.last("probabilities") else _from_scores(record)
    return Choices(result.caption, sorted(result.rows, key=lambda row: -row.share)) if result.rows else None


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _from_probabilities(record: Record) -> Choices:
    kept: dict[str, Any] = {}
    for event in record.all("pruned", "probabilities"):
        if event["event"] == "pruned":
            kept = event["kept"]
        else:
            probabilities = event["probabilities"]
            values = event.get("values", kept)
    rows = []
    for label, row in probabilities.items():
        if len(row) < 2 or None in row:
            continue
        names = values.get(label, _OPERATIONS.get(record.space, ()))
        names = names if len(names) == len(row) else [f"option {index + 1}" for index in range(len(row))]
        ranked = sorted(zip(names, row), key=lambda pair: -pair[1])
        rows.append(Choice(label, ranked[0][1], [(_text(name), f"{p:.0%}") for name, p in ranked[:_MAX_VALUES]]))
    return Choices("The bar is the probability that the search learned for the likeliest value.", rows)


def _from_scores(record: Record) -> Choices:
    candidates = [candidate for candidate in record.candidates if score_of(candidate) is not None]
    groups: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))  # scores by label and value
    for candidate in candidates:
        for label, value in candidate["architecture"].items():
            groups[label][_text(value)].append(score_of(candidate))
    all_scores: list[Any] = [score_of(candidate) for candidate in candidates]
    spread = max(all_scores, default=0) - min(all_scores, default=0)
    digits = max(0, 2 - math.floor(math.log10(spread or 1)))
    rows = []
    for label, by_value in groups.items():
        scores = [score for group in by_value.values() for score in group]
        if len(by_value) > 1 and len(scores) >= _MIN_CANDIDATES:
            mean = fmean(scores)
            leads = sorted(((fmean(group) - mean, value) for value, group in by_value.items()), reverse=True)
            del leads[_MAX_VALUES - 1 : -1]  # the best few stay, and the worst
            values = [(value, f"{lead:+.{digits}f}") for lead, value in leads]
            rows.append(Choice(label, explained_variance(list(by_value.values())), values))
    caption = (
        f"The bar is the share of the spread in score, over {plural(len(candidates), 'candidate')}, that goes with the "
        "choice. Each value has its lead over the mean."
    )
    if len(candidates) < _ENOUGH_CANDIDATES:
        caption += " With so few candidates, take it as a hint."
    return Choices(caption, rows)


def explained_variance(groups: list[list[float]]) -> float:
    """Return Kelley's epsilon squared. Unlike the plain share of variance, it does not grow with the groups' number."""
    scores = [score for group in groups for score in group]
    if len(scores) == len(groups) or min(scores) == max(scores):
        return 0.0
    within = sum(len(group) * pvariance(group) for group in groups) / (len(scores) - len(groups))
    return max(0.0, 1 - within / variance(scores))
