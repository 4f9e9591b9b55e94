"""Data as read, and data as split for a run."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from netcarve.errors import InputError
from netcarve.units import format_bytes

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}
MAX_CLASSES = 10_000
Shape = tuple[int, int, int]  # channels, height, width


@dataclass(frozen=True)
class Wanted:
    """What a reader should deliver. None leaves it to the training pictures."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    max_bytes: int | None = None
    vet: Callable[[Shape, int], None] | None = None  # may refuse a shape and a count of classes, before slow decoding

    def require_room(self, needed: int) -> None:
        if self.max_bytes is not None and needed > self.max_bytes:
            raise InputError(
                f"The pictures need {format_bytes(needed)} of memory, but only "
                f"{format_bytes(max(self.max_bytes, 0))} is left for them. Allow more with --memory, "
                "or use a smaller --image-size or fewer pictures."
            )


@dataclass
class Part:
    """One split as it was stored. Its labels index its own class names."""

    images: np.ndarray  # N x H x W x C, uint8
    labels: np.ndarray
    names: Sequence[str]


@dataclass
class Source:
    layout: str
    parts: dict[str, Part]  # data without splits is all "train"
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Split:
    """Some rows of a store of pictures, which splits share so that none is copied."""

    store: np.ndarray
    rows: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, positions: np.ndarray | slice) -> "Split":
        return Split(self.store, self.rows[positions], self.labels[positions])

    def some(self, count: int) -> "Split":
        """At most `count` pictures, drawn the same way every time."""
        return self.take(np.random.default_rng(0).permutation(len(self))[:count])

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
        pixels = self.train.some(max(16, 4_000_000 // self.train.store[0].size)).pixels()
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
        digest.update(part.images.data)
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
