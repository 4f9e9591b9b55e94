"""The pictures that a run leaves for a person to look at."""

from pathlib import Path

import numpy as np
import torch

from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Split
from netcarve.data.sheets import save_sheet
from netcarve.models import CapsNet
from netcarve.training.prediction import as_input

_MAX_ROWS = 12
_COLUMNS = 5
_MAX_PIXELS = 4_000_000


def draw_inputs(path: Path, split: Split, augmentation: Augmentation) -> None:
    """Save a row for each of the first classes: some pictures as they were resized, and the same ones augmented."""
    _, height, width, channels = split.store.shape
    row_count = max(1, min(_MAX_ROWS, _MAX_PIXELS // (2 * _COLUMNS * height * width)))
    shuffled = split.some(len(split))
    rows = []
    for label in np.unique(split.labels)[:row_count]:
        examples = shuffled.take(np.resize(np.flatnonzero(shuffled.labels == label), _COLUMNS))
        # A training batch is shuffled, so each picture is labelled with its column.
        numbered = Split(examples.pixels(), np.arange(_COLUMNS), np.arange(_COLUMNS))
        feed = Feed(numbered, torch.device("cpu"), [0.5] * channels, [1.0] * channels, False)
        x, columns = next(feed.training(_COLUMNS, augmentation, int(label)))
        augmented = x[columns.argsort()].add(0.5).mul(255).round().byte().permute(0, 2, 3, 1)
        rows.append(np.concatenate([numbered.pixels(), augmented.numpy()]))
    save_sheet(path, np.stack(rows))


@torch.no_grad()
def draw_reconstructions(path: Path, network: CapsNet, split: Split) -> None:
    """Save a sheet of pictures, each with its reconstruction to its right."""
    columns = min(_COLUMNS, len(split))
    inputs = as_input(split.some(columns * min(6, len(split) // columns)).pixels())
    reconstructions = torch.cat([network.reconstruct(network(row)[1]) for row in inputs.split(columns)])
    pairs = torch.stack([inputs, reconstructions], 1).movedim(2, -1).mul(255).round().byte()
    save_sheet(path, pairs.reshape(-1, 2 * columns, *pairs.shape[2:]).numpy())
