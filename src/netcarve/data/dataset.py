"""Data as read, and data as split for a run."""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from netcarve.data.stores import Chained, Store, digests
from netcarve.data.tones import Tones

SPLITS = ("train", "validation", "test")
MAX_CLASSES = 10_000
CLASSES, MULTILABEL, REGRESSION = "classes", "multilabel", "regression"  # the kinds of label
_MAX_GROWTH = 20  # balancing makes a split at most about this many times as large
Shape = tuple[int, int, int]  # channels, height, width


def imbalance(labels: np.ndarray) -> float:
    """Return the size of the largest class over that of the smallest."""
    _, counts = np.unique(labels, return_counts=True)
    return float(counts.max() / counts.min())


def sample_positions(total: int, count: int) -> np.ndarray:
    """Return at most `count` random positions below `total`, the same every time."""
    return np.random.default_rng(0).permutation(total)[:count]


@dataclass
class Part:
    """One split as it was stored. Its labels index its own class names."""

    images: Store  # N x H x W x C, uint8
    labels: np.ndarray
    names: Sequence[str]
    files: Sequence[str] | None = None
    groups: Sequence[str | None] | None = None
    known_digests: np.ndarray | None = None
    values: np.ndarray | None = None  # tags or numbers, N x outputs. The labels are then strata: see targets.py.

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
    labels_from: str = ""  # where exactly the labels are, if the layout does not say it all
    colour_modes: dict[str, int] = field(default_factory=dict)  # how many training files are gray, RGB and so on
    tones: Tones = field(default_factory=Tones)
    label_kind: str = CLASSES
    outputs: Sequence[str] = ()  # the names of the parts' `values`

    def first_place(self, split: str) -> int:
        """Return where a part begins, if the `ordered_parts` are laid one after another."""
        before = SPLITS[: SPLITS.index(split)]
        return sum(len(part.labels) for name, part in self.parts.items() if name in before)

    def picture_names(self) -> list[str]:
        """Return the file at each such place or, for an array, the picture's index in it."""
        parts = self.ordered_parts.items()
        return [name for split, part in parts for name in part.files or _numbered(split, len(part.labels))]

    @property
    def ordered_parts(self) -> dict[str, Part]:
        """The parts with the training split first, then the validation split, and then the test split."""
        return {name: self.parts[name] for name in SPLITS if name in self.parts}


def _numbered(split: str, count: int) -> list[str]:
    return [f"{split} picture {row}" for row in range(count)]


@dataclass(frozen=True)
class Copies:
    """A source's near-duplicates, as groups in the form of `linking`.

    Attributes:
        in_training: Of the training part alone. The splits are made from these.
        overall: Of all the `ordered_parts`, one after another.
        missed: About how many more pictures a thorough search would have linked.
        stated: The training part's exact copies and named groups, if the data has since been decoded at another shape.
            At that one other pictures may be equal, and the splits must not change.
    """

    in_training: np.ndarray
    overall: np.ndarray
    missed: int
    stated: np.ndarray | None = None


