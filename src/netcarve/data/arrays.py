"""Reads pictures and labels that are held in arrays, whatever their axes, type and range."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from netcarve.data import pictures, stores, targets, tones
from netcarve.data.dataset import MULTILABEL, Part, Shape, Source
from netcarve.data.names import as_text, natural_order
from netcarve.data.read_options import DataPreview, ReadOptions
from netcarve.data.stores import Store
from netcarve.data.tones import Range, Tones
from netcarve.errors import InputError


def require_pictures(images: Store, split: str, origin: object) -> None:
    if images.ndim not in (3, 4) or images.dtype.kind not in "buif" or 0 in images.shape[1:]:
        raise InputError(
            f"The {split} pictures of {origin} are {images.dtype} of shape {images.shape}. "
            "Reshape them to numbers of N x H x W, N x H x W x C or N x C x H x W."
        )


def to_source(
    layout: str,
    pairs: Mapping[str, tuple[Store, np.ndarray]],
    names: Sequence[str] | None,
    options: ReadOptions,
    origin: object,
    any_range: bool = False,
) -> Source:
    """Bring each split's pictures to N x H x W x C bytes, by rules that the training split decides.

    With `any_range`, normalised pixels get a warning in place of an error.
    """
    for split, (images, labels) in pairs.items():
        require_pictures(images, split, origin)
        if labels.shape[:1] != images.shape[:1]:
            raise InputError(
                f"{origin} has {len(images)} {split} pictures, but labels of shape {labels.shape}. "
                "Give each picture one label."
            )
    stored = {split: images for split, (images, _) in pairs.items() if len(images)}
    if not stored:
        raise InputError(f"{origin} holds no pictures.")
    encoded = {split: encode_labels(pairs[split][1][:], names, origin, options) for split in stored}
    first = "train" if "train" in stored else next(iter(stored))
    rule = options.tones or Tones(own_range(stored[first]), converts_profiles=True)
    ranges, warnings = find_ranges(stored, first, origin, rule, any_range)

    def converted(split: str, shape: Shape) -> Iterator[np.ndarray]:
        done = 0
        for chunk in stores.chunks(stored[split]):
            as_pictures = as_bytes(channels_last(chunk, options.channels), ranges[split])
            yield pictures.conform(as_pictures, shape, options.resize)
            done += len(chunk)
            options.progress(f"converting the {split} pictures", done / len(stored[split]))

    classes = count_outputs(*encoded[first], options)
    _, height, width, channels = channels_last(stored[first][:1], options.channels).shape
    count = len(stored[first])
    shapes = np.array([[channels, height, width]])
    preview = DataPreview.of(shapes, classes, count)
    shape = options.shape_for(preview)
    in_memory = options.has_room(sum(map(len, stored.values())) * math.prod(shape))
    parts = {}
    for split, images in stored.items():
        store_shape = (len(images), *shape[1:], shape[0])
        if isinstance(images, np.ndarray) and _needs_no_copy(channels_last(images, options.channels), store_shape):
            store: Store = channels_last(images, options.channels)
        else:
            store = stores.collect(converted(split, shape), store_shape, in_memory)
        parts[split] = Part(store, *encoded[split])
    return Source(layout, parts, warnings, preview.sizes, tones=rule)


def _needs_no_copy(images: np.ndarray, shape: tuple[int, ...]) -> bool:
    return images.dtype == np.uint8 and images.shape == shape and images.flags.c_contiguous and images.flags.writeable


def channels_last(images: np.ndarray, channels: int | None = None) -> np.ndarray:
    """Return the pictures as N x H x W x C. `channels` is their number, if a model has settled that."""
    if images.ndim == 3:
        return images[..., None]
    _, first, middle, last = images.shape
    if first in (1, 3) and last in (1, 3) and (first, last) != (1, 1):
        if first == last or channels not in (first, last):
            raise InputError(
                f"Pictures of {first} x {middle} x {last} may have their channels first or last. Give gray ones as "
                "N x H x W, and others as picture files or Pillow images."
            )
        is_last = last == channels
    elif first in (1, 3) or last in (1, 3):
        is_last = last in (1, 3)
    else:
        is_last = last <= first
    return images if is_last else images.transpose(0, 2, 3, 1)


def as_bytes(images: np.ndarray, black_and_white: Range) -> np.ndarray:
    return images if images.dtype == np.uint8 else tones.to_bytes(images, black_and_white)


def own_range(images: Store) -> Range | None:
    """Return the range that a model should keep for such arrays, or None if they are ordinary bytes or floats."""
    if images.dtype.itemsize == 1 and images.dtype.kind != "i":
        return None
    low, high = _extremes(images)
    is_deep = 1.01 * 255 < high < math.inf or (low < 0 and images.dtype.kind == "i")
    return tones.find_range(np.array(list(map(tones.extremes, stores.chunks(images))))) if is_deep else None


def find_ranges(
    splits: Mapping[str, Store], first: str, origin: object, rule: Tones, any_range: bool = False
) -> tuple[dict[str, Range], list[str]]:
    """Return each split's range, and warnings. If the first split is normalised, all must be, and share its range."""
    if rule.range:
        return {split: _range_by_rule(images, rule.range) for split, images in splits.items()}, []
    first_range, warnings = _usual_range(splits[first], origin, any_range)
    ranges = dict.fromkeys(splits, first_range)
    if not warnings:
        ranges |= {split: _usual_range(images, origin)[0] for split, images in splits.items() if split != first}
    return ranges, warnings


