"""Runs a finished model on pictures. Every reported accuracy and prediction comes from this loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.data.dataset import Split
from netcarve.engine import create_supervised_evaluator, single_process

_VALUES_PER_BATCH = 400_000


def as_input(pixels: np.ndarray) -> Tensor:
    """Convert N x H x W x C bytes to what an exported model takes: N x C x H x W floats in 0..1."""
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).float().div_(255)


def batch_size(shape: Sequence[int], most: int = 256) -> int:
    """Return how many pictures of this shape to predict at a time."""
    return max(1, min(most, _VALUES_PER_BATCH // math.prod(shape)))


def input_batches(split: Split, most: int = 256) -> Iterator[Tensor]:
    """Yield a split's pictures in order, as inputs of an exported model, at most `most` at a time."""
    size = batch_size(split.store.shape[1:], most)
    for start in range(0, len(split), size):
        yield as_input(split.take(slice(start, start + size)).pixels())


def predict(model: Callable[[Tensor], Tensor], batches: Iterable[Tensor], device: torch.device | str = "cpu") -> Tensor:
    """Return the outputs for all the batches, joined and on the CPU.

    Args:
        model: A module, which moves to `device`, or any other function of a batch, such as a loaded ONNX file.
        batches: The inputs.
        device: Where a module runs.
    """
    return torch.cat(list(outputs_by_batch(model, batches, device)))


def outputs_by_batch(
    model: Callable[[Tensor], Tensor], batches: Iterable[Tensor], device: torch.device | str = "cpu"
) -> Iterator[Tensor]:
    """Yield each batch's outputs, on the CPU. The arguments are those of `predict`."""
    if not isinstance(model, nn.Module):
        yield from map(model, batches)
        return
    with single_process(), create_supervised_evaluator(model, device=device).stepping() as step:
        for batch in batches:
            yield step((batch, None))[0].cpu()
