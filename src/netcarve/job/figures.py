"""The figures of a finished model on one split, which a run's result and `evaluate` both report."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netcarve.data.dataset import CLASSES, REGRESSION, Split
from netcarve.tasks import Classification, Prediction, Task
from netcarve.tasks.base import BuiltInTask
from netcarve.tasks.classification import intervals, metrics_of_answers
from netcarve.tasks.curves import Reliability, reliability

_WITHOUT_COPIES = ("accuracy", "accuracy_interval", "balanced_accuracy", "balanced_accuracy_interval")
_MOST_KEPT_CLASSES = 2


class Answers:
    """A model's answers for some pictures, from the batches of its outputs.

    Attributes:
        predictions: Each picture's likeliest class, if the task has classes.
        labels: The classes that count as its answers. A caller may put others in place of the likeliest.
        outputs: They are not kept for plain classes, unless those are two. With many, they would fill the memory.
    """

    def __init__(self, task: Task, batches: Iterable[Tensor]) -> None:
        self.task = task
        self.predictions: list[Prediction] = []
        self._has_own_metrics = type(task).metrics is not Classification.metrics
        needs_outputs = self._has_own_metrics or len(task.classes) <= _MOST_KEPT_CLASSES
        kept = []
        for outputs in batches:
            if task.label_kind == CLASSES:
                self.predictions += task.decode(outputs)
            if needs_outputs:
                kept.append(outputs)
        self.outputs = torch.cat(kept) if kept else torch.zeros(0)
        self.labels = np.array([prediction.label for prediction in self.predictions], np.int64)

    def metrics(self, split: Split, chosen: np.ndarray | slice = slice(None)) -> dict[str, Any]:
        """Return the task's metrics on the chosen pictures. In the intervals, a group counts as one picture."""
        task = self.task
        part = split.take(chosen)
        groups = part.groups_or_singles()
        if self._has_own_metrics:
            metrics = task.metrics(self.outputs[chosen], part.targets)
        else:
            metrics = metrics_of_answers(self.labels[chosen], part.labels, len(task.classes))
        if isinstance(task, BuiltInTask) and task.label_kind != CLASSES:
            return metrics | task.intervals(self.outputs[chosen], part.targets, groups)
        has_groups = len(np.unique(groups)) < len(groups)
        return metrics | intervals(metrics, part.labels, groups) if has_groups else metrics

    def reliability(self, split: Split) -> Reliability | None:
        """Return how well the probabilities hold: of each picture's likeliest class, or of all its tags."""
        if self.task.label_kind == REGRESSION:
            return None
        if self.task.label_kind != CLASSES:
            return reliability(self.task.probabilities(self.outputs).numpy().ravel(), split.targets.ravel())
        labels, probabilities = map(np.array, zip(*self.predictions))
        return reliability(probabilities, labels == split.labels)


def figures(answers: Answers, split: Split, is_seen: np.ndarray) -> dict[str, Any]:
    """Return the task's metrics and the calibration error, with two figures that put them in proportion.

    "largest_class_accuracy" is that of always naming the largest class. "without_copies" is None unless training had
    some of the pictures or their near-duplicates, which `is_seen` marks. It then has the figures for the others.
    """
    without_copies = None
    if is_seen.any():
        others = {} if is_seen.all() else answers.metrics(split, ~is_seen)
        without_copies = {"samples": int((~is_seen).sum()), **{key: others.get(key) for key in _WITHOUT_COPIES}}
    found = answers.metrics(split)
    if held := answers.reliability(split):
        found["calibration_error"] = round(held.error, 4)
    return found | {"largest_class_accuracy": answers.task.chance(split.targets), "without_copies": without_copies}


def seen_in(split: Split, trained: Iterable[Split]) -> np.ndarray:
    """Mark the pictures of a split that share their group with one that was trained on."""
    if split.groups is None:
        return np.zeros(len(split), bool)
    return np.isin(split.groups, np.concatenate([other.groups_or_singles() for other in trained]))