def _range_by_rule(images: Store, model_range: Range) -> Range:
    """Return the model's range, unless that is wide and these are floats that have been scaled to 0..1 already."""
    if images.dtype.kind == "f" and model_range[1] > 255:
        low, high = _extremes(images)
        if 0 <= low <= high <= 1:
            return 0, 1
    return model_range


def _extremes(images: Store) -> Range:
    extremes = np.array([(chunk.min(), chunk.max()) for chunk in stores.chunks(images)], float)
    return float(extremes.min()), float(extremes.max())


def _usual_range(images: Store, origin: object, any_range: bool = False) -> tuple[Range, list[str]]:
    if images.dtype == np.uint8:
        return (0, 255), []
    low, high = _extremes(images)
    # Resampling overshoots a little. Small values around zero are normalised ones, and not dark bytes.
    if images.dtype.kind == "u" and images.dtype.itemsize == 2 and high > 255:
        white, lowest = 65535, 0.0
    elif high <= 1.01:
        white, lowest = 1, -0.01
    else:
        white = 255
        lowest = 0 if high < 8 else -0.5
    if lowest <= low <= high <= 1.01 * white:
        return (0, white), []
    if not any_range or not 0 < high - low < math.inf:
        raise InputError(
            f"The pixels of {origin} run from {low:g} to {high:g}. Scale them to 0..1 or 0..255, since netcarve "
            "normalises them itself, or give the values of black and white with --pixel-range."
        )
    return (low, high), [
        f"The pixels run from {low:g} to {high:g}, so the model takes (x - {low:g}) / {high - low:g}. For a model "
        "that takes ordinary pictures, leave the normalisation out: netcarve does its own."
    ]


def count_outputs(labels: np.ndarray, names: list[str], options: ReadOptions) -> int:
    return options.count_outputs([names[label] for label in np.unique(labels)])


def _encode_targets(
    labels: np.ndarray, names: Sequence[str] | None, origin: object, kind: object
) -> tuple[np.ndarray, list[str]]:
    """Turn rows of tags or numbers into indices of their distinct texts, and return both."""
    rows = labels.reshape(len(labels), -1).astype(float)
    is_usable = np.isin(rows, (0, 1)).all() if kind == MULTILABEL else (np.abs(rows) < targets.LARGEST).all()
    if labels.ndim > 2 or not is_usable:
        wanted = "a row of ones and zeros" if kind == MULTILABEL else "a finite number, or a row of them"
        raise InputError(
            f"The labels of {origin} (shape {labels.shape}) do not suit --task {kind}. Give each {wanted}."
        )
    if names is None or len(set(names)) != rows.shape[1]:
        names = [targets.UNNAMED] if rows.shape[1] == 1 else [str(index) for index in range(rows.shape[1])]
    distinct, indices = np.unique(rows, axis=0, return_inverse=True)
    return indices.ravel(), [targets.as_label(dict(zip(names, row))) for row in distinct.tolist()]


def encode_labels(
    labels: np.ndarray, names: Sequence[str] | None, origin: object, options: ReadOptions
) -> tuple[np.ndarray, list[str]]:
    """Turn numbers, text or one-hot rows into class indices, and return those with the names of the classes."""
    numeric = labels.dtype.kind in "buif"
    if numeric and options.reads_targets:
        return _encode_targets(labels, names, origin, options.label_kind)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and numeric and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1 or (numeric and not (np.isfinite(labels).all() and (labels % 1 == 0).all())):
        raise InputError(
            f"The labels of {origin} ({labels.dtype}, shape {labels.shape}) are not one class per picture. "
            "Use whole numbers, text or one-hot rows, or add --task multilabel or --task regression."
        )
    if numeric and names is not None:
        if labels.min() < 0 or labels.max() >= len(names):
            raise InputError(
                f"{origin} names {len(names)} classes, but its labels run from {labels.min()} to "
                f"{labels.max()}. Number them from 0, or remove the names."
            )
        return labels.astype(np.int64), list(names)
    values, codes = np.unique(labels.astype(np.int64) if numeric else labels, return_inverse=True)
    names = [as_text(value) for value in values]
    ordered = natural_order(set(names))
    position = {name: index for index, name in enumerate(ordered)}
    return np.array([position[name] for name in names])[codes], ordered
