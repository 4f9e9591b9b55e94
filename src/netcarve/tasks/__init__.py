"""Tasks: what a data set's labels and a network's outputs mean."""

from netcarve.tasks.base import Prediction, Task
from netcarve.tasks.classification import Classification

__all__ = ["Classification", "Prediction", "Task"]
