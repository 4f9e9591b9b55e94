"""Decides whether a trained network's head knows the data's classes, and in which order."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.data.names import listing

_SLACK = 0.15  # how far below a new head's accuracy the old one's may be, if it is to count as knowing the classes
_MOST_LISTED = 20
_CLEARLY_BETTER = 2  # a new order must get this many times as many of the classes' pictures right


class HeadDecision(NamedTuple):
    order: list[int] | None  # for each class, the output that stands for it. None if the head is replaced.
    explanation: str
    is_surprising: bool = False

    @property
    def is_kept(self) -> bool:
        return self.order is not None


def best_order(scores: Tensor, labels: Tensor) -> list[int]:
    """Return an output for each class, so that the pictures' scores for their own classes add up to the most."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    totals = F.one_hot(labels, scores.shape[1]).double().T @ scores.double()
    return linear_sum_assignment(totals.numpy(), maximize=True)[1].tolist()


def by_names(outputs: int, names: Sequence[str] | None, classes: Sequence[str]) -> HeadDecision | None:
    """Decide without pictures, if the number or the names of the outputs settle it."""
    if outputs != len(classes):
        return HeadDecision(None, f"The head has {outputs} outputs for {len(classes)} classes, so it is replaced.")
    if names and sorted(names) == sorted(classes):
        return HeadDecision([names.index(name) for name in classes], "The head names the same classes, and is kept.")
    return None


def by_evidence(logits: Tensor, labels: Tensor, classes: Sequence[str], new_accuracy: float) -> HeadDecision:
    """Decide by the head's answers on training pictures. `new_accuracy` is what a new head would reach on them."""
    answers = logits.argmax(1)
    chance = float(labels.bincount().max() / len(labels))
    needed = max(new_accuracy - _SLACK, chance + (1 - chance) / 5)
    order = _clear_changes(best_order(F.one_hot(answers, len(classes)), labels), answers, labels)
    accuracy = float((torch.tensor(order)[labels] == answers).float().mean())
    evidence = f"{accuracy:.0%} of {len(labels)} training pictures"
    if accuracy < needed:
        explanation = (
            f"The head has as many outputs as there are classes, but in the best order gets only {evidence} right, "
            "so it is replaced. If it knows these classes, check --weights, --image-size and the normalisation."
        )
        return HeadDecision(None, explanation, is_surprising=True)
    if order == sorted(order):
        explanation = f"The head is kept: with its outputs in the order of the classes, it gets {evidence} right."
        return HeadDecision(order, explanation)
    names = [classes[order.index(output)] for output in range(len(classes))]
    explanation = (
        f"The head is kept, but has the classes in another order: {listing(names, _MOST_LISTED)}. In that order it "
        f"gets {evidence} right. The new model's outputs follow the classes in model.json."
    )
    return HeadDecision(order, explanation, is_surprising=True)


def _clear_changes(order: list[int], answers: Tensor, labels: Tensor) -> list[int]:
    """Undo each cycle of a permutation that few pictures speak for, as when two classes are merely confused."""
    result = list(range(len(order)))
    seen: set[int] = set()
    for start in range(len(order)):
        cycle = []
        while start not in seen:
            seen.add(start)
            cycle.append(start)
            start = order[start]
        right_before = sum(int(((labels == index) & (answers == index)).sum()) for index in cycle)
        right_after = sum(int(((labels == index) & (answers == order[index])).sum()) for index in cycle)
        if right_after > max(_CLEARLY_BETTER * right_before, len(cycle)):
            for index in cycle:
                result[index] = order[index]
    return result
