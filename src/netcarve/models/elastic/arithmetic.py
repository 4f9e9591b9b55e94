"""An architecture's layers and cost by arithmetic alone, a thousand times quicker than building it."""

from collections.abc import Sequence
from typing import NamedTuple

from netcarve.models.elastic.labels import EXPANSION, is_micro, stages, stem_kernel
from netcarve.models.space import Values
from netcarve.space import Cost
from netcarve.space.blocks import Block, convolution, with_folding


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
    """Divide a height and a width by a stride, rounding up."""
    return -(-size[0] // factor), -(-size[1] // factor)


def layout(architecture: Values, input_shape: Sequence[int], classes: int) -> list[Layer]:
    """Return the layers that have weights."""
    reduction, channels = architecture["stem.reduction"], architecture["stem.width"]
    strided = shrunk(input_shape[1:], architecture["stem.stride"])
    layers = [Layer("stem", input_shape[0], channels, stem_kernel(reduction), *strided)]
    size = shrunk(input_shape[1:], reduction)
    for name in stages(architecture):
        width, depth = architecture[f"{name}.width"], architecture[f"{name}.depth"]
        pool = architecture.get(f"{name}.pool")
        out_size = shrunk(size, 2) if pool else size
        if architecture[f"{name}.block"] == "inverted":
            kernel = architecture[f"{name}.kernel"]
            layers += _inverted_layers(channels, width, kernel, size, out_size)
            layers += depth * _inverted_layers(width, width, kernel, out_size, out_size)
        else:
            entry_size = size if pool == "after" else out_size
            layers.append(Layer("dense", channels, width, 3, *entry_size))
            layers += depth * [Layer("dense", width, width, 3, *out_size)]
        channels, size = width, out_size
    if architecture["head"] == "wide":
        layers.append(Layer("pointwise", channels, channels * EXPANSION, 1, *size))
    return [*layers, Layer("linear", layers[-1].outputs, classes, 1, 1, 1)]


def _inverted_layers(
    inputs: int, outputs: int, kernel: int, size: tuple[int, int], out_size: tuple[int, int]
) -> list[Layer]:
    hidden = inputs * EXPANSION
    return [
        Layer("pointwise", inputs, hidden, 1, *size),
        Layer("depthwise", 1, hidden, kernel, *out_size),
        Layer("pointwise", hidden, outputs, 1, *out_size),
    ]


def cost(architecture: Values, input_shape: Sequence[int], classes: int) -> Cost:
    layers = layout(architecture, input_shape, classes)
    # A batch norm adds two parameters to each channel, and the classifier one bias to each class.
    params = sum(layer.weights + 2 * layer.outputs for layer in layers) - classes
    return Cost(params, sum(layer.macs for layer in layers))


def activations(layers: Sequence[Layer]) -> int:
    """Return the values that one picture leaves in memory for the backward pass, in proportion."""
    after_stem = layers[1].inputs * layers[1].height * layers[1].width
    return after_stem + sum(layer.outputs * layer.height * layer.width for layer in layers[1:])


class _BlockList(list[Block]):
    """A network's operations. Each method adds some that read the output of the last."""

    is_micro = False

    def add(self, kind: str, stride: int = 1, reads: int = 1) -> None:
        last = self[-1]
        self.append(Block(kind, last.channels, *shrunk((last.height, last.width), stride), reads))

    def add_pool(self) -> None:
        self.add("max_pool", stride=2, reads=4)

    def add_unit(self, outputs: int, kernel: int, stride: int = 1, pool: bool = False, depthwise: bool = False) -> None:
        last = self[-1]
        inputs = 0 if depthwise else last.channels
        self.append(convolution(inputs, outputs, kernel, shrunk((last.height, last.width), stride), stride))
        if pool and not self.is_micro:
            self.add_pool()
        self.add("norm")
        self.add("relu" if self.is_micro else "curve")
        if pool and self.is_micro:
            self.add_pool()

    def add_inverted(self, outputs: int, kernel: int, stride: int = 1) -> None:
        hidden = self[-1].channels * EXPANSION
        self.add_unit(hidden, 1)
        self.add_unit(hidden, kernel, stride, depthwise=True)
        self.add_unit(outputs, 1)
        self.pop()  # the projection has no activation

    def add_stage(self, block: str, width: int, depth: int, kernel: int, pool: str | None) -> None:
        if block == "inverted":
            self.add_inverted(width, kernel, 2 if pool else 1)
        else:
            if pool == "before":
                self.add_pool()
            self.add_unit(width, 3, pool=pool == "after")
        for _ in range(depth):
            if block == "inverted":
                self.add_inverted(width, kernel)
            else:
                self.add_unit(width, 3)
            if block != "plain":
                self.add("sum")


def blocks(architecture: Values, input_shape: Sequence[int], classes: int) -> list[Block]:
    """Return the operations that tracing the network would find."""
    stride, reduction = architecture["stem.stride"], architecture["stem.reduction"]
    body = _BlockList([Block("input", *input_shape)])
    body.is_micro = is_micro(architecture)
    body.add_unit(architecture["stem.width"], stem_kernel(reduction), stride, pool=stride < reduction)
    for name in stages(architecture):
        block, width, depth, kernel = (architecture[f"{name}.{key}"] for key in ("block", "width", "depth", "kernel"))
        body.add_stage(block, width, depth, kernel, architecture.get(f"{name}.pool"))
    if architecture["head"] == "wide":
        body.add_unit(body[-1].channels * EXPANSION, 1)
    last = body[-1]
    pool = Block("average_pool" if body.is_micro else "max_pool", last.channels, 1, 1, last.height * last.width)
    return with_folding([*body, pool, Block("product", classes, 1, 1, last.channels), Block("output", classes, 1, 1)])
