"""The default space: a stem, stages that each halve the picture, and a global max pool.

    stem.reduction   how many times smaller the stem makes each side (fixed within one space)
    stem.stride      the part of that done by striding; a max pool does the rest
    stem.width
    stageN.block     "plain" or "residual" 3x3 convolutions, or "inverted" bottlenecks
    stageN.width
    stageN.depth     the blocks after the stage's first, which changes the width
    stageN.kernel    of the depthwise convolutions, in an inverted stage
    stageN.pool      halve "before" or "after" the first convolution (from stage 2; inverted stages stride)
    head             "direct", or "wide" for a 1x1 convolution before the pool

Values are absolute, so an architecture alone defines its network.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.space import Architecture, BatchNorm2d, Conv2d, Cost, LayerChoice, Linear, Repeat, ValueChoice, extract
from netcarve.space.blocks import Block, convolution, with_folding
from netcarve.space.layers import Size
from netcarve.space.paths import Options, check

BLOCKS, POOLS, HEADS = ("plain", "residual", "inverted"), ("before", "after"), ("direct", "wide")
REDUCTIONS = (1, 2, 4, 8)
EXPANSION = 3
MAX_STAGES, MAX_WIDTH, MAX_DEPTH = 10, 1024, 8


class Residual(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def stages(labels: Mapping[str, Any]) -> list[str]:
    return [name for index in range(1, MAX_STAGES + 1) if f"{(name := f'stage{index}')}.width" in labels]


def strides(reduction: int) -> tuple[int, ...]:
    return (reduction // 2, reduction) if reduction > 1 else (1,)


def _stem_kernel(reduction: int) -> int:
    return max(3, reduction + 1)


def _pool() -> nn.Module:
    return nn.MaxPool2d(2, ceil_mode=True)


def _unit(conv: Conv2d, pool: nn.Module | None = None, activation: bool = True) -> nn.Sequential:
    layers = {"conv": conv, "pool": pool, "norm": BatchNorm2d(conv.out_channels), "act": activation and nn.SiLU()}
    return _chain(**layers)


def _chain(**layers: Any) -> nn.Sequential:
    return nn.Sequential(OrderedDict((name, x) for name, x in layers.items() if isinstance(x, nn.Module)))


def _inverted(inputs: Size, outputs: Size, kernel: Size, stride: int = 1) -> nn.Sequential:
    hidden = inputs * EXPANSION
    return _chain(
        expand=_unit(Conv2d(inputs, hidden, 1, bias=False)),
        depthwise=_unit(Conv2d(hidden, hidden, kernel, stride, groups=hidden, bias=False)),
        project=_unit(Conv2d(hidden, outputs, 1, bias=False), activation=False),
    )


def build(input_shape: Sequence[int], classes: int, options: Options) -> nn.Sequential:
    """The supernet that holds every architecture of `options`."""

    def value(label: str) -> ValueChoice:
        return ValueChoice(options[label], label)

    def pick(label: str, candidates: Mapping[Any, nn.Module]) -> LayerChoice:
        return LayerChoice({name: candidates[name] for name in options[label]}, label)

    def stage(name: str, inputs: ValueChoice, width: ValueChoice) -> nn.Module:
        halves, depth, kernel = f"{name}.pool" in options, value(f"{name}.depth"), value(f"{name}.kernel")
        before, after = (
            pick(f"{name}.pool", {p: _pool() if p == place else nn.Identity() for p in POOLS}) if halves else None
            for place in POOLS
        )
        # Plain and residual stages share their weights.
        entry = _unit(Conv2d(inputs, width, 3, bias=False), after)
        units = [_unit(Conv2d(width, width, 3, bias=False)) for _ in range(max(depth.values))]
        for unit in units:
            _start_near_identity(unit.get_parameter("conv.full.weight"))
        bottlenecks = [Residual(_inverted(width, width, kernel)) for _ in units]
        kinds = {
            "plain": _chain(pool=before, entry=entry, blocks=Repeat(units, depth)),
            "residual": _chain(pool=before, entry=entry, blocks=Repeat([*map(Residual, units)], depth)),
            "inverted": _chain(entry=_inverted(inputs, width, kernel, 1 + halves), blocks=Repeat(bottlenecks, depth)),
        }
        return pick(f"{name}.block", kinds)

    def classifier(inputs: Size, widen: nn.Module | None = None) -> nn.Module:
        linear = Linear(inputs, classes)
        linear.full.weight.data *= 0.5
        return _chain(widen=widen, pool=nn.AdaptiveMaxPool2d(1), flatten=nn.Flatten(), linear=linear)

    (reduction,), width = options["stem.reduction"], value("stem.width")
    conv = Conv2d(input_shape[0], width, _stem_kernel(reduction), value("stem.stride"), bias=False)
    pools = {stride: _pool() if stride < reduction else nn.Identity() for stride in strides(reduction)}
    parts: dict[str, nn.Module] = {"stem": _unit(conv, pick("stem.stride", pools))}
    for name in stages(options):
        parts[name] = stage(name, width, width := value(f"{name}.width"))
    wide = width * EXPANSION
    heads = {"direct": classifier(width), "wide": classifier(wide, _unit(Conv2d(width, wide, 1, bias=False)))}
    supernet = _chain(**parts, head=pick("head", heads))
    for label in options:  # every label is a choice, also one that no layer of this space reads
        if label == "stem.reduction" or label.endswith((".kernel", ".pool")):
            conv.add_module(label.replace(".", "_"), value(label))
    return supernet


def _start_near_identity(weight: Tensor) -> None:
    """A block that passes its channels on lets the next stage's weights serve every depth."""
    with torch.no_grad():
        weight += nn.init.dirac_(torch.empty_like(weight))


