"""Reads pictures and labels that are held in arrays, whatever their axes, type and range."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netcarve.data import pictures, stores
from netcarve.data.dataset import Part, Shape, Source
from netcarve.data.names import as_text, natural_order
from netcarve.data.read_options import DataPreview, ReadOptions
from netcarve.data.stores import Store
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
    encoded = {split: encode_labels(pairs[split][1][:], names, origin) for split in stored}
    first = "train" if "train" in stored else next(iter(stored))
    scales, warnings = find_scales(stored, first, origin, any_range)

    def convert(split: str, images: np.ndarray, shape: Shape) -> np.ndarray:
        return pictures.conform(scales[split].to_bytes(channels_last(images)), shape, options.resize)

    classes = len(np.unique(encoded[first][0]))
    options.require_few_classes(classes)
    _, height, width, channels = channels_last(stored[first][:1]).shape
    count = len(stored[first])
    shapes = np.array([[channels, height, width]])
    preview = DataPreview.of(shapes, classes, count)
    shape = options.shape_for(preview)
    in_memory = options.has_room(sum(map(len, stored.values())) * math.prod(shape))
    parts = {}
    for split, images in stored.items():
        store_shape = (len(images), *shape[1:], shape[0])
        if isinstance(images, np.ndarray) and _needs_no_copy(channels_last(images), store_shape):
            store: Store = channels_last(images)
        else:
            chunks = (convert(split, chunk, shape) for chunk in stores.chunks(images))
            store = stores.collect(chunks, store_shape, in_memory)
        parts[split] = Part(store, *encoded[split])
    return Source(layout, parts, warnings, preview.sizes)


def _needs_no_copy(images: np.ndarray, shape: tuple[int, ...]) -> bool:
    return images.dtype == np.uint8 and images.shape == shape and images.flags.c_contiguous and images.flags.writeable


def channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    first, last = images.shape[1], images.shape[3]
    # The channels are the one axis of length 1 or 3, or else the shorter axis.
    is_last = last in (1, 3) if (first in (1, 3)) != (last in (1, 3)) else last <= first
    return images if is_last else images.transpose(0, 2, 3, 1)


class Scale(NamedTuple):
    """The values that stand for black and for white."""

    low: float
    high: float

    def to_bytes(self, images: np.ndarray) -> np.ndarray:
        if images.dtype == np.uint8:
            return images
        scaled = (images.astype(np.float32) - self.low) * (255 / (self.high - self.low))
        return scaled.round().clip(0, 255).astype(np.uint8)


def find_scales(
    splits: Mapping[str, Store], first: str, origin: object, any_range: bool
) -> tuple[dict[str, Scale], list[str]]:
    """Return each split's scale, and warnings. If the first split is normalised, all must be, and share its scale."""
    scale, warnings = _find_scale(splits[first], origin, any_range)
    scales = dict.fromkeys(splits, scale)
    if not warnings:
        scales |= {split: _find_scale(images, origin)[0] for split, images in splits.items() if split != first}
    return scales, warnings


def _find_scale(images: Store, origin: object, any_range: bool = False) -> tuple[Scale, list[str]]:
    if images.dtype == np.uint8:
        return Scale(0, 255), []
    extremes = np.array([(chunk.min(), chunk.max()) for chunk in stores.chunks(images)], float)
    low = float(extremes.min())
    high = float(extremes.max())
    # Resampling overshoots a little. Small values around zero are normalised ones, and not dark bytes.
    if images.dtype.kind == "u" and images.dtype.itemsize == 2 and high > 255:
        white, lowest = 65535, 0.0
    elif high <= 1.01:
        white, lowest = 1, -0.01
    else:
        white = 255
        lowest = 0 if high < 8 else -0.5
    if lowest <= low <= high <= 1.01 * white:
        return Scale(0, white), []
    if not any_range or not 0 < high - low < math.inf:
        raise InputError(
            f"The pixels of {origin} run from {low:g} to {high:g}. Scale them to 0..1 or 0..255; "
            "netcarve normalises them itself."
        )
    return Scale(low, high), [
        f"The pixels run from {low:g} to {high:g}, so the model takes (x - {low:g}) / {high - low:g}. For a model "
        "that takes ordinary pictures, leave the normalisation out: netcarve does its own."
    ]


def encode_labels(labels: np.ndarray, names: Sequence[str] | None, origin: object) -> tuple[np.ndarray, list[str]]:
    """Turn numbers, text or one-hot rows into class indices, and return those with the names of the classes."""
    numeric = labels.dtype.kind in "buif"
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and numeric and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1 or (numeric and not (np.isfinite(labels).all() and (labels % 1 == 0).all())):
        raise InputError(
            f"The labels of {origin} ({labels.dtype}, shape {labels.shape}) are not one class per picture. "
            "Use whole numbers, text or one-hot rows."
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
