"""A 9x9 convolution of stride 2 with under a quarter of the multiplications, as plain matrix products.

Along each axis, the even and the odd taps are two convolutions of stride 1. Toom-Cook gives three outputs of those
with seven and six products, so a tile of 3x3 outputs takes 13x13 products in place of 27x27.
"""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.kernels.library import suits

_KERNEL, _TILE, _PRODUCTS = 9, 3, 13
_POINTS = (0, 1, -1, 2, -0.5, 0.5)  # and infinity
_FEWEST_CHANNELS, _LARGEST_SIDE = 96, 32  # beyond these the transforms cost more than they save


def wide_conv2d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The twin of `F.conv2d(x, weight, bias, stride=2)`."""
    if not (isinstance(x, Tensor) and torch.is_grad_enabled() and suits(x, weight) and _pays(x, weight)):
        return F.conv2d(x, weight, bias, 2)
    return toom_cook(x, weight) + bias[:, None, None]


def _outputs(side: int) -> tuple[int, int]:
    """And their tiles."""
    return (count := (side - _KERNEL) // 2 + 1), -(-count // _TILE)


def _pays(x: Tensor, weight: Tensor) -> bool:
    """Whatever the batch, since the memory plan goes by a few samples."""
    return (
        weight.shape[2:] == (_KERNEL, _KERNEL)
        and min(weight.shape[:2]) >= _FEWEST_CHANNELS
        and _KERNEL + 2 <= min(x.shape[2:]) <= max(x.shape[2:]) <= _LARGEST_SIDE
    )


@functools.cache
def _transforms(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along one axis: products x tiles x inputs, products x taps, and outputs x products of a tile."""

    def evaluation(count: int, terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: count - 1], terms, increasing=True), np.eye(terms)[-1]])

    tiles = _outputs(side)[1]
    inputs, taps = np.zeros((_PRODUCTS, tiles, 6 * tiles + _KERNEL)), np.zeros((_PRODUCTS, _KERNEL))
    for phase, (rows, count) in enumerate([(slice(7), 7), (slice(7, None), 6)]):
        taps[rows, phase::2] = evaluation(count, count - _TILE + 1)
        for tile in range(tiles):
            inputs[rows, tile, 6 * tile + phase :: 2][:, :count] = np.linalg.inv(evaluation(count, count)).T
    return inputs[..., :side], taps, np.vstack([evaluation(7, _TILE), evaluation(6, _TILE)]).T


def toom_cook(x: Tensor, weight: Tensor) -> Tensor:
    (batch, channels, height, width), filters = x.shape, len(weight)
    (rows, high), (columns, wide) = _outputs(height), _outputs(width)
    (down, taps, sums), across = _transforms(height), _transforms(width)[0]

    def matrix(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(x)

    lines = matrix(down).flatten(0, 1) @ x.permute(2, 3, 0, 1).reshape(height, -1)
    spread = np.einsum("ab,qtw->qatbw", np.eye(high), across).reshape(-1, high * width)  # puts the products first
    tiles = matrix(spread).expand(_PRODUCTS, -1, -1).bmm(lines.view(_PRODUCTS, high * width, -1))
    weights = matrix(np.kron(taps, taps)) @ weight.reshape(filters * channels, -1).T
    products = tiles.view(_PRODUCTS**2, -1, channels).bmm(weights.view(-1, filters, channels).mT)
    y = (matrix(np.kron(sums, sums)) @ products.flatten(1)).view(_TILE, _TILE, high, wide, batch, filters)
    return y.permute(4, 5, 2, 0, 3, 1).reshape(batch, filters, high * _TILE, -1)[..., :rows, :columns]
