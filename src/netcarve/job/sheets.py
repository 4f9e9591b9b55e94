"""The pictures that a run leaves for a person to look at."""

from pathlib import Path

import numpy as np
import torch

from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Split
from netcarve.data.sheets import save_sheet
from netcarve.job.accuracy import as_input
from netcarve.models import CapsNet

_ROWS, _COLUMNS, _MOST_PIXELS = 12, 5, 4_000_000


def draw_inputs(path: Path, split: Split, augmentation: Augmentation) -> None:
    """A row for each of the first classes: some pictures as they were resized, and the same ones augmented."""
    _, height, width, channels = split.store.shape
    shuffled, rows = split.some(len(split)), []
    for label in np.unique(split.labels)[: max(1, min(_ROWS, _MOST_PIXELS // (2 * _COLUMNS * height * width)))]:
        some = shuffled.take(np.resize(np.flatnonzero(shuffled.labels == label), _COLUMNS))
        numbered = Split(some.pixels(), np.arange(_COLUMNS), np.arange(_COLUMNS))
        feed = Feed(numbered, torch.device("cpu"), [0.5] * channels, [1.0] * channels, False)
        x, order = next(feed.training(_COLUMNS, augmentation, int(label)))
        changed = x[order.argsort()].add(0.5).mul(255).round().byte().permute(0, 2, 3, 1)
        rows.append(np.concatenate([numbered.pixels(), changed.numpy()]))
    save_sheet(path, np.stack(rows))


@torch.no_grad()
def draw_reconstructions(path: Path, network: CapsNet, split: Split) -> None:
    """Each picture has its reconstruction to its right."""
    across = min(5, len(split))
    inputs = as_input(split.some(across * min(6, len(split) // across)).pixels())
    made = torch.cat([network.reconstruct(network(row)[1]) for row in inputs.split(across)])
    pairs = torch.stack([inputs, made], 1).movedim(2, -1).mul(255).round().byte()
    save_sheet(path, pairs.reshape(-1, 2 * across, *pairs.shape[2:]).numpy())
