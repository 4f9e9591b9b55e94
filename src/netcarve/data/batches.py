"""Turns pictures that are kept as bytes into batches, a whole batch at a time."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from netcarve.batch_parts import BatchPart, Place
from netcarve.data.augmentation import ERASED_SIDE, Augmentation
from netcarve.data.dataset import Split
from netcarve.data.distortions import Distortion, blend, distort, draw_distortion
from netcarve.data.draws import Draws
from netcarve.data.stores import Mapped
from netcarve.kernels.pictures import can_make_pictures, make_pictures

Batch = tuple[Tensor, Tensor]
_ALONE = Place()


class Feed:
    """Serves one split to one device as normalised, channels-last batches.

    With `resident` the pictures are kept on the device, and a batch costs one small upload of indices.
    Otherwise the batch's own bytes are uploaded too.
    """

    def __init__(
        self, split: Split, device: torch.device, mean: Sequence[float], std: Sequence[float], resident: bool
    ) -> None:
        self.split, self.device = split, device
        self._store = torch.from_numpy(split.store) if isinstance(split.store, np.ndarray) else None
        if resident and device.type != "cpu" and not isinstance(split.store, Mapped):
            self._store = torch.from_numpy(split.pixels()).to(device)
            self.split = replace(split, rows=np.arange(len(split)))
        self._set_normalisation(mean, std)

    def _set_normalisation(self, mean: Sequence[float], std: Sequence[float]) -> None:
        # Whole rows of factors, because a loop along three channels cannot be vectorised.
        width = self.split.store.shape[2]
        self._scale = torch.tensor([1 / (255 * s) for s in std] * width, dtype=torch.float32).to(self.device)
        self._offset = torch.tensor([-m / s for m, s in zip(mean, std)] * width, dtype=torch.float32).to(self.device)

    def __len__(self) -> int:
        return len(self.split)

    def take(self, positions: np.ndarray) -> "Feed":
        """Return a feed of some of these pictures, which are not copied."""
        return self._with_split(self.split.take(positions))

    def some(self, count: int) -> "Feed":
        """Return a feed of at most `count` pictures, the same every time."""
        return self._with_split(self.split.some(count))

    def balanced(self) -> "Feed":
        """Return a feed in which all classes come equally often."""
        return self._with_split(self.split.balanced())

    def with_labels(self, labels: np.ndarray) -> "Feed":
        """Return a feed of the same pictures with other labels."""
        return self._with_split(replace(self.split, labels=labels))

    def with_normalisation(self, mean: Sequence[float], std: Sequence[float]) -> "Feed":
        """Return a feed of the same pictures for a network that wants them scaled in another way."""
        feed = copy.copy(self)
        feed._set_normalisation(mean, std)
        return feed

    def _locate(self, positions: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Return a tensor that has these pictures, and their rows in it."""
        rows = self.split.rows[positions]
        if self._store is None:
            return torch.from_numpy(self.split.store[rows]), np.arange(len(rows))
        return self._store, rows

    def _prefetch(self, positions: np.ndarray, place: Place) -> None:
        if isinstance(self.split.store, Mapped):
            self.split.store.prefetch(self.split.rows[positions[place.rows(len(positions)) or slice(None)]])

    def _with_split(self, split: Split) -> "Feed":
        feed = copy.copy(self)
        feed.split = split
        return feed

    def _upload(self, values: Tensor) -> Tensor:
        if self.device.type == "cuda" and values.is_cpu:
            return values.pin_memory().to(self.device, non_blocking=True)
        return values.to(self.device)

    def _normalise(self, lines: Tensor) -> Tensor:
        return lines.float().mul_(self._scale).add_(self._offset)

    def _as_pictures(self, lines: Tensor) -> Tensor:
        return lines.view(-1, *self.split.store.shape[1:]).permute(0, 3, 1, 2)

    def plain(self, positions: np.ndarray) -> Batch:
        """Return the pictures at `positions` without augmentation, and their labels."""
        store, rows = self._locate(positions)
        indices = torch.from_numpy(np.stack([rows, self.split.labels[positions]]))
        uploaded = self._upload(indices)
        pixels = self._upload(store.index_select(0, indices[0] if store.is_cpu else uploaded[0]))
        return self._as_pictures(self._normalise(pixels.flatten(2))), self._targets(positions, uploaded[1])

    def _targets(self, positions: np.ndarray, labels: Tensor | None = None) -> Tensor:
        """Return the pictures' targets on the device. `labels` are their labels, if those are there already."""
        if labels is not None and self.split.values is None:
            return labels
        return self._upload(torch.from_numpy(self.split.targets[positions]))

    def in_order(self, size: int) -> Iterator[Batch]:
        """Yield every picture once, without augmentation."""
        for start in range(0, len(self), size):
            yield self.plain(np.arange(start, min(start + size, len(self))))

    def training(
        self, size: int, augmentation: Augmentation, seed: int, first_step: int = 0, place: Place = _ALONE
    ) -> Iterator[Batch]:
        """Yield endless batches. Each is a function of the seed and the step, so a run can resume anywhere.

        Epochs run on into each other, so every batch is full. With the `place` of one of several processes, only its
        part of each batch is made.
        """
        count = len(self)
        order = functools.lru_cache(2)(lambda epoch: np.random.default_rng([seed, 2, epoch]).permutation(count))
        starts_mirrored = np.random.default_rng([seed, 3]).integers(2, size=count)
        for step in itertools.count(first_step):
            epochs, places = np.divmod(np.arange(step * size, (step + 1) * size), count)
            positions = np.concatenate([order(e)[places[epochs == e]] for e in range(epochs[0], epochs[-1] + 1)])
            self._prefetch(order(epochs[-1])[places[-1] + 1 : places[-1] + 1 + size], place)
            # Mirroring a picture in every other epoch shows more variety than tossing a coin (Jordan, 2024).
            flips = (starts_mirrored[positions] + epochs) % 2
            yield self._augment(positions, flips, augmentation, np.random.default_rng([seed, 4, step]), place)

    def batches_per_epoch(self, size: int) -> int:
        """Count an epoch's batches. A last batch of one picture, which batch norm may refuse, joins the one before."""
        return max(1, math.ceil((len(self) - 1) / size))

    def of_epoch(
        self, size: int, augmentation: Augmentation, seed: Sequence[int], epoch: int, index: int, place: Place = _ALONE
    ) -> Batch:
        """Return one batch of an epoch whose last batch may be short. Past its end, the pictures are shuffled again."""
        batches = self.batches_per_epoch(size)
        repeat, index = divmod(index, batches)
        order = np.random.default_rng([*seed, 6, epoch, repeat]).permutation(len(self))
        end = (index + 1) * size if index + 1 < batches else len(self)
        positions = order[index * size : end]
        self._prefetch(order[end : end + size], place)
        rng = np.random.default_rng([*seed, 7, epoch, repeat, index])
        return self._augment(positions, rng.integers(2, size=len(positions)), augmentation, rng, place)

    def _augment(
        self, positions: np.ndarray, flips: np.ndarray, augmentation: Augmentation, rng: Generator, place: Place
    ) -> Batch:
        """Return a batch, or a process's part of it, whose pictures are the same as in the whole batch."""
        size = len(positions)
        rows = place.rows(size)
        if rows is None:
            return self._pictures(positions, flips, augmentation, Draws(rng, size, slice(None)))
        extra = 1 if augmentation.mixup else 0  # each picture is blended with the one before
        made = np.arange(rows.start - extra, rows.stop)
        x, y = self._pictures(positions[made], flips[made], augmentation, Draws(rng, size, made))
        return BatchPart((x[extra:], y[extra:]), rows, self._targets(positions))

    def _pictures(self, positions: np.ndarray, flips: np.ndarray, augmentation: Augmentation, draws: Draws) -> Batch:
        """Draw each picture's changes, and make them: by the kernel if that can, and else in PyTorch."""
        store, rows = self._locate(positions)
        _, height, width, channels = store.shape
        erased = draws.uniform()[:, None] < augmentation.erase
        down = _shifted_coordinates(height, augmentation.shift, draws)
        across = _shifted_coordinates(width, augmentation.shift, draws)
        if augmentation.mirror:
            across = np.where(flips[:, None], across[:, ::-1], across)
        if augmentation.vflip:
            down = np.where(draws.uniform()[:, None] < 0.5, down[:, ::-1], down)
        lines = rows[:, None] * height + _reflect(down)  # the store is read as lines of width * channels bytes
        columns = _reflect(across)
        is_native = self.device.type == "cpu" and not augmentation.classic and can_make_pictures(store)

        # All the indices go up at once. Each mask is a rectangle, so it travels as its two sides.
        parts = {"labels": self.split.labels[positions, None]}
        if not is_native:
            parts["lines"] = lines
            parts["values"] = (columns[:, :, None] * channels + np.arange(channels)).reshape(len(rows), -1)
        if augmentation.classic:
            parts["inside rows"] = down == _reflect(down)
            parts["inside values"] = (across == columns).repeat(channels, 1)
        if augmentation.erase or augmentation.cutout:
            parts["blank rows"] = _patch_side(erased, height, augmentation.cutout, draws)
            parts["blank values"] = _patch_side(erased, width, augmentation.cutout, draws).repeat(channels, 1)
        joined = self._upload(torch.from_numpy(np.concatenate(list(parts.values()), 1, dtype=np.int64)))
        uploaded = dict(zip(parts, joined.split([part.shape[1] for part in parts.values()], 1)))

        distortion = draw_distortion(height / width, augmentation, draws)
        if is_native:
            x = make_pictures(store, lines, columns, distortion.views, distortion.colours, (self._scale, self._offset))
        else:
            x = self._make_in_pytorch(store, torch.from_numpy(lines) if store.is_cpu else None, uploaded, distortion)
        if distortion.own_shares is not None:
            x = blend(x, distortion.own_shares, self._upload)
        if "blank rows" in uploaded:
            x.mul_(_rectangles(uploaded["blank rows"], uploaded["blank values"]).neg_().add_(1))
        return self._as_pictures(x), self._targets(positions, uploaded["labels"].flatten().contiguous())

    def _make_in_pytorch(
        self, store: Tensor, host_lines: Tensor | None, uploaded: dict[str, Tensor], distortion: Distortion
    ) -> Tensor:
        """Do what `make_pictures` does. Shifts and flips are done by indexing."""
        count, height = uploaded["lines"].shape
        lines = uploaded["lines"] if host_lines is None else host_lines
        pixels = self._upload(store.view(len(store) * height, -1).index_select(0, lines.flatten()))
        pixels = pixels.view(count, height, -1).gather(2, uploaded["values"][:, None].expand(-1, height, -1))
        if "inside rows" in uploaded:  # black, where the shift went past the edge
            pixels = _rectangles(uploaded["inside rows"], uploaded["inside values"]).mul_(pixels)
        if distortion.views is not None or distortion.colours is not None:
            distorted = distort(self._as_pictures(pixels), distortion, self._upload)
            pixels = distorted.permute(0, 2, 3, 1).contiguous().flatten(2)
        return self._normalise(pixels)


def _rectangles(rows: Tensor, values: Tensor) -> Tensor:
    return rows.float()[:, :, None] * values.float()[:, None]


def _shifted_coordinates(side: int, shift: int, draws: Draws) -> np.ndarray:
    """Return each picture's source coordinates along one axis. They may lie past the edges."""
    reach = min(shift, side - 1)
    return np.arange(side) + draws.integers(-reach, reach + 1)[:, None]


def _reflect(coordinates: np.ndarray) -> np.ndarray:
    last = coordinates.shape[1] - 1
    return np.minimum(np.abs(coordinates), 2 * last - np.abs(coordinates))


def _patch_side(erased: np.ndarray, side: int, cutout: int, draws: Draws) -> np.ndarray:
    """Return, for each picture, which coordinates along one axis its blank patch covers."""
    centres = np.arange(side) + 0.5
    if half := cutout // 2:
        return np.abs(centres - draws.integers(0, side)[:, None]) < half
    return erased & (np.abs(centres - draws.uniform()[:, None] * side) < ERASED_SIDE * side / 2)
