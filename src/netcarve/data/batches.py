"""Batches, made whole from pictures that stay resident as bytes."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from netcarve.data.augmentation import ERASED_SIDE, Augmentation
from netcarve.data.dataset import Split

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
        self._store = torch.from_numpy(split.store)
        if resident and device.type != "cpu":
            self._store = torch.from_numpy(split.pixels()).to(device)
            self.split = Split(split.store, np.arange(len(split)), split.labels)
        # Whole rows of factors, because a loop along three channels cannot be vectorised.
        width = split.store.shape[2]
        self._scale = torch.tensor([1 / (255 * s) for s in std] * width, dtype=torch.float32).to(device)
        self._offset = torch.tensor([-m / s for m, s in zip(mean, std)] * width, dtype=torch.float32).to(device)

    def __len__(self) -> int:
        return len(self.split)

    def _upload(self, values: Tensor) -> Tensor:
        if self.device.type == "cuda" and values.is_cpu:
            return values.pin_memory().to(self.device, non_blocking=True)
        return values.to(self.device)

    def _normalise(self, lines: Tensor) -> Tensor:
        return lines.float().mul_(self._scale).add_(self._offset)

    def _pictures(self, lines: Tensor) -> Tensor:
        return lines.view(-1, *self._store.shape[1:]).permute(0, 3, 1, 2)

    def plain(self, positions: np.ndarray) -> Batch:
        plan = torch.from_numpy(np.stack([self.split.rows[positions], self.split.labels[positions]]))
        sent = self._upload(plan)
        pixels = self._upload(self._store.index_select(0, (plan if self._store.is_cpu else sent)[0]))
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
            # Mirroring a picture in every other epoch shows more variety than tossing a coin (Jordan, 2024).
            mirrored = (starts_mirrored[positions] + epochs) % 2 * augmentation.mirror
            yield self._augmented(positions, mirrored, augmentation, np.random.default_rng([seed, 4, step]))

    def _augmented(
        self, positions: np.ndarray, mirrored: np.ndarray, augmentation: Augmentation, random: np.random.Generator
    ) -> Batch:
        count, (_, height, width, channels) = len(positions), self._store.shape
        erased = random.random((count, 1)) < augmentation.erase

        def sources(side: int) -> np.ndarray:
            reach = min(augmentation.shift, side - 1)
            shifted = np.abs(np.arange(side) + random.integers(-reach, reach + 1, (count, 1)))
            return np.minimum(shifted, 2 * (side - 1) - shifted)  # reflected at both edges

        def in_patch(side: int) -> np.ndarray:
            return erased & (np.abs(np.arange(side) + 0.5 - random.random((count, 1)) * side) < ERASED_SIDE * side / 2)

        lines, columns = self.split.rows[positions, None] * height + sources(height), sources(width)
        columns = np.where(mirrored[:, None], columns[:, ::-1], columns)
        columns = (columns[:, :, None] * channels + np.arange(channels)).reshape(count, -1)
        parts = [self.split.labels[positions, None], lines, columns]
        if augmentation.erase:
            parts += [in_patch(height), in_patch(width).repeat(channels, 1)]
        plan = self._upload(torch.from_numpy(np.concatenate(parts, 1, dtype=np.int64)))
        labels, sent_lines, sent_columns, *patch = plan.split([part.shape[1] for part in parts], 1)

        wanted = torch.from_numpy(lines) if self._store.is_cpu else sent_lines
        pixels = self._upload(self._store.view(-1, width * channels).index_select(0, wanted.flatten()))
        x = self._normalise(pixels.view(count, height, -1).gather(2, sent_columns[:, None].expand(-1, height, -1)))
        if patch:
            x.mul_((patch[0].float()[:, :, None] * patch[1].float()[:, None]).neg_().add_(1))
        return self._pictures(x), labels.flatten().contiguous()