def network(architecture: Mapping[str, Any], input_shape: Sequence[int], classes: int) -> nn.Module:
    """One plain network, freshly initialised."""
    return extract(build(input_shape, classes, {label: (value,) for label, value in architecture.items()}))


def validate(architecture: Mapping[str, Any]) -> None:
    reduction, widths = architecture.get("stem.reduction"), range(1, MAX_WIDTH + 1)
    allowed: dict[str, Sequence[Any]] = {"stem.reduction": REDUCTIONS, "stem.width": widths, "head": HEADS}
    allowed["stem.stride"] = strides(int(reduction)) if reduction in REDUCTIONS else (1,)
    for index in range(1, max(1, len(stages(architecture))) + 1):
        own = {"block": BLOCKS, "width": widths, "depth": range(MAX_DEPTH + 1), "kernel": (3, 5, 7), "pool": POOLS}
        allowed |= {f"stage{index}.{key}": values for key, values in own.items() if index > 1 or key != "pool"}
    check(allowed, architecture)
    if odd := [label for label, value in architecture.items() if type(value) not in (int, str)]:
        raise InputError(f"In the architecture, {odd[0]!r} is {architecture[odd[0]]!r}. Write a whole number.")


def canonical(architecture: Mapping[str, Any]) -> Architecture:
    """One spelling for architectures that differ only in choices that their network never reads."""
    values = dict(architecture)
    for name in stages(values):
        if values[f"{name}.block"] != "inverted":
            values[f"{name}.kernel"] = 3
            if values[f"{name}.depth"] == 0:
                values[f"{name}.block"] = "plain"
        elif f"{name}.pool" in values:
            values[f"{name}.pool"] = "before"
    return Architecture(values)


class Layer(NamedTuple):
    """A layer with weights. Height and width are its output's, before any pool."""

    kind: str  # "stem", "dense", "pointwise", "depthwise" or "linear"
    inputs: int  # per group
    outputs: int
    kernel: int
    height: int
    width: int

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs * self.kernel**2

    @property
    def macs(self) -> int:
        return self.weights * self.height * self.width


