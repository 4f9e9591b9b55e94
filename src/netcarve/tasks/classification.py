"""The task in which each picture has exactly one class."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.outputs import class_scores
from netcarve.tasks.base import BuiltInTask, LossFunction
from netcarve.tasks.intervals import share_interval

_SHARPEN = 1.5  # undoes the caution that label smoothing teaches, so that the loss follows the error


class _CrossEntropy(nn.CrossEntropyLoss):
    def forward(self, outputs: Any, labels: Tensor) -> Tensor:
        if labels.is_floating_point():  # a teacher's probabilities, which need no smoothing
            return F.cross_entropy(class_scores(outputs), labels)
        return super().forward(class_scores(outputs), labels)


class Classification(BuiltInTask):
    """Each picture has one class. The network gives a score to each class, and the highest is its answer."""

    def loss(self, label_smoothing: float = 0.0) -> LossFunction:
        return _CrossEntropy(label_smoothing=label_smoothing)

    def search_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(outputs * _SHARPEN, labels)

    def encode(self, labels: Tensor) -> Tensor:
        return F.one_hot(labels, len(self.classes))

    def correct(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs.argmax(1) == labels

    def probabilities(self, outputs: Tensor) -> Tensor:
        if self.scores != "logits" and self.temperature is None:
            return outputs
        logits = outputs if self.scores == "logits" else outputs.clamp(min=1e-9).log()
        return (logits / (self.temperature or 1)).softmax(1)

    def answers(self, outputs: Tensor) -> np.ndarray:
        return outputs.argmax(1).numpy()

    def as_text(self, label: Any) -> str:
        return self.classes[label]

    def doubts(self, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
        """Return the likeliest other class's share of what it and the label have together."""
        probabilities = self.probabilities(outputs.double()).numpy()
        own = probabilities[np.arange(len(labels)), labels]
        probabilities[np.arange(len(labels)), labels] = 0
        return probabilities.max(1) / (probabilities.max(1) + own)

    def metrics(self, outputs: Tensor, labels: np.ndarray) -> dict[str, Any]:
        """Return accuracy, balanced accuracy, the 95% interval of each, and each class's recall.

        Balanced accuracy is the mean recall of the classes that have pictures. The others have a recall of None.
        """
        return metrics_of_answers(self.answers(outputs), labels, len(self.classes))

    def chance(self, labels: np.ndarray) -> float:
        return float(np.bincount(labels).max() / len(labels))


def metrics_of_answers(answers: np.ndarray, labels: np.ndarray, classes: int) -> dict[str, Any]:
    """Return what `Classification.metrics` does, given the class that the model names for each picture."""
    right = np.bincount(labels[answers == labels], minlength=classes)
    pictures = np.bincount(labels, minlength=classes)
    present = pictures > 0
    shares = {
        "accuracy": float(right.sum() / pictures.sum()),
        "balanced_accuracy": float((right[present] / pictures[present]).mean()),
    }
    recall = [float(hits / count) if count else None for hits, count in zip(right, pictures)]
    return shares | intervals(shares, labels, np.arange(len(labels))) | {"recall": recall}


def intervals(metrics: dict[str, Any], labels: np.ndarray, groups: np.ndarray) -> dict[str, list[float]]:
    """Return the 95% intervals of the accuracy and the balanced accuracy, as far as `metrics` has those.

    A mean over classes is only as sure as its small classes allow.
    """
    weights = {"accuracy": None, "balanced_accuracy": 1 / np.bincount(labels)[labels]}
    return {
        f"{name}_interval": share_interval(metrics[name], groups, weights[name]) for name in weights if name in metrics
    }
