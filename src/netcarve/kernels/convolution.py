"""The convolutions that PyTorch's CPU build runs far below the machine's peak."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from netcarve.kernels.library import call, channels_last, empty, padded, suits
from netcarve.kernels.pool import MAX_WINDOW, empty_pooled, max_pool

STEM_CHANNELS = 4
_SAFE_CHANNELS = 16


def conv2d(
    x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0, dilation: int = 1, groups: int = 1, pool: int = 1
) -> Tensor:
    """Compute `F.conv2d` without a bias, followed by `max_pool` if `pool` is above 1. Sizes hold for both axes."""
    outputs, inputs, kernel, kernel_width = weight.shape
    if (kernel, kernel_width, padding) == (1, 1, 0) and stride > 1 and inputs < _SAFE_CHANNELS:
        x = x[:, :, ::stride, ::stride]  # see `is_unsafe`
        stride = 1
    reach = (kernel - 1) * dilation + 1
    native = (
        suits(x, weight)
        and kernel == kernel_width
        and x.shape[1] == inputs * groups
        and padding < reach <= min(x.shape[2:]) + 2 * padding
    )
    dense = native and groups == dilation == 1
    if dense and inputs <= STEM_CHANNELS and not x.requires_grad and pool * pool <= MAX_WINDOW:
        return _Stem.apply(channels_last(x), weight, stride, padding, pool)
    if dense and (kernel, stride, padding) == (3, 1, 1) and winograd_pays(x.shape[2], x.shape[3], inputs, outputs):
        y = _Winograd.apply(channels_last(x), weight)
    elif native and inputs == 1 and groups == outputs > 1:
        y = _Depthwise.apply(channels_last(x), weight, stride, padding, dilation)
    else:
        y = F.conv2d(x, weight, None, stride, padding, dilation, groups)
    return max_pool(y, (pool, pool)) if pool > 1 else y


def is_unsafe(layer: Any) -> bool:
    """Return whether this is a thin, strided 1x1 convolution.

    On a CPU in channels-last, PyTorch's backward pass of one writes out of bounds.
    """
    is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.padding in ((0, 0), "valid")
    return is_pointwise and max(layer.stride) > 1 and layer.in_channels // layer.groups < _SAFE_CHANNELS


def safe_forward(layer: Any, x: Tensor) -> Tensor:
    """Run a layer. An unsafe convolution takes its stride first, by slicing."""
    if not is_unsafe(layer):
        return layer.forward(x)
    return F.conv2d(x[..., :: layer.stride[0], :: layer.stride[1]], layer.weight, layer.bias, groups=layer.groups)


def winograd_pays(height: int, width: int, inputs: int, outputs: int) -> bool:
    """Return whether Winograd's 4x4 tiles are at least half full, and its transformed filters of modest size."""
    tiles = math.ceil(height / 4) * math.ceil(width / 4)
    return height * width >= 8 * tiles and inputs * outputs <= 384 * 384


def _output_size(size: int, kernel: int, stride: int, padding: int, dilation: int = 1) -> int:
    return (size + 2 * padding - (kernel - 1) * dilation - 1) // stride + 1


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        batch, inputs, height, width = x.shape
        outputs = len(weight)
        y = empty(batch, outputs, height, width)
        taps = weight.permute(2, 3, 1, 0).contiguous()
        call("winograd", x, taps, y, inputs * outputs, outputs, batch, height, width, inputs, outputs)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        batch, inputs, height, width = x.shape
        outputs = len(weight)
        dy = channels_last(dy)
        dx = dw = None
        if ctx.needs_input_grad[1]:
            dw = empty(*weight.shape)
            call("winograd_weights", x, dy, dw, batch, height, width, inputs, outputs)
        if ctx.needs_input_grad[0]:
            dx = empty(*x.shape)
            call("winograd", dy, channels_last(weight), dx, -inputs, 9 * inputs, batch, height, width, outputs, inputs)
        return dx, dw


class _Stem(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int, pool: int) -> Tensor:
        batch, inputs, height, width = x.shape
        outputs, _, kernel, _ = weight.shape
        down, across = (_output_size(size, kernel, stride, padding) for size in (height, width))
        y, argmax = empty_pooled((batch, outputs, down, across), (pool, pool))
        taps = F.pad(weight.permute(2, 3, 1, 0), (0, padded(outputs) - outputs)).contiguous()
        ctx.shape = weight.shape
        ctx.sizes = (batch, height, width, inputs, outputs, kernel, stride, padding, pool)
        call("stem", x, taps, y, argmax, False, *ctx.sizes)
        ctx.save_for_backward(x, argmax)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, argmax = ctx.saved_tensors
        outputs, inputs, kernel, _ = ctx.shape
        taps = kernel * kernel * inputs
        parts = x.new_zeros(torch.get_num_threads(), padded(taps, "tile_rows"), padded(outputs))
        call("stem", x, parts, channels_last(dy), argmax, True, *ctx.sizes)
        dw = parts.sum(0)[:taps, :outputs].reshape(kernel, kernel, inputs, outputs)
        return None, dw.permute(3, 2, 0, 1), None, None, None


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int, dilation: int) -> Tensor:
        batch, channels, height, width = x.shape
        kernel = weight.shape[2]
        down, across = (_output_size(size, kernel, stride, padding, dilation) for size in (height, width))
        y = empty(batch, channels, down, across)
        ctx.sizes = (batch, height, width, down, across, channels, kernel, stride, padding, dilation)
        call("depthwise", x, weight.contiguous(), y, None, None, False, *ctx.sizes)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx = empty(*x.shape) if ctx.needs_input_grad[0] else None
        dw = x.new_zeros(weight.shape) if ctx.needs_input_grad[1] else None
        call("depthwise", x, weight.contiguous(), channels_last(dy), dx, dw, True, *ctx.sizes)
        return dx, dw, None, None, None
