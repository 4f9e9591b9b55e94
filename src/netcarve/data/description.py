"""Says in a few lines what the data was taken to be. A run shows them before it trains, and so does `inspect`."""

from collections.abc import Sequence

import numpy as np

from netcarve.data import linking, pictures
from netcarve.data.dataset import MULTILABEL, REGRESSION, SPLITS, Copies, Dataset, Source
from netcarve.units import counted

Row = tuple[str, str]  # a label and its text
_CLASSES_SHOWN = 6


def describe(source: Source, data: Dataset, seed: int) -> list[Row]:
    """Describe the labels, the classes, the splits, and anything special about the copies and the pixels."""
    rows = [("labels", source.labels_from or source.layout), _about_labels(data)]
    own = [name for name in SPLITS[1:] if name in source.parts and name not in data.set_aside]
    origins = [f"the data's own {' and '.join(own)}"] if own else []
    if set_aside := [name for name in data.set_aside if len(getattr(data, name))]:
        origins.append(f"{' and '.join(set_aside)} set aside from training by --split-seed {seed}")
    if origins:
        rows.append(("splits", "; ".join(origins)))
    if data.copies:
        rows.append(("copies", _copies(data.copies, bool(set_aside))))
    return rows + describe_pixels(source)


def describe_pixels(source: Source) -> list[Row]:
    parts = []
    if len(source.colour_modes) > 1:
        parts.append("mixed: " + ", ".join(f"{count:,} {mode}" for mode, count in source.colour_modes.items()))
    has_only_bytes = source.colour_modes and source.colour_modes.keys().isdisjoint(pictures.DEEP_MODES)
    if source.tones.range and has_only_bytes:
        parts.append("--pixel-range does not change pictures of 8 bits")
    elif source.tones.range:
        parts.append("black is {:g} and white is {:g} (--pixel-range sets them)".format(*source.tones.range))
    return [("pixels", "; ".join(parts))] if parts else []


def _about_labels(data: Dataset) -> Row:
    targets = data.train.targets
    if data.label_kind == REGRESSION:
        columns = list(zip(data.classes, targets.T))[:_CLASSES_SHOWN]
        ranges = [f"{name!r} from {x.min():.4g} to {x.max():.4g}, with a mean of {x.mean():.4g}" for name, x in columns]
        return "numbers", "; ".join(ranges)
    if data.label_kind == MULTILABEL:
        text = f"{_counted(data.classes, targets.sum(0).astype(int))}; {targets.sum(1).mean():.2g} to a picture"
        without = int((~targets.any(1)).sum())
        return "tags", f"{text}, and {without:,} have none" if without else text
    return "classes", _counted(data.classes, np.bincount(targets, minlength=len(data.classes)))


def _counted(names: Sequence[str], counts: np.ndarray) -> str:
    """List the classes with their numbers of training pictures: the largest ones, and the smallest."""
    texts = [f"{names[label]!r} {counts[label]:,}" for label in np.argsort(-counts, kind="stable")]
    if len(texts) > _CLASSES_SHOWN:
        texts[_CLASSES_SHOWN - 2 : -1] = [f"{len(texts) - _CLASSES_SHOWN + 1:,} more"]
    return f"{', '.join(texts)} in training"


def _copies(copies: Copies, makes_splits: bool) -> str:
    sizes = linking.sizes(copies.overall)
    grouped = copies.overall[sizes > 1]
    text = "no near-duplicates found"
    if len(grouped):
        groups = counted(len(np.unique(grouped)), "group")
        text = f"{len(grouped):,} pictures are near-duplicates, in {groups} of up to {sizes.max():,}"
        if makes_splits:
            text += ", which are set aside whole"
    if copies.missed > len(sizes) / 100:
        text += f"; a sample suggests about {float(f'{copies.missed:.2g}'):,.0f} more, which --near-duplicates seeks"
    return text
