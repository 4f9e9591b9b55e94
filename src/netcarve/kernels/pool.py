"""Max pooling over windows that do not overlap."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from netcarve.kernels.library import call, channels_last, empty, padded, suits

MAX_WINDOW = 256  # a maximum's place in its window is kept in one byte


def max_pool(x: Tensor, window: tuple[int, int]) -> Tensor:
    """Compute `F.max_pool2d(x, window, ceil_mode=True)`."""
    if suits(x) and window[0] * window[1] <= MAX_WINDOW:
        return _MaxPool.apply(channels_last(x), window)
    return F.max_pool2d(x, window, ceil_mode=True)


def empty_pooled(shape: tuple[int, ...], window: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Allocate the pooled form of a tensor of `shape`, and a tensor for the positions of its maxima."""
    batch, channels, height, width = shape
    down = math.ceil(height / window[0])
    across = math.ceil(width / window[1])
    y = empty(batch, channels, down, across)
    return y, y.new_empty((batch, down, across, padded(channels)), dtype=torch.uint8)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: tuple[int, int]) -> Tensor:
        batch, channels, height, width = ctx.shape = x.shape
        ctx.sizes = (batch, height, width, channels, *window)
        y, argmax = empty_pooled(x.shape, window)
        call("max_pool", x, y, argmax, False, *ctx.sizes)
        ctx.save_for_backward(argmax)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        dx = empty(*ctx.shape)
        call("max_pool", dx, channels_last(dy), *ctx.saved_tensors, True, *ctx.sizes)
        return dx, None