@dataclass(frozen=True)
class Split:
    """Some rows of a store of pictures, which splits share so that none is copied.

    Attributes:
        groups: A number for each picture, which it shares with the others of its object, in any split of the data.
        store_digests: The hash of each picture in the store, if those are known.
        values: Each picture's tags or numbers, if it has those. Its label is then only a stratum.
        places: Where each picture is in its source, if that is known. See `Source.first_place`.
    """

    store: Store
    rows: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None = None
    store_digests: np.ndarray | None = None
    values: np.ndarray | None = None
    places: np.ndarray | None = None

    def __post_init__(self) -> None:
        # On Windows, NumPy 1 makes whole numbers 32 bits wide, and PyTorch takes no such labels.
        object.__setattr__(self, "rows", self.rows.astype(np.int64, copy=False))
        object.__setattr__(self, "labels", self.labels.astype(np.int64, copy=False))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def targets(self) -> np.ndarray:
        """The labels as a task takes them."""
        return self.labels if self.values is None else self.values

    def take(self, positions: np.ndarray | slice) -> "Split":
        groups, values, places = (None if x is None else x[positions] for x in (self.groups, self.values, self.places))
        rows, labels = self.rows[positions], self.labels[positions]
        return Split(self.store, rows, labels, groups, self.store_digests, values, places)

    def groups_or_singles(self) -> np.ndarray:
        """Return the groups. If none are known, each picture has its own, with a negative number."""
        return -1 - self.rows if self.groups is None else self.groups

    def some(self, count: int) -> "Split":
        """Return at most `count` pictures, drawn the same way every time."""
        return self.take(sample_positions(len(self), count))

    def balanced(self) -> "Split":
        """Return a split in which the pictures of the smaller classes repeat until each class has as many."""
        class_ends = np.cumsum(np.bincount(self.labels))
        classes = [rows for rows in np.split(np.argsort(self.labels, kind="stable"), class_ends[:-1]) if len(rows)]
        per_class = min(max(map(len, classes)), _MAX_GROWTH * len(self) // len(classes))
        return self.take(np.concatenate([np.resize(rows, max(per_class, len(rows))) for rows in classes]))

    def digests(self) -> np.ndarray:
        """Return a hash of each picture."""
        return (digests(self.store) if self.store_digests is None else self.store_digests)[self.rows]

    def pixels(self) -> np.ndarray:
        return self.store[self.rows]


def joined(*splits: Split) -> Split:
    """Return a split of all these splits' pictures, in their order."""
    stores = list({id(split.store): split.store for split in splits}.values())
    chain = Chained(stores)
    starts = {id(store): start for store, start in zip(stores, chain.starts)}
    rows = np.concatenate([split.rows + starts[id(split.store)] for split in splits])
    labels = np.concatenate([split.labels for split in splits])
    groups = np.concatenate([split.groups_or_singles() for split in splits])
    groups = np.where(groups < 0, -1 - rows, groups)  # rows of different stores are different pictures
    known = {id(split.store): split.store_digests for split in splits if split.store_digests is not None}
    store_digests = np.concatenate([known[id(store)] for store in stores]) if len(known) == len(stores) else None
    values, places = (_all_of([getattr(split, name) for split in splits]) for name in ("values", "places"))
    return Split(stores[0] if len(stores) == 1 else chain, rows, labels, groups, store_digests, values, places)


def _all_of(arrays: list[np.ndarray]) -> np.ndarray | None:
    return None if any(array is None for array in arrays) else np.concatenate(arrays)


@dataclass(frozen=True)
class Dataset:
    train: Split
    validation: Split
    test: Split
    classes: tuple[str, ...]
    warnings: tuple[str, ...]
    unlabelled: Split | None = None  # its labels mean nothing
    unlabelled_fingerprint: str | None = None
    set_aside: tuple[str, ...] = ()  # the splits that were held out from the training pictures
    copies: Copies | None = None
    tones: Tones = field(default_factory=Tones)
    description: Sequence[tuple[str, str]] = ()  # as `describe` gives it
    source: Source | None = None

    @property
    def label_kind(self) -> str:
        return self.source.label_kind if self.source else CLASSES

    @property
    def labelled(self) -> Split:
        """The training pictures, and then the validation pictures."""
        return joined(self.train, self.validation)

    @property
    def validation_or_train(self) -> Split:
        """The pictures to compare forms of a model on. They are never the test's."""
        return self.validation if len(self.validation) else self.train

    @property
    def shape(self) -> Shape:
        _, height, width, channels = self.train.store.shape
        return channels, height, width

    @property
    def samples(self) -> dict[str, int]:
        return {name: len(getattr(self, name)) for name in SPLITS}

    def statistics(self) -> tuple[list[float], list[float]]:
        """Return each channel's mean and standard deviation in the training split, on a scale of 0 to 1."""
        pixels = self.train.some(max(16, 4_000_000 // math.prod(self.shape))).pixels()
        levels = np.arange(256) / 255
        means, deviations = [], []
        for channel in range(self.shape[0]):
            shares = np.bincount(pixels[..., channel].ravel(), minlength=256) / pixels[..., channel].size
            means.append(float(shares @ levels))
            variance = float(shares @ (levels - means[-1]) ** 2)
            deviations.append(max(variance**0.5, 1 / 255))
        return means, deviations


def fingerprint(source: Source) -> str:
    """Return a hash that changes if any picture, label or class name does."""
    digest = hashlib.sha256()
    for name, part in sorted(source.parts.items()):
        digest.update(ascii((name, part.images.shape, list(part.names))).encode())
        digest.update(part.digests.astype("<i8").tobytes())
        digest.update(ascii(part.groups).encode())
        digest.update(part.labels.astype("<i8").tobytes())
        if part.values is not None:
            digest.update(ascii(source.outputs).encode() + part.values.astype("<f4").tobytes())
    return digest.hexdigest()
