"""The rows that keep an accuracy honest. `netcarve --help` imports this, so it must not import PyTorch."""

from collections.abc import Iterator

from netcarve.display.text import Facts, Row
from netcarve.report.cautions import is_near_guessing, weak_classes

_RECALLS_SHOWN = 12


def lowest_recalls(classes: list[str], recall: list[float | None], shown: int = _RECALLS_SHOWN) -> str:
    recalls = sorted((share, name) for name, share in zip(classes, recall) if share is not None)
    parts = [f"{name} {share:.0%}" for share, name in recalls[:shown]]
    if len(recalls) > shown:
        parts.append("the rest no lower")
    return ", ".join(parts)


def caution_rows(figures: Facts, name: str, metric: str) -> Iterator[Row]:
    """Yield the accuracy without copies of training pictures, and that of guessing if the model is near it.

    `name` is what to call the accuracy, such as "test accuracy".
    """
    yield from copies_rows(figures, name, metric)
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


def outcome_text(counts: Facts) -> str:
    """Say what a rule catches of its class, and what that costs."""
    caught, positives, alarms, others = (counts[key] for key in ("caught", "positives", "false_alarms", "others"))
    return (
        f"catches {caught:,} of {positives:,} ({caught / max(positives, 1):.1%}), "
        f"and wrongly flags {alarms:,} of the {others:,} others ({alarms / max(others, 1):.1%})"
    )


def target_figures(figures: Facts, classes: list[str]) -> str:
    """Return one split's figures for tags or for numbers."""
    if figures.get("mae") is None:
        shares = {
            "mean_average_precision": "mAP",
            "f1_micro": "F1",
            "f1_macro": "macro F1",
            "accuracy": "all tags right",
        }
        return ", ".join(f"{name} {figures[key]:.1%}" for key, name in shares.items())
    if "mae_each" in figures:
        each = list(zip(classes, figures["mae_each"], figures["r2_each"]))[:_RECALLS_SHOWN]
        return "; ".join(f"{name}: mean error {mae:.3g}, R² {r2:.1%}" for name, mae, r2 in each)
    low, high = figures["mae_interval"]
    return (
        f"mean error {figures['mae']:.3g} (95% interval {low:.3g} to {high:.3g}), RMSE {figures['rmse']:.3g}, "
        f"R² {figures['r2']:.1%}"
    )


def weakest_tags(figures: Facts, classes: list[str]) -> Iterator[Row]:
    if figures.get("average_precision"):
        yield "weakest", f"average precision of {lowest_recalls(classes, figures['average_precision'], 3)}"


def copies_rows(figures: Facts, name: str, metric: str) -> Iterator[Row]:
    if others := figures.get("without_copies"):
        yield "no copies", _without_copies(others, name, metric)
