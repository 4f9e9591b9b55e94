"""From the probabilities that a search has learnt to one network: pruning, picking, and the cap on skips."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from netcarve.methods.darts.relaxation import Decision, Probabilities
from netcarve.space import Architecture

Decisions = Mapping[str, Decision]
_TIE = 1e-7  # closer than float32 can tell, at these sizes
_NONE_PENALTY = 100


class Pick(NamedTuple):
    values: Architecture  # a node's inputs are in the order in which its genotype lists them
    used: list[str]  # the layer choices that it runs
    ties: list[str]  # the labels that a tie decided


def _top(scores: Mapping[int, float], count: int, later_wins: bool) -> tuple[list[int], bool]:
    """Return the indices of the `count` highest scores, best first, and whether the next one is as high."""
    order = sorted(scores, key=lambda index: (-scores[index], -index if later_wins else index))
    is_tie = len(order) > count and scores[order[count - 1]] - scores[order[count]] < _TIE
    return order[:count], is_tie


def pruned(decisions: Decisions, probabilities: Probabilities, keep: int) -> tuple[dict[str, tuple], list[str]]:
    """Return each layer choice's `keep` most probable values, `none` like any other, and the labels that tied."""
    kept, ties = {}, []
    for label, decision in decisions.items():
        if decision.is_layer:
            indices, is_tie = _top(dict(enumerate(probabilities[label])), keep, later_wins=True)
            kept[label] = tuple(decision.values[index] for index in sorted(indices))
            if is_tie:
                ties.append(label)
    return kept, ties


def pick(decisions: Decisions, probabilities: Probabilities, progressive: bool = False) -> Pick:
    """Give each edge its most probable operation but `none`, and each node its most probable edges.

    DARTS gives ties to the earlier and lists the better edge first. P-DARTS, which is `progressive`, gives them to
    the later and lists edges by their source.
    """
    values, strength = {}, {}
    is_tie = {}
    unused = set()
    for label, decision in decisions.items():
        if not decision.inputs:
            row = dict(enumerate(probabilities.get(label, [1.0])))
            allowed = {index: p for index, p in row.items() if index not in decision.absent} or row
            (index,), is_tie[label] = _top(allowed, 1, progressive)
            values[label] = decision.values[index]
            strength[label] = row[index]
    for label, decision in decisions.items():
        if decision.inputs:
            scores = probabilities.get(label, [1.0] * decision.inputs)
            if decision.edges:
                scores = [score * strength[edge] for score, edge in zip(scores, decision.edges)]
            mean = sum(scores) / len(scores)
            count = decision.chosen or len([score for score in scores if score >= mean - _TIE])
            indices, is_tie[label] = _top(dict(enumerate(scores)), count, progressive)
            values[label] = tuple(sorted(indices) if progressive else indices)
            unused |= set(decision.edges) - {edge for index, edge in enumerate(decision.edges) if index in indices}
    used = [label for label, decision in decisions.items() if decision.is_layer and label not in unused]
    ties = [label for label in is_tie if is_tie[label] and label not in unused]
    return Pick(Architecture({label: values[label] for label in decisions}), used, ties)


def _index(decisions: Decisions, picked: Pick, label: str) -> int:
    return decisions[label].values.index(picked.values[label])


def skips(decisions: Decisions, picked: Pick) -> list[str]:
    """Return the labels of the pick's skip connections, apart from those of the reduction cell."""
    labels = (label for label in picked.used if not label.startswith("reduce"))
    return [label for label in labels if _index(decisions, picked, label) in decisions[label].skips]


def capped(decisions: Decisions, probabilities: Probabilities) -> Iterator[tuple[int | None, Pick]]:
    """Yield the pick of P-DARTS without a cap on skips, and then under each lower cap for as long as one can hold."""
    rows = {label: list(row) for label, row in probabilities.items()}  # a skip that is ruled out gets -1
    picked = pick(decisions, rows, progressive=True)
    yield None, picked
    for cap in reversed(range(len(skips(decisions, picked)))):
        while len(skips(decisions, picked)) > cap:
            strength = {label: rows[label][_index(decisions, picked, label)] for label in skips(decisions, picked)}
            removable = [label for label in strength if strength[label] >= 0]
            if not removable:
                return
            weakest = min(removable, key=strength.__getitem__)
            rows[weakest][_index(decisions, picked, weakest)] = -1
            picked = pick(decisions, rows, progressive=True)
        yield cap, picked


def unlearned(decisions: Decisions, picked: Pick) -> list[str]:
    """Return the cells, or "network", in which no picked operation has weights although some might have."""
    groups: dict[str, list[str]] = {}
    for label in decisions:
        cell = next((f"{name} cell" for name in ("normal", "reduce") if label.startswith(name)), "network")
        groups.setdefault(cell, []).append(label)
    with_weights = {label for label in picked.used if _index(decisions, picked, label) in decisions[label].learned}
    return [
        name
        for name, labels in groups.items()
        if with_weights.isdisjoint(labels) and (name != "network" or any(decisions[label].learned for label in labels))
    ]


def log_probability(decisions: Decisions, probabilities: Probabilities, values: Mapping[str, Sequence]) -> float:
    """Return the log-probability of an architecture's `values`, less a penalty for each `none` among them."""

    def of_label(label: str, row: list[float]) -> float:
        decision = decisions[label]
        indices = values[label] if decision.inputs else [decision.values.index(values[label])]
        return sum(math.log(row[i] + 1e-30) - (_NONE_PENALTY if i in decision.absent else 0) for i in indices)

    return sum(of_label(label, row) for label, row in probabilities.items())
