"""The task in which each picture has exactly one class."""

import math
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.outputs import class_scores
from netcarve.tasks.base import LossFunction, Prediction, Task

_Z = 1.96  # standard deviations in a 95% interval
_SHARPEN = 1.5  # undoes the caution that label smoothing teaches, so that the loss follows the error


class _CrossEntropy(nn.CrossEntropyLoss):
    def forward(self, outputs: Any, labels: Tensor) -> Tensor:
        if labels.is_floating_point():  # a teacher's probabilities, which need no smoothing
            return F.cross_entropy(class_scores(outputs), labels)
        return super().forward(class_scores(outputs), labels)


class Classification(Task):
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
        return outputs.softmax(1) if self.scores == "logits" else outputs

    def decode(self, outputs: Tensor) -> list[Prediction]:
        labels = outputs.argmax(1)
        probabilities = self.probabilities(outputs).gather(1, labels[:, None])[:, 0]
        return [Prediction(*pair) for pair in zip(labels.tolist(), probabilities.tolist())]

    def metrics(self, outputs: Tensor, labels: np.ndarray) -> dict[str, Any]:
        """Return accuracy, balanced accuracy, the 95% interval of each, and each class's recall.

        Balanced accuracy is the mean recall of the classes that have pictures. The others have a recall of None.
        """
        return metrics_of_answers(outputs.argmax(1).numpy(), labels, len(self.classes))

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

    They use Kish's effective sample size. The pictures of one group are taken to be right or wrong together, and a
    mean over classes is only as sure as its small classes allow.
    """
    _, members = np.unique(groups, return_inverse=True)
    weights = {"accuracy": np.ones(len(labels)), "balanced_accuracy": 1 / np.bincount(labels)[labels]}
    found = {}
    for name, weight in weights.items():
        if name in metrics:
            of_groups = np.bincount(members, weight)
            found[f"{name}_interval"] = _wilson_interval(metrics[name], of_groups.sum() ** 2 / (of_groups**2).sum())
    return found


def _wilson_interval(share: float, size: float) -> list[float]:
    """Return Wilson's 95% interval. SciPy's takes only whole counts, and an effective sample size is not one."""
    centre = share + _Z**2 / (2 * size)
    radius = _Z * math.sqrt(share * (1 - share) / size + (_Z / size) ** 2 / 4)
    ends = np.array([centre - radius, centre + radius]) / (1 + _Z**2 / size)
    return [round(end, 4) for end in ends.clip(0, 1).tolist()]
