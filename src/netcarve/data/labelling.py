"""One way to read a folder of pictures: which of them have which label, in which split."""

import itertools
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
        doubt: Which other classes the same folders could give, if that is likely to matter.
    """

    items: Items
    layout: str
    origin: str
    warnings: list[str] = field(default_factory=list)
    doubt: str | None = None

    def classes(self, split: str = "train") -> set[str]:
        return {item.label for item in self.items.get(split, ())}


def in_order(items: Iterable[Item]) -> list[Item]:
    """Sort items as class folders would list them."""
    items = list(items)
    rank = {label: index for index, label in enumerate(natural_order({item.label for item in items}))}
    return sorted(items, key=lambda item: (rank[item.label], item.name))


def by_split_folder(items: list[Item], root: Path, needs_training: bool = True) -> Items:
    """Divide items by the split folders that they lie in, below `root` or else below their common folder.

    With `needs_training`, all are for training if none lies in a folder for that.
    """
    places = {(os.path.dirname(item.name), item.label) for item in items}
    outside = [Path(folder).parts for folder, _ in places if not Path(folder).is_relative_to(root)]
    common_parts = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*outside))))
    splits_of_places = {}
    for folder, label in places:
        depth = len(root.parts) if Path(folder).is_relative_to(root) else common_parts
        named = (split_in(parent) for parent in Path(folder).parts[depth:] if parent != label)
        splits_of_places[folder, label] = next(filter(None, named), "train")
    splits: Items = {}
    for item in items:
        splits.setdefault(splits_of_places[os.path.dirname(item.name), item.label], []).append(item)
    return {"train": items} if needs_training and "train" not in splits else splits
