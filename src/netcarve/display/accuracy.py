"""The rows that keep an accuracy honest. `netcarve --help` imports this, so it must not import PyTorch."""

from collections.abc import Iterator

from netcarve.display.text import Facts, Row
from netcarve.report.cautions import is_near_guessing, weak_classes

_RECALLS_SHOWN = 12


def lowest_recalls(classes: list[str], recall: list[float | None]) -> str:
    recalls = sorted((share, name) for name, share in zip(classes, recall) if share is not None)
    parts = [f"{name} {share:.0%}" for share, name in recalls[:_RECALLS_SHOWN]]
    if len(recalls) > _RECALLS_SHOWN:
        parts.append("the rest no lower")
    return ", ".join(parts)


def caution_rows(figures: Facts, name: str, metric: str) -> Iterator[Row]:
    """Yield the accuracy without copies of training pictures, and that of guessing if the model is near it.

    `name` is what to call the accuracy, such as "test accuracy".
    """
    if others := figures.get("without_copies"):
        yield "no copies", _without_copies(others, name, metric)
    if is_near_guessing(figures):
        yield "guessing", f"always naming the largest class gives {figures['largest_class_accuracy']:.1%} {name}"


def weakest_rows(figures: Facts, classes: list[str], split: str) -> Iterator[Row]:
    """Yield the recall of the classes that are far below the accuracy, if there are any."""
    if weak := weak_classes(figures, classes):
        recalls = ", ".join(f"{recall:.0%} of {name}" for name, recall in weak[:3])
        more = f", and {len(weak) - 3:,} more classes far below the accuracy" if len(weak) > 3 else ""
        yield "weakest", f"{split} recall {recalls}{more}"


def _without_copies(others: Facts, name: str, metric: str) -> str:
    if not others["samples"]:
        return "none: training had every one of these pictures, or a near-duplicate"
    low, high = others["accuracy_interval"] or (0, 1)
    text = f"{others['accuracy']:.1%} {name} (95% interval {low:.0%} to {high:.0%})"
    if metric == "balanced" and others["balanced_accuracy"] is not None:
        text += f", {others['balanced_accuracy']:.1%} balanced,"
    return f"{text} on the {others['samples']:,} pictures with no near-duplicate among all that it trained on"
