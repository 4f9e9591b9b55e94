"""Batches, made whole from pictures that are kept as bytes."""

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from netcarve.data.augmentation import ERASED_SIDE, Augmentation
from netcarve.data.dataset import Split
from netcarve.data.stores import Mapped

Batch = tuple[Tensor, Tensor]


class Feed:
    """Serves one split to one device as normalised, channels-last batches.

    With `resident` the pictures are kept on the device, and a batch costs one small upload of indices.
    Otherwise the batch's own bytes are uploaded too.
    """

    def __init__(
        self, split: Split, device: torch.device, mean: Sequence[float], std: Sequence[float], resident: bool
    ) -> None:
        self.split, self.device = split, device
        self._store = None if isinstance(split.store, Mapped) else torch.from_numpy(split.store)
        if resident and device.type != "cpu" and self._store is not None:
            self._store = torch.from_numpy(split.pixels()).to(device)
            self.split = Split(split.store, np.arange(len(split)), split.labels)
        # Whole rows of factors, because a loop along three channels cannot be vectorised.
        width = split.store.shape[2]
        self._scale = torch.tensor([1 / (255 * s) for s in std] * width, dtype=torch.float32).to(device)
        self._offset = torch.tensor([-m / s for m, s in zip(mean, std)] * width, dtype=torch.float32).to(device)

    def __len__(self) -> int:
        return len(self.split)

    def take(self, positions: np.ndarray) -> "Feed":
        """A feed of some of these pictures, which are not copied."""
        return self._of(self.split.take(positions))

    def some(self, count: int) -> "Feed":
        """At most `count` pictures, the same every time."""
        return self._of(self.split.some(count))

    def balanced(self) -> "Feed":
        """One in which all classes come equally often."""
        return self._of(self.split.balanced())

    def _rows(self, positions: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """A tensor that has these pictures, and their rows in it."""
        rows = self.split.rows[positions]
        if self._store is None:
            return torch.from_numpy(self.split.store[rows]), np.arange(len(rows))
        return self._store, rows

    def _prefetch(self, positions: np.ndarray) -> None:
        if isinstance(self.split.store, Mapped):
            self.split.store.prefetch(self.split.rows[positions])

    def _of(self, split: Split) -> "Feed":
        part = copy.copy(self)
        part.split = split
        return part

    def _upload(self, values: Tensor) -> Tensor:
        if self.device.type == "cuda" and values.is_cpu:
            return values.pin_memory().to(self.device, non_blocking=True)
        return values.to(self.device)

    def _normalise(self, lines: Tensor) -> Tensor:
        return lines.float().mul_(self._scale).add_(self._offset)

    def _pictures(self, lines: Tensor) -> Tensor:
        return lines.view(-1, *self.split.store.shape[1:]).permute(0, 3, 1, 2)

    def plain(self, positions: np.ndarray) -> Batch:
        store, rows = self._rows(positions)
        plan = torch.from_numpy(np.stack([rows, self.split.labels[positions]]))
        sent = self._upload(plan)
        pixels = self._upload(store.index_select(0, (plan if store.is_cpu else sent)[0]))
        return self._pictures(self._normalise(pixels.flatten(2))), sent[1]

    def in_order(self, size: int) -> Iterator[Batch]:
        """Every picture once."""
        for start in range(0, len(self), size):
            yield self.plain(np.arange(start, min(start + size, len(self))))

    def training(self, size: int, augmentation: Augmentation, seed: int, first_step: int = 0) -> Iterator[Batch]:
        """Endless batches. Each is a function of the seed and the step, so a run can resume anywhere.

        Epochs run on into each other, so every batch is full.
        """
        count = len(self)
        order = functools.lru_cache(2)(lambda epoch: np.random.default_rng([seed, 2, epoch]).permutation(count))
        starts_mirrored = np.random.default_rng([seed, 3]).integers(2, size=count)
        for step in itertools.count(first_step):
            epochs, places = np.divmod(np.arange(step * size, (step + 1) * size), count)
            positions = np.concatenate([order(e)[places[epochs == e]] for e in range(epochs[0], epochs[-1] + 1)])
            self._prefetch(order(epochs[-1])[places[-1] + 1 : places[-1] + 1 + size])
            # Mirroring a picture in every other epoch shows more variety than tossing a coin (Jordan, 2024).
            mirrored = (starts_mirrored[positions] + epochs) % 2 * augmentation.mirror
            yield self._augmented(positions, mirrored, augmentation, np.random.default_rng([seed, 4, step]))

    def batches_per_epoch(self, size: int) -> int:
        """A last batch of one picture, which batch norm may refuse, joins the one before."""
        return max(1, -(-(len(self) - 1) // size))

    def of_epoch(self, size: int, augmentation: Augmentation, seed: Sequence[int], epoch: int, index: int) -> Batch:
        """A batch of an epoch that ends with a short one. Past its end, the pictures are shuffled again."""
        lap, index = divmod(index, count := self.batches_per_epoch(size))
        order = np.random.default_rng([*seed, 6, epoch, lap]).permutation(len(self))
        positions = order[index * size : (index + 1) * size if index + 1 < count else None]
        self._prefetch(order[(index + 1) * size : (index + 2) * size])
        random = np.random.default_rng([*seed, 7, epoch, lap, index])
        return self._augmented(
            positions, random.integers(2, size=len(positions)) * augmentation.mirror, augmentation, random
        )

    def _augmented(
        self, positions: np.ndarray, mirrored: np.ndarray, augmentation: Augmentation, random: np.random.Generator
    ) -> Batch:
        store, stored = self._rows(positions)
        count, (_, height, width, channels) = len(positions), store.shape
        erased = random.random((count, 1)) < augmentation.erase

        def shifted(side: int) -> np.ndarray:
            reach = min(augmentation.shift, side - 1)
            return np.arange(side) + random.integers(-reach, reach + 1, (count, 1))

        def reflected(places: np.ndarray) -> np.ndarray:
            return np.minimum(np.abs(places), 2 * (places.shape[1] - 1) - np.abs(places))

        def in_patch(side: int) -> np.ndarray:
            if half := augmentation.cutout // 2:
                return np.abs(np.arange(side) + 0.5 - random.integers(side, size=(count, 1))) < half
            return erased & (np.abs(np.arange(side) + 0.5 - random.random((count, 1)) * side) < ERASED_SIDE * side / 2)

        down, across = shifted(height), shifted(width)
        across = np.where(mirrored[:, None], across[:, ::-1], across)
        lines = stored[:, None] * height + reflected(down)
        columns = (reflected(across)[:, :, None] * channels + np.arange(channels)).reshape(count, -1)
        parts = [self.split.labels[positions, None], lines, columns]
        if augmentation.classic:
            parts += [down == reflected(down), (across == reflected(across)).repeat(channels, 1)]
        if augmentation.erase or augmentation.cutout:
            parts += [in_patch(height), in_patch(width).repeat(channels, 1)]
        plan = self._upload(torch.from_numpy(np.concatenate(parts, 1, dtype=np.int64)))
        labels, sent_lines, sent_columns, *edges = plan.split([part.shape[1] for part in parts], 1)
        masks = [rows.float()[:, :, None] * along.float()[:, None] for rows, along in zip(edges[::2], edges[1::2])]

        wanted = torch.from_numpy(lines) if store.is_cpu else sent_lines
        pixels = self._upload(store.view(-1, width * channels).index_select(0, wanted.flatten()))
        pixels = pixels.view(count, height, -1).gather(2, sent_columns[:, None].expand(-1, height, -1))
        x = self._normalise(masks.pop(0).mul_(pixels) if augmentation.classic else pixels)
        if masks:
            x.mul_(masks[0].neg_().add_(1))
        return self._pictures(x), labels.flatten().contiguous()
