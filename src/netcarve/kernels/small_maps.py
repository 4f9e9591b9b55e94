"""Wide 3x3 convolutions on small maps, whose filters are larger than their pictures. See csrc/small_maps.c."""

import math
from typing import Any

import torch
from torch import Tensor

from netcarve.kernels.library import call, channels_last, empty, instruction_set, kernel_backward

_OUTPUT, _INPUT_GRADIENT, _WEIGHT_GRADIENT = range(3)  # as in small_maps.c


def multiplications(height: int, width: int, tile_side: int) -> int:
    """Return how many Winograd's form needs for one map, one input channel and one output channel."""
    return math.ceil(height / tile_side) * math.ceil(width / tile_side) * (tile_side + 2) ** 2


def best_tile_side(height: int, width: int) -> int:
    return min((2, 3, 4), key=lambda side: multiplications(height, width, side))


def small_maps_conv2d(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.conv2d(x, weight, padding=1)` in float32."""
    return _SmallMaps.apply(channels_last(x.float()), channels_last(weight))


def _compute(wanted: int, source: Tensor, target: Tensor, weight: Tensor) -> None:
    batch, channels, height, width = source.shape
    sizes = (best_tile_side(height, width), batch, height, width, channels, target.shape[1])
    call("small_maps", source, target, weight, wanted, *sizes)


class _SmallMaps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        y = empty(len(x), len(weight), *x.shape[2:])
        _compute(_OUTPUT, x, y, weight)
        ctx.kernels = instruction_set()
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    @kernel_backward
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        dy = channels_last(dy)
        dx = dweight = None
        if ctx.needs_input_grad[0]:
            dx = empty(*x.shape)
            _compute(_INPUT_GRADIENT, dy, dx, weight)
        if ctx.needs_input_grad[1]:
            dweight = empty(*weight.shape)
            _compute(_WEIGHT_GRADIENT, x, dy, dweight)
        return dx, dweight
