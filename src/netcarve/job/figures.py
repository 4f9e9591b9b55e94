"""The figures of a finished model on one split, which a run's result and `evaluate` both report."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netcarve.data.dataset import Split
from netcarve.tasks import Classification, Prediction, Task
from netcarve.tasks.classification import intervals, metrics_of_answers

_WITHOUT_COPIES = ("accuracy", "accuracy_interval", "balanced_accuracy", "balanced_accuracy_interval")


class Answers:
    """A model's answers for some pictures, from the batches of its outputs.

    The outputs are kept only for a task with metrics of its own: with many classes they would fill the memory.
    """

    def __init__(self, task: Task, batches: Iterable[Tensor]) -> None:
        self.task = task
        self.predictions: list[Prediction] = []
        needs_outputs = type(task).metrics is not Classification.metrics
        kept = []
        for outputs in batches:
            self.predictions += task.decode(outputs)
            if needs_outputs:
                kept.append(outputs)
        self._outputs = torch.cat(kept) if needs_outputs else None

    @property
    def labels(self) -> np.ndarray:
        return np.array([prediction.label for prediction in self.predictions], np.int64)

    def metrics(self, split: Split, chosen: np.ndarray | slice = slice(None)) -> dict[str, Any]:
        """Return the task's metrics on the chosen pictures. In the intervals, a group counts as one picture."""
        part = split.take(chosen)
        if self._outputs is None:
            metrics = metrics_of_answers(self.labels[chosen], part.labels, len(self.task.classes))
        else:
            metrics = self.task.metrics(self._outputs[chosen], part.labels)
        groups = part.groups_or_singles()
        has_groups = len(np.unique(groups)) < len(groups)
        return metrics | intervals(metrics, part.labels, groups) if has_groups else metrics


def figures(answers: Answers, split: Split, is_seen: np.ndarray) -> dict[str, Any]:
    """Return the task's metrics, with two figures that put them in proportion.

    "largest_class_accuracy" is that of always naming the largest class. "without_copies" is None unless training had
    some of the pictures or their near-duplicates, which `is_seen` marks. It then has the figures for the others.
    """
    without_copies = None
    if is_seen.any():
        others = {} if is_seen.all() else answers.metrics(split, ~is_seen)
        without_copies = {"samples": int((~is_seen).sum()), **{key: others.get(key) for key in _WITHOUT_COPIES}}
    chance = answers.task.chance(split.labels)
    return answers.metrics(split) | {"largest_class_accuracy": chance, "without_copies": without_copies}


def seen_in(split: Split, trained: Iterable[Split]) -> np.ndarray:
    """Mark the pictures of a split that share their group with one that was trained on."""
    if split.groups is None:
        return np.zeros(len(split), bool)
    return np.isin(split.groups, np.concatenate([other.groups_or_singles() for other in trained]))
