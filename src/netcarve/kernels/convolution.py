"""Avoids a fault in PyTorch's own convolution on a CPU."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

SAFE_CHANNELS = 16


def is_unsafe(layer: Any) -> bool:
    """Return whether this is a thin, strided 1x1 convolution.

    On a CPU in channels-last, PyTorch's backward pass of one writes out of bounds.
    """
    is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.padding in ((0, 0), "valid")
    return is_pointwise and max(layer.stride) > 1 and layer.in_channels // layer.groups < SAFE_CHANNELS


def safe_forward(layer: Any, x: Tensor) -> Tensor:
    """Run a layer. An unsafe convolution takes its stride first, by slicing."""
    if not is_unsafe(layer):
        return layer.forward(x)
    return F.conv2d(x[..., :: layer.stride[0], :: layer.stride[1]], layer.weight, layer.bias, groups=layer.groups)
