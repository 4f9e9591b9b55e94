"""Warns of what a labelling leaves over in a folder, and of signs that it is not the one that was meant."""

import os
from collections import Counter
from pathlib import Path

from netcarve.data.file_names import BY_FILE_NAME, classes_in_names
from netcarve.data.folders import Folder
from netcarve.data.labelling import Labelling
from netcarve.data.names import listing, split_in

CSV_ADVICE = "write one CSV file with the columns file, label and split"
_ANNOTATIONS = (".xml", ".json", ".txt")
_SAMPLED_NAMES = 2000


def unused_pictures(root: Folder, labelling: Labelling) -> list[str]:
    """Warn of the pictures that got no label, by the outermost folders that have no other kind."""
    used = {item.name for items in labelling.items.values() for item in items}
    counts: Counter[str] = Counter()
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        unused = [path for path in folder.pictures if path not in used]
        if unused and len(unused) == len(folder.pictures) and folder is not root:
            counts[str(folder.path)] = len(unused)
        elif unused:
            counts.update(path for path in unused if os.path.dirname(path) == str(folder.path))
            waiting += reversed(folder.children)
    if not counts:
        return []
    places = listing([os.path.relpath(place, root.path) for place, _ in counts.most_common()], 4)
    return [f"Pictures without a label are not used: {counts.total():,} ({places})."]


def unread_annotations(root: Folder) -> list[str]:
    """Warn if most pictures have an annotation file of their own name, as Pascal VOC, LabelMe and YOLO write them."""
    files = [path for folder in root.walk() for path in folder.other_files if path.suffix.lower() in _ANNOTATIONS]
    if len(files) <= len(root.pictures) / 2:
        return []
    stems = {Path(path).stem for path in root.pictures}
    annotations = [path for path in files if path.stem in stems]
    if len(annotations) <= len(root.pictures) / 2:
        return []
    example = str(annotations[0].relative_to(root.path))
    return [f"Annotation files such as {example!r} are not read. If they have the classes, {CSV_ADVICE}."]


def hints_in_names(root: Folder, labelling: Labelling) -> list[str]:
    """Warn if the pictures' names have splits that the labelling lacks, or classes where it has hardly any."""
    warnings = []
    if len(labelling.items) == 1:
        (items,) = labelling.items.values()
        sample = items[:: 1 + len(items) // _SAMPLED_NAMES]
        splits = [split_in(Path(item.name).stem.replace(item.label, "")) for item in sample]
        if None not in splits and len(set(splits)) > 1:
            warnings.append(f"The splits in the pictures' names are not obeyed. To keep them, {CSV_ADVICE}.")
    labels = {item.label for items in labelling.items.values() for item in items}
    if len(labels) < 2 and (classes := classes_in_names(root)):
        warnings.append(
            f"The pictures' names start with {listing(classes)}. If those are the classes, add --label {BY_FILE_NAME}."
        )
    return warnings
