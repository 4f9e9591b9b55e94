"""A new task in one file: ordered grades, where a near miss is better than a far one.

    netcarve search DATA --task examples/new_task.py:Grades

The classes must be named by numbers, such as 1 to 5. To build it in as `--task grades`, move this file to
src/netcarve/tasks/ and add one line to `TASKS` in src/netcarve/tasks/catalogue.py:

    "grades": Grades,
"""

import numpy as np
import torch

from netcarve import InputError
from netcarve.tasks import Classification


class Grades(Classification):
    def __init__(self, classes, scores="logits"):
        super().__init__(classes, scores)
        try:
            self.grades = np.array([float(name) for name in classes])
        except ValueError as error:
            raise InputError("The task of grades needs classes that are named by numbers. Rename them.") from error

    def loss(self, label_smoothing=0.0):
        """Train towards soft labels that fall off with the distance from the true grade, in place of smoothing."""
        distances = np.abs(self.grades[:, None] - self.grades)
        return SoftLabelLoss(torch.tensor(-2 * distances, dtype=torch.float32).softmax(1), super().loss())

    def metrics(self, outputs, labels):
        answers = [prediction.label for prediction in self.decode(outputs)]
        mean_distance = np.abs(self.grades[answers] - self.grades[labels]).mean()
        return super().metrics(outputs, labels) | {"mean_distance": float(mean_distance)}


class SoftLabelLoss(torch.nn.Module):
    """A module, so that netcarve moves its table to the device."""

    def __init__(self, table, cross_entropy):
        super().__init__()
        self.register_buffer("table", table)
        self.cross_entropy = cross_entropy

    def forward(self, outputs, labels):
        # Some methods pass a teacher's probabilities, which are soft already.
        return self.cross_entropy(outputs, labels if labels.is_floating_point() else self.table[labels])
