"""Reads the cells of a column of labels, and warns of labels that are probably not what they seem."""

import re
from collections.abc import Collection, Sequence

from netcarve.data.names import listing

Labels = tuple[str, ...]  # of one picture: none, one or several
_NO_LABEL = ("", "nan", "n/a", "#n/a", "na", "null")
_PROBABLY_NO_LABEL = ("?", "??", "-", "--", "tbd", "todo", "unlabeled", "unlabelled", "unsorted")
_LIST = re.compile(r"""(?:\{\s*"choices":\s*)?\[(\s*["'].*["']\s*)\]\s*\}?""")


def label_of(cell: object) -> str | None:
    """Return the text of a cell, if any. A spreadsheet writes 3 as 3.0, and has many ways to write nothing."""
    text = re.sub(r"^(-?\d+)[.,]0+$", r"\1", str(cell).strip())
    return None if cell is None or text.casefold() in _NO_LABEL else text


def labels_in(cells: Sequence[str]) -> list[Labels]:
    """Return the labels in each cell of a column."""
    labels = {cell: _labels(cell) for cell in set(cells)}
    return [labels[cell] for cell in cells]


def _labels(cell: str) -> Labels:
    if listed := _LIST.fullmatch(cell):
        return tuple(dict.fromkeys(text for _, text in re.findall(r"""(["'])(.*?)\1""", listed[1]) if text))
    label = label_of(cell)
    return () if label is None or label == "[]" else (label,)


def odd_label_warnings(labels: Collection[str]) -> list[str]:
    """Warn of labels that differ only in their spelling, that may mean no label, or that are made of other labels."""
    warnings = []
    spellings: dict[str, list[str]] = {}
    for label in sorted(labels):
        spellings.setdefault(" ".join(label.casefold().split()), []).append(label)
    # Single letters, such as A and a, are meant to differ.
    if alike := [label for same in spellings.values() if len(same) > 1 and len(same[0]) > 1 for label in same]:
        warnings.append(f"Labels that differ only in letter case or spaces are different classes: {listing(alike)}.")
    if marks := sorted(label for label in labels if label.casefold() in _PROBABLY_NO_LABEL):
        warnings.append(f"{listing(marks)} counts as a class. If it marks pictures without one, move them away.")
    if combined := sorted(label for label in labels if is_made_of(label, labels)):
        warnings.append(
            f"Some pictures seem to have several labels: {listing(combined, 3)}. Each combination counts as a class "
            "of its own, unless you add --task multilabel."
        )
    return warnings


def is_made_of(label: str, labels: Collection[str]) -> bool:
    """Return whether a label is a list of the others, or a list with | or ; in it of which one part is another."""
    for separator in "|;,+/& ":
        parts = [part.strip() for part in label.split(separator) if part.strip()]
        are_labels = [part in labels for part in parts]
        if len(parts) > 1 and (all(are_labels) or (separator in "|;" and any(are_labels))):
            return True
    return False