def shrunk(size: Sequence[int], factor: int) -> tuple[int, int]:
    return -(-size[0] // factor), -(-size[1] // factor)


def layout(architecture: Mapping[str, Any], input_shape: Sequence[int], classes: int) -> list[Layer]:
    """An architecture's layers by arithmetic alone, a thousand times quicker than building it."""

    def inverted(inputs: int, outputs: int, kernel: int, size: tuple[int, int], to: tuple[int, int]) -> list[Layer]:
        hidden = inputs * EXPANSION
        return [
            Layer("pointwise", inputs, hidden, 1, *size),
            Layer("depthwise", 1, hidden, kernel, *to),
            Layer("pointwise", hidden, outputs, 1, *to),
        ]

    reduction, channels = architecture["stem.reduction"], architecture["stem.width"]
    strided = shrunk(input_shape[1:], architecture["stem.stride"])
    layers = [Layer("stem", input_shape[0], channels, _stem_kernel(reduction), *strided)]
    size = shrunk(input_shape[1:], reduction)
    for name in stages(architecture):
        width, depth = architecture[f"{name}.width"], architecture[f"{name}.depth"]
        pool = architecture.get(f"{name}.pool")
        to = shrunk(size, 2) if pool else size
        if architecture[f"{name}.block"] == "inverted":
            kernel = architecture[f"{name}.kernel"]
            layers += inverted(channels, width, kernel, size, to) + depth * inverted(width, width, kernel, to, to)
        else:
            layers.append(Layer("dense", channels, width, 3, *(size if pool == "after" else to)))
            layers += depth * [Layer("dense", width, width, 3, *to)]
        channels, size = width, to
    if architecture["head"] == "wide":
        layers.append(Layer("pointwise", channels, channels := channels * EXPANSION, 1, *size))
    return [*layers, Layer("linear", channels, classes, 1, 1, 1)]


def blocks(architecture: Mapping[str, Any], input_shape: Sequence[int], classes: int) -> list[Block]:
    """By arithmetic alone."""
    made, reduction = [Block("input", *input_shape)], architecture["stem.reduction"]

    def then(kind: str, shrinking: int = 1, reads: int = 1) -> None:
        made.append(Block(kind, made[-1].channels, *shrunk(made[-1][2:4], shrinking), reads))

    def unit(outputs: int, kernel: int, stride: int = 1, pool: bool = False, depthwise: bool = False) -> None:
        size, inputs = shrunk(made[-1][2:4], stride), 0 if depthwise else made[-1].channels
        made.append(convolution(inputs, outputs, kernel, size, stride))
        if pool:
            then("max_pool", 2, 4)
        then("norm")
        then("curve")

    def inverted(outputs: int, kernel: int, stride: int = 1) -> None:
        unit(hidden := made[-1].channels * EXPANSION, 1)
        unit(hidden, kernel, stride, depthwise=True)
        unit(outputs, 1)
        made.pop()

    stride = architecture["stem.stride"]
    unit(architecture["stem.width"], _stem_kernel(reduction), stride, stride < reduction)
    for name in stages(architecture):
        block, width, depth, kernel = (architecture[f"{name}.{key}"] for key in ("block", "width", "depth", "kernel"))
        pool = architecture.get(f"{name}.pool")
        if block != "inverted" and pool == "before":
            then("max_pool", 2, 4)
        inverted(width, kernel, 1 + bool(pool)) if block == "inverted" else unit(width, 3, pool=pool == "after")
        for _ in range(depth):
            inverted(width, kernel) if block == "inverted" else unit(width, 3)
            if block != "plain":
                then("sum")
    if architecture["head"] == "wide":
        unit(made[-1].channels * EXPANSION, 1)
    _, channels, height, width, *_ = made[-1]
    head = [Block("max_pool", channels, 1, 1, height * width), Block("product", classes, 1, 1, channels)]
    return with_folding([*made, *head, Block("output", classes, 1, 1)])


def total_cost(layers: Sequence[Layer]) -> Cost:
    """A batch norm adds two parameters to each channel, and the classifier a bias to each class."""
    params = sum(layer.weights + 2 * layer.outputs for layer in layers) - layers[-1].outputs
    return Cost(params, sum(layer.macs for layer in layers))


def activations(layers: Sequence[Layer]) -> int:
    """The values that one picture leaves in memory for the backward pass, in proportion."""
    return (
        sum(layer.outputs * layer.height * layer.width for layer in layers[1:])
        + layers[1].inputs * layers[1].height * layers[1].width
    )


def describe(architecture: Mapping[str, Any]) -> list[tuple[str, str]]:
    """A line for each part of the network."""
    stride, reduction = architecture["stem.stride"], architecture["stem.reduction"]
    kernel, pooled = _stem_kernel(reduction), ", max pool" * (stride < reduction)
    lines = [("stem", f"{kernel}x{kernel}, {architecture['stem.width']} channels, stride {stride}{pooled}")]
    for name in stages(architecture):
        block, pool = architecture[f"{name}.block"], architecture.get(f"{name}.pool")
        kernel = architecture[f"{name}.kernel"] if block == "inverted" else 3
        halving = "stride 2" if block == "inverted" else f"max pool {pool} the first"
        count, width = architecture[f"{name}.depth"] + 1, architecture[f"{name}.width"]
        text = f"{count} x {block} {kernel}x{kernel}, {width} channels"
        lines.append((name, f"{text}, {halving}" if pool else text))
    return [*lines, ("head", "1x1 convolution, " * (architecture["head"] == "wide") + "global max pool, linear")]
