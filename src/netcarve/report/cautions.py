"""Decides when an accuracy needs another figure beside it. The summaries and the report share these rules."""

from typing import Any

Figures = dict[str, Any]  # of one split, as `evaluate` returns them
METRIC_NAMES = {"accuracy": "accuracy", "balanced": "balanced accuracy", "exact": "exact-match accuracy", "r2": "R²"}
# In a result. For numbers, its "accuracy" is R², or 0 if that is negative.
METRIC_KEYS = {"accuracy": "accuracy", "balanced": "balanced_accuracy", "exact": "accuracy", "r2": "accuracy"}
OUTPUT_NOUNS = {"classes": ("class", "classes"), "multilabel": ("tag", "tags"), "regression": ("number", "numbers")}
_KEYS = ("accuracy", "accuracy_interval", "recall", "largest_class_accuracy", "without_copies")
_FAR_BELOW = 0.15
_NEAR = 0.1


def of_split(result: dict[str, Any], split: str) -> Figures:
    """Return one split's figures from a run's result. An older result lacks some."""
    by_split = {key: value for key, value in result.items() if isinstance(value, dict) and "validation" in value}
    return dict.fromkeys(_KEYS) | {key: value.get(split) for key, value in by_split.items()}


def plain_name(metric: str) -> str:
    """Return the name of what a result calls "accuracy"."""
    return METRIC_NAMES["accuracy" if metric == "balanced" else metric]


def counted_outputs(count: int, task: str | None) -> str:
    one, several = OUTPUT_NOUNS[task or "classes"]
    return f"{count:,} {one if count == 1 else several}"


def weak_classes(figures: Figures, classes: list[str]) -> list[tuple[str, float]]:
    """Return the classes whose recall is far below the accuracy, the weakest first."""
    recalls = sorted((recall, name) for name, recall in zip(classes, figures.get("recall") or ()) if recall is not None)
    return [(name, recall) for recall, name in recalls if recall <= figures["accuracy"] - _FAR_BELOW]


def is_near_guessing(figures: Figures) -> bool:
    """Return whether always naming the largest class comes within ten points of the accuracy, or its interval."""
    guessing = figures.get("largest_class_accuracy")
    lowest, _ = figures.get("accuracy_interval") or (1, 1)
    return guessing is not None and guessing >= min(figures["accuracy"] - _NEAR, lowest)
