"""How often a model is right, class by class, and how sure that figure is."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.data.dataset import Split
from netcarve.engine import create_supervised_evaluator, single_process

_VALUES_PER_BATCH = 400_000
FIGURES = ("accuracy", "accuracy_interval", "balanced_accuracy", "balanced_accuracy_interval", "recall")
_Z = 1.96  # for 95%


def as_input(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).float().div_(255)


def batch_size(shape: Sequence[int], most: int = 256) -> int:
    return max(1, min(most, _VALUES_PER_BATCH // math.prod(shape)))


def answers(model: nn.Module, split: Split, device: torch.device, most: int = 256) -> Tensor:
    """Each picture's class scores."""
    size = batch_size(split.store.shape[1:], most)
    parts = (split.take(slice(start, start + size)) for start in range(0, len(split), size))
    with single_process(), create_supervised_evaluator(model, device=device).stepping() as step:
        return torch.cat([step((as_input(part.pixels()), None))[0] for part in parts]).cpu()


def tally(scores: Tensor, labels: np.ndarray) -> np.ndarray:
    """Two rows: each class's right answers, and its pictures."""
    right = labels[scores.argmax(1).numpy() == labels]
    return np.stack([np.bincount(some, minlength=scores.shape[1]) for some in (right, labels)])


def _wilson(share: float, count: float) -> list[float]:
    centre, reach = share + _Z**2 / (2 * count), _Z * math.sqrt(share * (1 - share) / count + (_Z / count) ** 2 / 4)
    return [round(min(max((centre + sign * reach) / (1 + _Z**2 / count), 0), 1), 4) for sign in (-1, 1)]


def figures(counts: np.ndarray) -> dict[str, Any]:
    """Balanced accuracy is the mean recall of the classes that are there. The intervals are Wilson's."""
    right, seen = counts[:, counts[1] > 0]
    accuracy, balanced = float(right.sum() / seen.sum()), float((right / seen).mean())
    return {
        "accuracy": accuracy,
        "accuracy_interval": _wilson(accuracy, int(seen.sum())),
        "balanced_accuracy": balanced,
        # Kish's effective count: a mean over classes is only as sure as its small classes allow.
        "balanced_accuracy_interval": _wilson(balanced, float(len(seen) ** 2 / (1 / seen).sum())),
        "recall": [float(hits / count) if count else None for hits, count in counts.T],
    }
