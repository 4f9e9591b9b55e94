"""A 9x9 convolution of stride 2 with under a quarter of the multiplications, as plain matrix products.

Along each axis, the even and the odd taps are two convolutions of stride 1. Toom-Cook gives three outputs of those
with seven and six products, so a tile of 3x3 outputs takes 13x13 products in place of 27x27.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.kernels.library import suits

_KERNEL = 9
_TILE = 3
_PRODUCTS = 13
_POINTS = (0, 1, -1, 2, -0.5, 0.5)  # and infinity
_FEWEST_CHANNELS, _LARGEST_SIDE = 96, 32  # beyond these the transforms cost more than they save


def wide_conv2d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `F.conv2d(x, weight, bias, stride=2)`."""
    is_float32 = isinstance(x, Tensor) and x.dtype == torch.float32 and suits([x], weight)
    if not (is_float32 and torch.is_grad_enabled() and _pays(x, weight)):
        return F.conv2d(x, weight, bias, 2)
    return toom_cook(x, weight) + bias[:, None, None]


def _outputs(side: int) -> tuple[int, int]:
    """Return the number of outputs along a side, and the number of tiles that hold them."""
    count = (side - _KERNEL) // 2 + 1
    return count, math.ceil(count / _TILE)


def _pays(x: Tensor, weight: Tensor) -> bool:
    """Return whether Toom-Cook is quicker. This ignores the batch size, since the memory plan goes by a few samples."""
    return (
        weight.shape[2:] == (_KERNEL, _KERNEL)
        and min(weight.shape[:2]) >= _FEWEST_CHANNELS
        and _KERNEL + 2 <= min(x.shape[2:]) <= max(x.shape[2:]) <= _LARGEST_SIDE
    )


def _evaluation(count: int, terms: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial of `terms` coefficients at `count` points."""
    return np.vstack([np.vander(_POINTS[: count - 1], terms, increasing=True), np.eye(terms)[-1]])


@functools.cache
def _transforms(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the transforms of one axis: products x tiles x inputs, products x taps, and outputs x products."""
    tiles = _outputs(side)[1]
    inputs = np.zeros((_PRODUCTS, tiles, 6 * tiles + _KERNEL))
    taps = np.zeros((_PRODUCTS, _KERNEL))
    for phase, (rows, count) in enumerate([(slice(7), 7), (slice(7, None), 6)]):  # the even taps, then the odd
        taps[rows, phase::2] = _evaluation(count, count - _TILE + 1)
        for tile in range(tiles):
            inputs[rows, tile, 6 * tile + phase :: 2][:, :count] = np.linalg.inv(_evaluation(count, count)).T
    return inputs[..., :side], taps, np.vstack([_evaluation(7, _TILE), _evaluation(6, _TILE)]).T


def toom_cook(x: Tensor, weight: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    filters = len(weight)
    rows, high = _outputs(height)
    columns, wide = _outputs(width)
    down, taps, sums = _transforms(height)
    across = _transforms(width)[0]

    def matrix(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(x)

    lines = matrix(down).flatten(0, 1) @ x.permute(2, 3, 0, 1).reshape(height, -1)
    spread = np.einsum("ab,qtw->qatbw", np.eye(high), across).reshape(-1, high * width)  # puts the products first
    tiles = matrix(spread).expand(_PRODUCTS, -1, -1).bmm(lines.view(_PRODUCTS, high * width, -1))
    weights = matrix(np.kron(taps, taps)) @ weight.reshape(filters * channels, -1).T
    products = tiles.view(_PRODUCTS**2, -1, channels).bmm(weights.view(-1, filters, channels).mT)
    y = (matrix(np.kron(sums, sums)) @ products.flatten(1)).view(_TILE, _TILE, high, wide, batch, filters)
    return y.permute(4, 5, 2, 0, 3, 1).reshape(batch, filters, high * _TILE, -1)[..., :rows, :columns]
