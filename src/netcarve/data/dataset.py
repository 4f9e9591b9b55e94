"""Data as read, and data as split for a run."""

import functools
import hashlib
import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from netcarve.data.stores import Store, digests
from netcarve.errors import InputError
from netcarve.units import format_bytes

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}
MAX_CLASSES = 10_000
_MOST_GROWTH = 20  # of a split, by balancing
Shape = tuple[int, int, int]  # channels, height, width


Progress = Callable[[str, float], None]  # what is being done, and the share of it that is
RESIZES = ("stretch", "pad", "crop")
_KEPT_AREA, _SHRUNK_AREA = 128 * 128, 64 * 64


def split_in(name: str) -> str | None:
    """The split that a word of a name stands for, as in seg_train, TrainingSet or test1."""
    words = re.findall(r"t10k|[a-z]+", name.lower()) + re.findall(r"[A-Z][a-z]+|^[a-z]+", name)
    stems = (re.sub("(set|data|images|labels)$", "", word.lower()) for word in words)
    return next((SPLIT_NAMES[stem] for stem in stems if stem in SPLIT_NAMES), None)


def paced(show: Progress) -> Progress:
    """At most four times a second, and not at all for what is quickly done."""
    last = time.monotonic()

    def progress(doing: str, fraction: float) -> None:
        nonlocal last
        if time.monotonic() - last >= 0.25:
            last = time.monotonic()
            show(doing, fraction)

    return progress


def imbalance(labels: np.ndarray) -> float:
    """How many times as large the largest class is as the smallest."""
    counts = np.unique(labels, return_counts=True)[1]
    return float(counts.max() / counts.min())


def some_of(total: int, count: int) -> np.ndarray:
    """At most `count` positions, drawn the same way every time."""
    return np.random.default_rng(0).permutation(total)[:count]


