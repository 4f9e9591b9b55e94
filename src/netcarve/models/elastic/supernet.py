"""Builds the default space's supernet, and its networks."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.models.elastic.labels import EXPANSION, POOLS, is_micro, stages, stem_kernel, strides
from netcarve.space import BatchNorm2d, Conv2d, LayerChoice, Linear, Repeat, ValueChoice, extract
from netcarve.space.layers import Size
from netcarve.space.paths import Options


class Residual(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def build(input_shape: Sequence[int], classes: int, options: Options) -> nn.Sequential:
    """Build the supernet that holds every architecture of `options`, which lists the values of each label."""
    (reduction,) = options["stem.reduction"]
    width = _value_choice(options, "stem.width")
    conv = Conv2d(input_shape[0], width, stem_kernel(reduction), _value_choice(options, "stem.stride"), bias=False)
    pools = {stride: _pool_if(stride < reduction) for stride in strides(reduction)}
    parts: dict[str, nn.Module] = {"stem": _unit(conv, _layer_choice(options, "stem.stride", pools))}
    for name in stages(options):
        inputs = width
        width = _value_choice(options, f"{name}.width")
        parts[name] = _stage(options, name, inputs, width)
    wide = width * EXPANSION
    heads = {"direct": _head(width, classes), "wide": _head(wide, classes, _unit(Conv2d(width, wide, 1, bias=False)))}
    for label in options:  # every label is a choice, also one that no layer of this space reads
        if label in ("stem.reduction", "style") or label.endswith((".kernel", ".pool")):
            conv.add_module(label.replace(".", "_"), _value_choice(options, label))
    supernet = _chain(**parts, head=_layer_choice(options, "head", heads))
    if is_micro(options):
        _restyle_for_micro(supernet)
    return supernet


def _restyle_for_micro(supernet: nn.Module) -> None:
    for chain in list(supernet.modules()):
        layers = dict(chain.named_children())
        if "act" in layers:
            chain.act = nn.ReLU()
        if "norm" in layers and "pool" in layers:
            del chain.pool
            chain.add_module("pool", layers["pool"])  # as the last
        if isinstance(layers.get("pool"), nn.AdaptiveMaxPool2d):
            chain.pool = nn.AdaptiveAvgPool2d(1)


def network(architecture: Mapping[str, Any], input_shape: Sequence[int], classes: int) -> nn.Module:
    """Build one plain network, freshly initialised."""
    return extract(build(input_shape, classes, {label: (value,) for label, value in architecture.items()}))


def _value_choice(options: Options, label: str) -> ValueChoice:
    return ValueChoice(options[label], label)


def _layer_choice(options: Options, label: str, candidates: Mapping[Any, nn.Module]) -> LayerChoice:
    return LayerChoice({value: candidates[value] for value in options[label]}, label)


def _pool_if(halves: bool) -> nn.Module:
    return nn.MaxPool2d(2, ceil_mode=True) if halves else nn.Identity()


def _chain(**layers: nn.Module | None) -> nn.Sequential:
    return nn.Sequential(OrderedDict((name, layer) for name, layer in layers.items() if layer is not None))


def _unit(conv: Conv2d, pool: nn.Module | None = None, activation: bool = True) -> nn.Sequential:
    return _chain(conv=conv, pool=pool, norm=BatchNorm2d(conv.out_channels), act=nn.SiLU() if activation else None)


def _inverted(inputs: Size, outputs: Size, kernel: Size, stride: int = 1) -> nn.Sequential:
    hidden = inputs * EXPANSION
    return _chain(
        expand=_unit(Conv2d(inputs, hidden, 1, bias=False)),
        depthwise=_unit(Conv2d(hidden, hidden, kernel, stride, groups=hidden, bias=False)),
        project=_unit(Conv2d(hidden, outputs, 1, bias=False), activation=False),
    )


def _stage(options: Options, name: str, inputs: ValueChoice, width: ValueChoice) -> nn.Module:
    depth = _value_choice(options, f"{name}.depth")
    kernel = _value_choice(options, f"{name}.kernel")
    before = after = None
    stride = 1
    if f"{name}.pool" in options:
        before = _layer_choice(options, f"{name}.pool", {place: _pool_if(place == "before") for place in POOLS})
        after = _layer_choice(options, f"{name}.pool", {place: _pool_if(place == "after") for place in POOLS})
        stride = 2
    # Plain and residual stages share their weights.
    entry = _unit(Conv2d(inputs, width, 3, bias=False), after)
    units = [_unit(Conv2d(width, width, 3, bias=False)) for _ in range(max(depth.values))]
    with torch.no_grad():
        for unit in units:  # a block that passes its channels on lets the next stage's weights serve every depth
            weight = unit.get_parameter("conv.full.weight")
            weight.add_(nn.init.dirac_(torch.empty_like(weight)))
    bottlenecks = [Residual(_inverted(width, width, kernel)) for _ in units]
    candidates = {
        "plain": _chain(pool=before, entry=entry, blocks=Repeat(units, depth)),
        "residual": _chain(pool=before, entry=entry, blocks=Repeat([Residual(unit) for unit in units], depth)),
        "inverted": _chain(entry=_inverted(inputs, width, kernel, stride), blocks=Repeat(bottlenecks, depth)),
    }
    return _layer_choice(options, f"{name}.block", candidates)


def _head(inputs: Size, classes: int, widen: nn.Module | None = None) -> nn.Module:
    linear = Linear(inputs, classes)
    linear.full.weight.data *= 0.5
    return _chain(widen=widen, pool=nn.AdaptiveMaxPool2d(1), flatten=nn.Flatten(), linear=linear)
