"""One way to read a folder of pictures: which of them have which label, in which split."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from netcarve.data.names import natural_order, split_in
from netcarve.data.pictures import Item

Items = dict[str, list[Item]]  # by split


@dataclass
class Labelling:
    """Labelled pictures, with what a user should know of where the labels come from.

    Attributes:
        layout: The kind of layout, in a word or two.
        origin: Where exactly the labels are, as in "the column 'kind' of labels.csv".
    """

    items: Items
    layout: str
    origin: str
    warnings: list[str] = field(default_factory=list)

    def classes(self, split: str = "train") -> set[str]:
        return {item.label for item in self.items.get(split, ())}


def in_order(items: Iterable[Item]) -> list[Item]:
    """Sort items as class folders would list them."""
    items = list(items)
    rank = {label: index for index, label in enumerate(natural_order({item.label for item in items}))}
    return sorted(items, key=lambda item: (rank[item.label], item.name))


def by_split_folder(items: list[Item], root: Path) -> Items:
    """Divide items by the split folders below `root` that they lie in. If none is for training, all are."""
    splits_of_folders: dict[tuple[str, str], str] = {}
    splits: Items = {}
    for item in items:
        folder = os.path.dirname(item.name)
        if (folder, item.label) not in splits_of_folders:
            parents = Path(folder).relative_to(root).parts if Path(folder).is_relative_to(root) else ()
            named = (split_in(parent) for parent in parents if parent != item.label)
            splits_of_folders[folder, item.label] = next(filter(None, named), "train")
        splits.setdefault(splits_of_folders[folder, item.label], []).append(item)
    return splits if "train" in splits else {"train": items}
