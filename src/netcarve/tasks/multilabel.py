"""The task in which a picture has any number of labels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.outputs import class_scores
from netcarve.tasks.base import BuiltInTask, LossFunction
from netcarve.tasks.curves import average_precision
from netcarve.tasks.intervals import share_interval


class MultiLabel(BuiltInTask):
    """Each output is the logit of one tag. A label is a row of ones and zeros.

    Attributes:
        thresholds: The probability from which a tag is given, or one such for each tag.
    """

    label_kind = "multilabel"
    thresholds: float | np.ndarray = 0.5

    def loss(self, label_smoothing: float = 0.0) -> LossFunction:
        """Return the binary cross-entropy. It is not smoothed, which would swamp a rare tag."""
        return self.search_loss

    def search_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return len(self.classes) * F.binary_cross_entropy_with_logits(class_scores(outputs).float(), labels)

    def encode(self, labels: Tensor) -> Tensor:
        return labels - 0.5

    def correct(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return ((outputs >= 0) == (labels > 0.5)).all(1)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return torch.sigmoid(outputs / (self.temperature or 1))

    def answers(self, outputs: Tensor) -> np.ndarray:
        return self.probabilities(outputs.double()).numpy() >= self.thresholds

    def as_text(self, label: Any) -> str:
        return "|".join(name for name, is_given in zip(self.classes, label) if is_given)

    def doubts(self, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
        return np.abs(self.probabilities(outputs.double()).numpy() - labels).max(1)

    def metrics(self, outputs: Tensor, labels: np.ndarray) -> dict[str, Any]:
        """Return the usual figures. "accuracy" is the share of the pictures whose tags are all right.

        Means over tags leave out those that no picture has. In the lists, such a tag has None.
        """
        given = self.answers(outputs)
        has = labels > 0.5
        hits, found, true = (given & has).sum(0), given.sum(0), has.sum(0)
        present = true > 0
        by_tag = [average_precision(*pair) if pair[1].any() else None for pair in zip(outputs.numpy().T, has.T)]
        return {
            "accuracy": float((given == has).all(1).mean()),
            "mean_average_precision": _mean([value for value in by_tag if value is not None]),
            "f1_micro": float(2 * hits.sum() / max(found.sum() + true.sum(), 1)),
            "f1_macro": _mean(2 * hits[present] / (found + true)[present]),
            "average_precision": by_tag,
            "tag_precision": [float(part / whole) if whole else None for part, whole in zip(hits, found)],
            "recall": [float(part / whole) if whole else None for part, whole in zip(hits, true)],
        }

    def intervals(self, outputs: Tensor, labels: np.ndarray, groups: np.ndarray) -> dict[str, list[float]]:
        return {"accuracy_interval": share_interval(1 - self.errors(outputs, labels).mean(), groups)}

    def chance(self, labels: np.ndarray) -> float:
        return float(np.unique(labels, axis=0, return_counts=True)[1].max() / len(labels))

    def agreement(self, first: Tensor, second: Tensor) -> float:
        return float(1 - self.errors(first, self.answers(second)).mean())


def _mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else 0.0
