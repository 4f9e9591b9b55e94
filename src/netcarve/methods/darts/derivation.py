"""From the probabilities that a search has learnt to one network: pruning, picking, and the cap on skips."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from netcarve.methods.darts.relaxation import Decision, Probabilities
from netcarve.space import Architecture

Decisions = Mapping[str, Decision]
_TIE = 1e-7  # closer than float32 can tell, at these sizes


class Pick(NamedTuple):
    values: Architecture  # a node's inputs are in the order in which its genotype lists them
    used: list[str]  # the layer choices that it runs
    ties: list[str]


def _best(scores: Mapping[int, float], count: int, later_wins: bool) -> tuple[list[int], bool]:
    """The places of the highest scores, best first, and whether the next one is as high."""
    order = sorted(scores, key=lambda place: (-scores[place], -place if later_wins else place))
    return order[:count], len(order) > count and scores[order[count - 1]] - scores[order[count]] < _TIE


def pruned(decisions: Decisions, probabilities: Probabilities, keep: int) -> tuple[dict[str, tuple], list[str]]:
    """Each layer choice's most probable values, `none` like any other, and the labels where that was a tie."""
    kept, ties = {}, []
    for label, decision in decisions.items():
        if decision.is_layer:
            places, tied = _best(dict(enumerate(probabilities[label])), keep, later_wins=True)
            kept[label] = tuple(decision.values[place] for place in sorted(places))
            ties += [label] * tied
    return kept, ties


def pick(decisions: Decisions, probabilities: Probabilities, progressive: bool = False) -> Pick:
    """An edge takes its most probable operation but `none`, and a node its most probable edges.

    DARTS gives ties to the earlier and lists the better edge first. P-DARTS gives them to the later and
    lists edges by their source.
    """
    values, strength, ties, idle = {}, {}, [], set()
    for label, decision in decisions.items():
        if not decision.inputs:
            row = dict(enumerate(probabilities.get(label, [1.0])))
            allowed = {place: p for place, p in row.items() if place not in decision.absent} or row
            (place,), tied = _best(allowed, 1, progressive)
            values[label], strength[label] = decision.values[place], row[place]
            ties += [label] * tied
    for label, decision in decisions.items():
        if decision.inputs:
            scores = probabilities.get(label, [1.0] * decision.inputs)
            scores = [score * strength[edge] for score, edge in zip(scores, decision.edges)] or scores
            above_the_mean = sum(score >= sum(scores) / len(scores) - _TIE for score in scores)
            places, tied = _best(dict(enumerate(scores)), decision.chosen or above_the_mean, progressive)
            values[label] = tuple(sorted(places) if progressive else places)
            idle |= set(decision.edges) - {edge for place, edge in enumerate(decision.edges) if place in places}
            ties += [label] * tied
    used = [label for label, decision in decisions.items() if decision.is_layer and label not in idle]
    return Pick(Architecture({label: values[label] for label in decisions}), used, [t for t in ties if t not in idle])


def _place(decisions: Decisions, found: Pick, label: str) -> int:
    return decisions[label].values.index(found.values[label])


def skips(decisions: Decisions, found: Pick) -> list[str]:
    """Those outside the reduction cell."""
    labels = (label for label in found.used if not label.startswith("reduce"))
    return [label for label in labels if _place(decisions, found, label) in decisions[label].skips]


def capped(decisions: Decisions, probabilities: Probabilities) -> Iterator[tuple[int | None, Pick]]:
    """P-DARTS: the pick without a cap on skips, and then under each cap below its count, as far as any can hold."""
    left = {label: list(row) for label, row in probabilities.items()}
    found = pick(decisions, left, progressive=True)
    yield None, found
    for cap in reversed(range(len(skips(decisions, found)))):
        while len(chosen := skips(decisions, found)) > cap:
            standing = {label: p for label in chosen if (p := left[label][_place(decisions, found, label)]) >= 0}
            if not standing:
                return
            weakest = min(standing, key=standing.__getitem__)
            left[weakest][_place(decisions, found, weakest)] = -1
            found = pick(decisions, left, progressive=True)
        yield cap, found


def unlearned(decisions: Decisions, found: Pick) -> list[str]:
    """The cells, or the whole network, in which no picked operation has weights although some might have."""
    groups: dict[str, list[str]] = {}
    for label in decisions:
        cell = next((f"{name} cell" for name in ("normal", "reduce") if label.startswith(name)), "network")
        groups.setdefault(cell, []).append(label)
    return [
        name
        for name, labels in groups.items()
        if (name != "network" or any(decisions[label].learned for label in labels))
        and not any(
            _place(decisions, found, label) in decisions[label].learned for label in labels if label in found.used
        )
    ]


def log_probability(decisions: Decisions, probabilities: Probabilities, values: Mapping[str, Sequence]) -> float:
    def of(label: str, row: list[float]) -> float:
        places = values[label] if decisions[label].inputs else [decisions[label].values.index(values[label])]
        return sum(math.log(row[place] + 1e-30) - 100 * (place in decisions[label].absent) for place in places)

    return sum(of(label, row) for label, row in probabilities.items())
