"""Runs the layers of an ordinary model through the kernels, with no change to its structure.

A layer that uses only part of its tensors, as a supernet's do, takes part through a `live()` method
that returns a plain `torch.nn` layer over views of that part. A container that stands for a list of
layers takes part through `live_layers()`.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from netcarve.kernels.convolution import conv2d, is_unsafe, safe_forward
from netcarve.kernels.layout import padded_average_pool
from netcarve.kernels.library import is_cpu_float32, suits
from netcarve.kernels.native_mixture import Chain, native_mixture
from netcarve.kernels.norm import batch_norm
from netcarve.kernels.pool import max_pool
from netcarve.kernels.units import SEPARABLE, chains_of, has_hooks, square_size
from netcarve.kernels.views import lenient_views, strict_views
from netcarve.patching import patch_forward

_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu", nn.ReLU6: "relu6"}
_KNOWN = (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.AdaptiveMaxPool2d)


@contextmanager
def accelerated(model: nn.Module) -> Iterator[None]:
    """Within this block, every `nn.Sequential` in `model` runs on the kernels where they apply."""
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        yield  # its replicas would call the original's layers
        return
    forwards: dict[nn.Module, Any] = {}
    for module in model.modules():
        if type(module) is nn.Sequential:
            forwards[module] = functools.partial(_run_sequential, module)
        elif type(module) is nn.Conv2d and is_unsafe(module):
            forwards[module] = functools.partial(safe_forward, module)
        elif type(module) is nn.AvgPool2d and square_size(module.padding) != 0:
            forwards[module] = functools.partial(padded_average_pool, module.forward)
    with patch_forward(forwards), lenient_views(model):
        yield


def _run_sequential(sequence: Any, x: Any) -> Any:
    if not (isinstance(x, Tensor) and suits(x)):
        return nn.Sequential.forward(sequence, x)
    with strict_views():
        fused = _run_as_units(list(sequence._modules.values()), x)
    if fused is not None:
        return fused
    layers = list(_flatten(sequence))[::-1]
    while layers:
        layer = layers.pop()
        recognised = (type(layer) in _KNOWN or hasattr(layer, "live")) and not has_hooks(layer)
        if not (recognised and isinstance(x, Tensor) and x.ndim == 4):
            x = layer(x)
            continue
        following = layers[-1] if layers and not has_hooks(layers[-1]) else None
        with strict_views():
            x, took_following = _run_layer(layer.live() if hasattr(layer, "live") else layer, following, x)
        if took_following:
            layers.pop()
    return x


def _run_as_units(layers: list[Any], x: Tensor) -> Tensor | None:
    """Run a row of layers that is all units, but perhaps for a last ReLU. Return None for any other row."""
    if len(x) < 2:  # batch norm might refuse a single picture
        return None
    ends_in_relu = len(layers) > 1 and type(layers[-1]) is nn.ReLU and not has_hooks(layers[-1])
    chains = chains_of(layers[:-1] if ends_in_relu else layers, x.shape[1])
    if not chains:
        return None
    parameters = (p for layer in layers for p in layer._parameters.values() if p is not None)
    if not all(is_cpu_float32(p) and p.is_contiguous() for p in parameters):
        return None
    last = chains[-1][-1]
    fuse_relu = ends_in_relu and last.kind == SEPARABLE and not isinstance(last.mixer, tuple)
    for units in chains:
        y = native_mixture([Chain(x, units, 0)], None, 0.0, fuse_relu and units is chains[-1])
        if y is None:
            return None
        x = y
    return x.relu_() if ends_in_relu and not fuse_relu else x


def _flatten(layers: Iterable[Any]) -> Iterator[Any]:
    for layer in layers:
        inner = layer.live_layers() if hasattr(layer, "live_layers") and not has_hooks(layer) else None
        if inner is not None:
            yield from _flatten(inner)
        elif type(layer) is not nn.Identity or has_hooks(layer):
            yield layer


def _run_layer(layer: Any, following: Any, x: Tensor) -> tuple[Tensor, bool]:
    """Run one layer, and say whether the following one ran with it."""
    if type(layer) is nn.Conv2d and layer.bias is None and layer.padding_mode == "zeros":
        geometry = [square_size(pair) for pair in (layer.stride, layer.padding, layer.dilation)]
        if min(geometry) >= 0:
            stride, padding, dilation = geometry
            window = _window(following)
            return conv2d(x, layer.weight, stride, padding, dilation, layer.groups, window), window > 1
    elif type(layer) is nn.BatchNorm2d and layer.momentum is not None and layer.track_running_stats:
        return _normalise(layer, x, _ACTIVATIONS.get(type(following), "identity"))
    elif type(layer) is nn.MaxPool2d:
        window = _window(layer)
        if window > 1:
            return max_pool(x, (window, window)), False
    elif type(layer) is nn.AdaptiveMaxPool2d and square_size(layer.output_size) == 1 and not layer.return_indices:
        return max_pool(x, (x.shape[2], x.shape[3])), False
    return safe_forward(layer, x) if is_unsafe(layer) and type(layer) is nn.Conv2d else layer(x), False


def _normalise(norm: Any, x: Tensor, activation: str) -> tuple[Tensor, bool]:
    if norm.training:
        norm.num_batches_tracked.add_(1)
    tensors = (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    return batch_norm(x, *tensors, norm.training, norm.momentum, norm.eps, activation), activation != "identity"


def _window(layer: Any) -> int:
    """Return the window of a max pool that the kernels can run, or else 1."""
    if type(layer) is not nn.MaxPool2d or not layer.ceil_mode or layer.return_indices:
        return 1
    size = square_size(layer.kernel_size)
    tiles = (square_size(layer.stride), square_size(layer.padding), square_size(layer.dilation)) == (size, 0, 1)
    return max(size, 1) if tiles else 1
