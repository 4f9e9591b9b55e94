"""What a caller asks of a reader, and what the reader tells it before and during decoding."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from netcarve.data import targets
from netcarve.data.dataset import MAX_CLASSES, MULTILABEL, REGRESSION, Shape
from netcarve.data.tones import Tones
from netcarve.errors import InputError
from netcarve.units import format_bytes

Progress = Callable[[str, float], None]  # receives the current activity and the fraction of it that is done
RESIZES = ("stretch", "pad", "crop")
_KEPT_AREA, _SHRUNK_AREA = 128 * 128, 64 * 64


def paced(show: Progress) -> Progress:
    """Wrap a callback so that it runs at most four times a second, and not at all for quick work."""
    last = time.monotonic()

    def progress(activity: str, fraction: float) -> None:
        nonlocal last
        if time.monotonic() - last >= 0.25:
            last = time.monotonic()
            show(activity, fraction)

    return progress


@dataclass(frozen=True)
class DataPreview:
    """What is known of the training pictures before they are decoded."""

    count: int
    classes: int
    channels: int
    sizes: dict[str, list[int]]  # the "smallest", "median" and "largest" height and width

    @staticmethod
    def of(shapes: np.ndarray, classes: int, count: int = 0) -> "DataPreview":
        """Summarise rows of (channels, height, width): one for each picture, or one for `count` equal pictures."""
        smallest, median, largest = np.sort(shapes[:, 1:], 0)[[0, (len(shapes) - 1) // 2, -1]].tolist()
        sizes = {"smallest": smallest, "median": median, "largest": largest}
        return DataPreview(count or len(shapes), classes, int(shapes[:, 0].max()), sizes)

    def shrunk(self, area: float) -> tuple[int, int]:
        """Return the median height and width, scaled down to `area` pixels if they cover more."""
        height, width = self.sizes["median"]
        scale = min(1, math.sqrt(area / (height * width)))
        return max(1, round(height * scale)), max(1, round(width * scale))

    @property
    def usual_size(self) -> tuple[int, int]:
        """Return the default input size. Small pictures of one size stay as they are."""
        stays = self.sizes["smallest"] == self.sizes["largest"] and math.prod(self.sizes["median"]) <= _KEPT_AREA
        return self.shrunk(_KEPT_AREA if stays else _SHRUNK_AREA)


@dataclass(frozen=True)
class ReadOptions:
    """What a reader should deliver. The training pictures decide a size, channels or tones that are None."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    resize: str = RESIZES[0]
    group: str | None = None  # a column to read, if there is one of this name
    label: str | None = None
    label_kind: str | None = None  # None reads classes, but refuses a table that seems to hold tags or numbers
    class_depth: str | None = None
    keep_masks: bool = False
    skips_avif: bool = False
    tones: Tones | None = None
    max_bytes: int | None = None
    threads: int = 1
    choose: Callable[[DataPreview], Shape] | None = None  # in place of size and channels. It may refuse the data.
    progress: Progress = lambda activity, fraction: None
    expect: Callable[[float, int], None] | None = None  # gets the seconds and pictures of the decoding. It may refuse.

    @property
    def reads_targets(self) -> bool:
        return self.label_kind in (MULTILABEL, REGRESSION)

    def shape_for(self, preview: DataPreview) -> Shape:
        if self.choose:
            return self.choose(preview)
        height, width = self.size or preview.usual_size
        return self.channels or preview.channels, height, width

    def has_room(self, needed: int) -> bool:
        """Return whether so many bytes of pictures may stay in memory, and leave enough of it to train in."""
        return self.max_bytes is None or needed <= self.max_bytes / 4

    def require_room(self, needed: int) -> None:
        """Refuse a file that can only be read whole, if it does not fit in memory."""
        if self.max_bytes is not None and needed > self.max_bytes:
            raise InputError(
                f"The pictures need {format_bytes(needed)} of memory, but only "
                f"{format_bytes(max(self.max_bytes, 0))} is left for them. Allow more with --memory, "
                "or store them as .npy, Parquet or picture files, which are read a piece at a time."
            )

    def count_outputs(self, labels: Collection[str]) -> int:
        """Return how many outputs a model needs for these distinct labels, or refuse too many."""
        count = len(labels)
        if self.reads_targets:
            count = len(targets.output_names(targets.parse(list(labels), str(self.label_kind))))
        if count == 0:
            raise InputError("No training picture has a tag. Choose another column with --label.")
        if count > MAX_CLASSES:
            raise InputError(
                f"A classifier needs from 2 to {MAX_CLASSES:,} classes, but the data has {count:,}. Check that the "
                "labels are classes, and not names. For measurements, add --task regression."
            )
        return count
