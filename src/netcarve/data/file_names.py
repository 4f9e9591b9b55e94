"""Labels pictures by the start of their names, as in cat.12.jpg or rolled-in_scale_7.jpg."""

import os
import re
import unicodedata
from collections import Counter

from netcarve.data.data_sets import find_data_set
from netcarve.data.folders import Folder
from netcarve.data.labelling import Labelling, by_split_folder, in_order
from netcarve.data.pictures import Item

BY_FILE_NAME = "filename"  # as --label
_FEWEST_IN_CLASS = 3


def _label(path: str) -> str:
    """Return what stands before the first digit of a name, or the number that the name starts with."""
    stem = unicodedata.normalize("NFC", os.path.splitext(os.path.basename(path))[0])
    match = re.match(r"\D+(?=\d)|\d+(?=[ _.-])", stem)
    return match[0].strip(" _.-(#") if match else ""


def label_by_names(root: Folder) -> Labelling:
    top = find_data_set(root)
    items = in_order(Item(path, label) for path in top.pictures if (label := _label(path)))
    return Labelling(by_split_folder(items, top.path), "file names", f"the start of the file names in {top.path}")


def classes_in_names(root: Folder) -> list[str]:
    """Return the classes that the names would give, if those look like classes."""
    counts = Counter(map(_label, find_data_set(root).pictures))
    classes = sorted(label for label, count in counts.items() if label and count >= _FEWEST_IN_CLASS)
    covers_most = sum(counts[label] for label in classes) > counts.total() / 2
    return classes if len(classes) > 1 and covers_most else []
