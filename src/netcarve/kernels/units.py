"""Recognises the operations of cell spaces in plain layers, as chains of units.

A unit is a 3x3 pool, or some of ReLU, a depthwise convolution and a 1x1 convolution. A batch norm follows it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from netcarve.kernels.chain import DEPTHWISE_FORMS
from netcarve.kernels.layers import Halve

SEPARABLE, MAX_POOL, AVERAGE_POOL, IDENTITY = range(4)  # as in mixture.c
_LARGEST_MIXER = 640 * 640  # beyond the cache, PyTorch's own product is the quicker
_POINTWISE = ((1, 1), (1, 1), (0, 0))


class Unit(NamedTuple):
    kind: int
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    rectifies: bool = False
    filter: Any = None  # the depthwise weight
    mixer: Any = None  # the 1x1 weight, or one for each half of a `Halve`
    norm: Any = None


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def overwrites_input(module: nn.Module) -> bool:
    first = next(m for m in module.modules() if next(m.children(), None) is None)
    return bool(getattr(first, "inplace", False))


def square_size(size: Any) -> int:
    """Return the one number of a size that is the same both ways, or else -1."""
    if isinstance(size, tuple) and len(set(size)) == 1:
        size = size[0]
    return size if isinstance(size, int) else -1


def units_of(operation: nn.Module, channels: int) -> list[Unit] | None:
    """Return the chain of units that does what `operation` does to that many channels, or None if there is none."""
    if type(operation) is nn.Identity and not has_hooks(operation):
        return [Unit(IDENTITY)]
    layers = list(operation._modules.values()) if type(operation) is nn.Sequential else [operation]
    if (
        not layers or any(map(has_hooks, (operation, *layers))) or overwrites_input(layers[0])
    ):  # others may count on that
        return None
    if type(layers[0]) in (nn.MaxPool2d, nn.AvgPool2d):
        pool = _pool(layers, channels)
        return None if pool is None else [pool]
    units: list[Unit] = []
    while layers:
        length = next((count for count, layer in enumerate(layers, 1) if type(layer) is nn.BatchNorm2d), 0)
        unit = _separable(layers[:length], channels)
        if unit is None:
            return None
        keeps_shape = unit.stride == 1 and unit.norm.num_features == channels
        if units and (not keeps_shape or isinstance(units[0].mixer, tuple)):
            return None
        units.append(unit)
        layers, channels = layers[length:], unit.norm.num_features
    return units


def _is_norm(layer: Any, channels: int) -> bool:
    usual = type(layer) is nn.BatchNorm2d and layer.momentum is not None and layer.track_running_stats
    return usual and layer.num_features == channels


def _pool(layers: Sequence[Any], channels: int) -> Unit | None:
    pool, *rest = layers
    if type(pool) is nn.MaxPool2d:
        kind = MAX_POOL
        usual = square_size(pool.dilation) == 1 and not pool.return_indices
    else:
        kind = AVERAGE_POOL
        usual = not pool.count_include_pad and pool.divisor_override is None
    kernel, stride, padding = map(square_size, (pool.kernel_size, pool.stride, pool.padding))
    if not usual or pool.ceil_mode or (kernel, stride, padding) not in ((3, 1, 1), (3, 2, 1)):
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
    """Return the unit for some of ReLU, a depthwise and a 1x1 convolution before a batch norm, or else None."""
    if len(layers) < 2:
        return None
    rectifies = type(layers[0]) is nn.ReLU
    *convs, norm = layers[1:] if rectifies else layers
    geometry = (1, 1, 0, 1)  # kernel, stride, padding, dilation
    taps = None
    if convs and channels > 1 and _is_conv(convs[0], channels, channels) and convs[0].out_channels == channels:
        conv = convs.pop(0)
        kernel, stride, padding, dilation = map(
            square_size, (conv.kernel_size, conv.stride, conv.padding, conv.dilation)
        )
        if (kernel, stride, dilation) not in DEPTHWISE_FORMS or 2 * padding != (kernel - 1) * dilation:
            return None
        geometry = (kernel, stride, padding, dilation)
        taps = conv.weight
    match convs:
        case [] if taps is not None:
            mixer, outputs = None, channels
        case [halve] if taps is None and type(halve) is Halve and _is_conv(halve.even, channels, 1):
            if any(map(has_hooks, halve.children())):
                return None
            geometry = (1, 2, 0, 1)
            mixer = (halve.even.weight, halve.odd.weight)
            outputs = halve.even.out_channels + halve.odd.out_channels
        case [conv] if _is_conv(conv, channels, 1) and (conv.kernel_size, conv.stride, conv.padding) == _POINTWISE:
            mixer, outputs = conv.weight, conv.out_channels
        case _:
            return None
    fits = _is_norm(norm, outputs) and (mixer is None or channels * outputs <= _LARGEST_MIXER)
    return Unit(SEPARABLE, *geometry, rectifies, taps, mixer, norm) if fits else None
