"""Recognises the operations of cell spaces in plain layers, as chains of units.

A unit is a 3x3 pool, or ReLU, an optional depthwise convolution and a 1x1 convolution. A batch norm follows it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from netcarve.kernels.layers import Halve

SEPARABLE, MAX_POOL, AVERAGE_POOL, IDENTITY = range(4)  # as in unit.h


class Unit(NamedTuple):
    kind: int
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    filter: Any = None  # the depthwise weight
    mixer: Any = None  # the 1x1 weight, or one for each half of a `Halve`
    norm: Any = None


def hooked(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def square(size: Any) -> int:
    """The one number of a size that is the same both ways, else -1."""
    if isinstance(size, tuple) and len(set(size)) == 1:
        size = size[0]
    return size if isinstance(size, int) else -1


def units_of(operation: nn.Module, channels: int) -> list[Unit] | None:
    """The units that do what `operation` does to that many channels, or None if there are none such."""
    layers: list[Any] = list(operation._modules.values()) if type(operation) is nn.Sequential else [operation]
    if hooked(operation) or not layers or any(map(hooked, layers)):
        return None
    if type(operation) is nn.Identity:
        return [Unit(IDENTITY)]
    if type(layers[0]) in (nn.MaxPool2d, nn.AvgPool2d):
        pool = _pool(layers, channels)
        return pool and [pool]
    if getattr(layers[0], "inplace", False):  # others may count on the input being changed
        return None
    units: list[Unit] = []
    while layers:
        length = 4 if len(layers) > 3 and type(layers[2]) is nn.Conv2d else 3
        unit, layers = _separable(layers[:length], channels), layers[length:]
        if unit is None or (units and (unit.stride > 1 or unit.norm.num_features != channels)):
            return None
        if isinstance(unit.mixer, tuple) and layers:
            return None
        units.append(unit)
        channels = unit.norm.num_features
    return units


def _is_norm(layer: Any, channels: int) -> bool:
    usual = type(layer) is nn.BatchNorm2d and layer.momentum is not None and layer.track_running_stats
    return usual and layer.num_features == channels


def _pool(layers: Sequence[Any], channels: int) -> Unit | None:
    pool, *rest = layers
    if type(pool) is nn.MaxPool2d:
        kind, usual = MAX_POOL, square(pool.dilation) == 1 and not pool.return_indices
    else:
        kind, usual = AVERAGE_POOL, not pool.count_include_pad and pool.divisor_override is None
    geometry = kernel, stride, padding = square(pool.kernel_size), square(pool.stride), square(pool.padding)
    if not usual or pool.ceil_mode or geometry not in ((3, 1, 1), (3, 2, 1)):
        return None
    if rest and (len(rest) > 1 or not _is_norm(rest[0], channels)):
        return None
    return Unit(kind, kernel, stride, padding, norm=rest[0] if rest else None)


def _is_conv(layer: Any, channels: int, groups: int) -> bool:
    return (
        type(layer) is nn.Conv2d
        and layer._parameters["bias"] is None
        and (layer.in_channels, layer.groups, layer.padding_mode) == (channels, groups, "zeros")
    )


def _separable(layers: Sequence[Any], channels: int) -> Unit | None:
    if len(layers) < 3 or type(layers[0]) is not nn.ReLU:
        return None
    *depthwise, mixer, norm = layers[1:]
    if type(mixer) is Halve and _is_conv(mixer.even, channels, 1) and not any(map(hooked, mixer.children())):
        fits = _is_norm(norm, mixer.even.out_channels + mixer.odd.out_channels)
        return Unit(SEPARABLE, stride=2, mixer=(mixer.even.weight, mixer.odd.weight), norm=norm) if fits else None
    if not (_is_conv(mixer, channels, 1) and _is_norm(norm, mixer.out_channels)):
        return None
    if (mixer.kernel_size, mixer.stride, mixer.padding) != ((1, 1), (1, 1), (0, 0)):
        return None
    if not depthwise:
        return Unit(SEPARABLE, mixer=mixer.weight, norm=norm)
    (conv,) = depthwise
    if not _is_conv(conv, channels, channels) or conv.out_channels != channels:
        return None
    kernel, stride, padding, dilation = map(square, (conv.kernel_size, conv.stride, conv.padding, conv.dilation))
    if min(kernel, stride, dilation) < 1 or 2 * padding != (kernel - 1) * dilation:
        return None
    return Unit(SEPARABLE, kernel, stride, padding, dilation, conv.weight, mixer.weight, norm)