@dataclass(frozen=True)
class DataPreview:
    """What is known of the training pictures before they are decoded."""

    SAMPLE: ClassVar = 24
    count: int
    classes: int
    channels: int
    sizes: dict[str, list[int]]  # the "smallest", "median" and "largest" height and width
    sample: Callable[[int], np.ndarray]  # a few of them, as RGB squares of a side

    @staticmethod
    def of(shapes: np.ndarray, classes: int, sample: Callable[[int], np.ndarray], count: int = 0) -> "DataPreview":
        ordered = np.sort(shapes[:, 1:], 0)[[0, (len(shapes) - 1) // 2, -1]].tolist()
        sizes = dict(zip(("smallest", "median", "largest"), ordered))
        return DataPreview(count or len(shapes), classes, int(shapes[:, 0].max()), sizes, sample)

    def shrunk(self, area: float) -> tuple[int, int]:
        """The median size, or its proportions within an area."""
        height, width = self.sizes["median"]
        scale = min(1, math.sqrt(area / (height * width)))
        return max(1, round(height * scale)), max(1, round(width * scale))

    @property
    def usual_size(self) -> tuple[int, int]:
        """Small pictures of one size stay as they are."""
        stays = self.sizes["smallest"] == self.sizes["largest"] and math.prod(self.sizes["median"]) <= _KEPT_AREA
        return self.shrunk(_KEPT_AREA if stays else _SHRUNK_AREA)


@dataclass(frozen=True)
class ReadOptions:
    """What a reader should deliver. None leaves it to the training pictures."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    resize: str = RESIZES[0]
    group: str | None = None  # a column to read, if there is one of this name
    max_bytes: int | None = None
    threads: int = 1
    choose: Callable[[DataPreview], Shape] | None = None  # in place of size and channels. It may refuse the data.
    progress: Progress = lambda doing, fraction: None

    def shape_for(self, glance: DataPreview) -> Shape:
        if self.choose:
            return self.choose(glance)
        return self.channels or glance.channels, *(self.size or glance.usual_size)

    def has_room(self, needed: int) -> bool:
        """Whether pictures may stay in memory, and leave enough of it to train in."""
        return self.max_bytes is None or needed <= self.max_bytes / 4

    def require_room(self, needed: int) -> None:
        """For a file that can only be read whole."""
        if self.max_bytes is not None and needed > self.max_bytes:
            raise InputError(
                f"The pictures need {format_bytes(needed)} of memory, but only "
                f"{format_bytes(max(self.max_bytes, 0))} is left for them. Allow more with --memory, "
                "or store them as .npy, Parquet or picture files, which are read a piece at a time."
            )

    @staticmethod
    def require_few(classes: int) -> None:
        if classes > MAX_CLASSES:
            raise InputError(
                f"A classifier needs from 2 to {MAX_CLASSES:,} classes, but the data has {classes:,}. Check that the "
                "labels are classes, and not names or measurements."
            )


@dataclass
class Part:
    """One split as it was stored. Its labels index its own class names."""

    images: Store  # N x H x W x C, uint8
    labels: np.ndarray
    names: Sequence[str]
    files: Sequence[str] | None = None
    groups: Sequence[str | None] | None = None
    known_digests: np.ndarray | None = None

    @functools.cached_property
    def digests(self) -> np.ndarray:
        return digests(self.images) if self.known_digests is None else self.known_digests


@dataclass
class Source:
    layout: str
    parts: dict[str, Part]  # data without splits is all "train"
    warnings: list[str] = field(default_factory=list)
    sizes: dict[str, list[int]] = field(default_factory=dict)  # as in `DataPreview`
    skipped: list[str] = field(default_factory=list)  # each unreadable picture, with the cause


@dataclass(frozen=True)
class Split:
    """Some rows of a store of pictures, which splits share so that none is copied."""

    store: Store
    rows: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, positions: np.ndarray | slice) -> "Split":
        return Split(self.store, self.rows[positions], self.labels[positions])

    def some(self, count: int) -> "Split":
        """At most `count` pictures, drawn the same way every time."""
        return self.take(some_of(len(self), count))

    def balanced(self) -> "Split":
        """The pictures of the smaller classes repeat until each class has as many."""
        members = np.split(np.argsort(self.labels, kind="stable"), np.cumsum(np.bincount(self.labels))[:-1])
        members = [rows for rows in members if len(rows)]
        each = min(max(map(len, members)), _MOST_GROWTH * len(self) // len(members))
        return self.take(np.concatenate([np.resize(rows, max(each, len(rows))) for rows in members]))

    def pixels(self) -> np.ndarray:
        return self.store[self.rows]


@dataclass(frozen=True)
class Dataset:
    train: Split
    validation: Split
    test: Split
    classes: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def shape(self) -> Shape:
        _, height, width, channels = self.train.store.shape
        return channels, height, width

    @property
    def samples(self) -> dict[str, int]:
        return {name: len(getattr(self, name)) for name in SPLITS}

    def statistics(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and deviation in the training split, on a scale of 0 to 1."""
        pixels = self.train.some(max(16, 4_000_000 // math.prod(self.shape))).pixels()
        levels, means, deviations = np.arange(256) / 255, [], []
        for channel in range(self.shape[0]):
            shares = np.bincount(pixels[..., channel].ravel(), minlength=256) / pixels[..., channel].size
            means.append(float(shares @ levels))
            deviations.append(max(float(shares @ (levels - means[-1]) ** 2) ** 0.5, 1 / 255))
        return means, deviations


def fingerprint(source: Source) -> str:
    """Changes if any picture, label or class name does."""
    digest = hashlib.sha256()
    for name, part in sorted(source.parts.items()):
        digest.update(ascii((name, part.images.shape, list(part.names))).encode())
        digest.update(part.digests.astype("<i8").tobytes())
        digest.update(ascii(part.groups).encode())
        digest.update(part.labels.astype("<i8").tobytes())
    return digest.hexdigest()


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted as text, except that whole numbers come first, by value."""
    return sorted(
        names, key=lambda name: (0, int(name), name) if re.fullmatch(r"-?[0-9]{1,99}", name) else (1, 0, name)
    )


def listing(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(map(repr, names[:most]))
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
