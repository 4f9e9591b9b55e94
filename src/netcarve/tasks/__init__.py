"""Tasks: what a data set's labels and a network's outputs mean."""

from netcarve.tasks.base import Prediction, Task
from netcarve.tasks.classification import Classification
from netcarve.tasks.multilabel import MultiLabel
from netcarve.tasks.regression import Regression

__all__ = ["Classification", "MultiLabel", "Prediction", "Regression", "Task"]
