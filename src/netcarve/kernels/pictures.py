"""Makes a batch of augmented pictures from their bytes in one call. Its twin is in data/batches.py."""

import numpy as np
import torch
from torch import Tensor

from netcarve.kernels.library import PLAIN, call, instruction_set


def can_make_pictures(store: Tensor) -> bool:
    is_usual = store.dtype == torch.uint8 and store.is_contiguous() and store.shape[3] in (1, 3)
    return store.is_cpu and is_usual and instruction_set() != PLAIN


def make_pictures(
    store: Tensor,
    lines: np.ndarray,
    columns: np.ndarray,
    views: np.ndarray | None,
    colours: np.ndarray | None,
    normalisation: tuple[Tensor, Tensor],
) -> Tensor:
    """Return N x H x (W C) floats.

    Args:
        store: Pictures as bytes, each H x W x C.
        lines: N x H. For each row of the result, its row in the store, counted through all pictures.
        columns: N x W. For each column, its column in the store.
        views: N x 2 x 3 matrices, by which to resample each picture as `affine_grid` would.
        colours: N x 3 factors on brightness, contrast and saturation.
        normalisation: A factor and an offset for each value in a row.
    """
    _, height, width, channels = store.shape
    out = store.new_empty((len(lines), height, width * channels), dtype=torch.float32)
    indices = [torch.from_numpy(np.ascontiguousarray(part, np.int64)) for part in (lines, columns)]
    factors = [None if x is None else torch.from_numpy(np.ascontiguousarray(x, np.float32)) for x in (views, colours)]
    call("pictures", store, *indices, *factors, *normalisation, out, len(lines), height, width, channels)
    return out
