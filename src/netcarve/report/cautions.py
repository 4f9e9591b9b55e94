"""Decides when an accuracy needs another figure beside it. The summaries and the report share these rules."""

from typing import Any

Figures = dict[str, Any]  # of one split, as `evaluate` returns them
METRIC_NAMES = {"accuracy": "accuracy", "balanced": "balanced accuracy"}
METRIC_KEYS = {"accuracy": "accuracy", "balanced": "balanced_accuracy"}  # in a result
_KEYS = ("accuracy", "accuracy_interval", "recall", "largest_class_accuracy", "without_copies")
_FAR_BELOW = 0.15
_NEAR = 0.1


def of_split(result: dict[str, Any], split: str) -> Figures:
    """Return one split's figures from a run's result. An older result lacks some."""
    return {key: (result.get(key) or {}).get(split) for key in _KEYS}


def weak_classes(figures: Figures, classes: list[str]) -> list[tuple[str, float]]:
    """Return the classes whose recall is far below the accuracy, the weakest first."""
    recalls = sorted((recall, name) for name, recall in zip(classes, figures.get("recall") or ()) if recall is not None)
    return [(name, recall) for recall, name in recalls if recall <= figures["accuracy"] - _FAR_BELOW]


def is_near_guessing(figures: Figures) -> bool:
    """Return whether always naming the largest class comes within ten points of the accuracy, or its interval."""
    guessing = figures.get("largest_class_accuracy")
    lowest, _ = figures.get("accuracy_interval") or (1, 1)
    return guessing is not None and guessing >= min(figures["accuracy"] - _NEAR, lowest)
