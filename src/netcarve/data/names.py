"""Recognises, sorts and lists the names of splits, classes and files."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}


def split_in(name: str) -> str | None:
    """Return the split that a word of the name stands for, as in seg_train, TrainingSet or test1."""
    words = re.findall(r"t10k|[a-z]+", name.lower()) + re.findall(r"[A-Z][a-z]+|^[a-z]+", name)
    stems = (re.sub("(set|data|images|labels)$", "", word.lower()) for word in words)
    return next((SPLIT_NAMES[stem] for stem in stems if stem in SPLIT_NAMES), None)


def split_of_file(path: Path, root: Path) -> str | None:
    """Return the split that a file's name stands for, or else that of its folder below `root`."""
    return split_in(path.stem) or (split_in(path.parent.name) if path.parent != root else None)


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort names as text, except that whole numbers come first, by value."""
    return sorted(names, key=lambda name: (0, int(name), name) if re.fullmatch(r"-?[0-9]{1,99}", name) else (1, name))


def listing(names: Sequence[str], most: int = 8) -> str:
    """Quote the first few names for a message, and count the rest."""
    shown = ", ".join(map(repr, names[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def as_text(name: object) -> str:
    return name.decode("utf-8", "replace") if isinstance(name, bytes) else str(name)


def plain_name(header: str) -> str:
    """Reduce the name of a column to its letters and digits, in lower case."""
    return re.sub(r"[\W_]+", "", header.casefold())
