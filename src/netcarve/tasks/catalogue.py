"""The built-in tasks by name."""

from netcarve.tasks.base import BuiltInTask, Task
from netcarve.tasks.classification import Classification
from netcarve.tasks.multilabel import MultiLabel
from netcarve.tasks.regression import VALUES, Regression

DEFAULT_TASK = "auto"  # classes, but labels that may be something else are refused
TASKS: dict[str, type[Task]] = {
    "auto": Classification,
    "classes": Classification,
    "multilabel": MultiLabel,
    "regression": Regression,
}
# What model.json calls the scores of each task's models.
EXPORTED_SCORES = {MultiLabel.label_kind: "tags", Regression.label_kind: VALUES}
BY_SCORES: dict[str, type[BuiltInTask]] = {
    "logits": Classification,
    "lengths": Classification,
    "tags": MultiLabel,
    VALUES: Regression,
}
