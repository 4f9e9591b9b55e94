"""A network as a list of LiteRT's built-in operations, for one picture."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
WITH_WEIGHTS = (*CONVOLUTIONS, "FULLY_CONNECTED")  # their inputs are the data, the weights and the bias
POOLS = ("MAX_POOL_2D", "AVERAGE_POOL_2D")
# No operation of LiteRT's, so folding leaves none. It multiplies the last axis by "scale", and adds "shift" if given.
AFFINE = "AFFINE"


@dataclass(eq=False)
class Value:
    """A tensor. Feature maps are 1 x H x W x C, and a convolution's weights keep PyTorch's layout."""

    shape: tuple[int, ...]
    constant: Tensor | None = None


def constant(tensor: Tensor) -> Value:
    return Value(tuple(tensor.shape), tensor.detach().float().contiguous().clone())


@dataclass(eq=False)
class Operation:
    """One step.

    Attributes:
        kind: The name of a built-in operation, such as CONV_2D.
        options: A convolution or a pool has a "kernel", a "stride", and "pads" as (before, after) for each side.
        layer: Where in the network it comes from, for messages.
        activation: RELU or RELU6, if one has been fused into it.
    """

    kind: str
    inputs: list[Value]
    output: Value
    options: dict[str, Any] = field(default_factory=dict)
    layer: str = ""
    activation: str | None = None


@dataclass
class Model:
    """The operations in their order. The last one gives the scores."""

    input: Value
    operations: list[Operation]

    @property
    def output(self) -> Value:
        return self.operations[-1].output

    def count_readers(self) -> Counter[Value]:
        return Counter(value for operation in self.operations for value in operation.inputs)


def grouped(values: Iterable[Value], joins: Iterable[Operation]) -> dict[Value, list[Value]]:
    """Return each value's group. Every operation of `joins` puts its inputs and its output into one."""
    groups = {value: [value] for value in values}
    for operation in joins:
        joined = list(dict.fromkeys(x for value in (*operation.inputs, operation.output) for x in groups[value]))
        groups |= dict.fromkeys(joined, joined)
    return groups


def same_pads(operation: Operation) -> tuple[tuple[int, int], ...]:
    """Return the pads that LiteRT's SAME padding stands for. An odd one goes to the end, unlike in PyTorch."""
    options = operation.options
    sides = zip(operation.inputs[0].shape[1:3], options["kernel"], options["stride"], options.get("dilation", (1, 1)))
    pads = []
    for size, kernel, stride, dilation in sides:
        outputs = -(-size // stride)
        total = max(0, (outputs - 1) * stride + (kernel - 1) * dilation + 1 - size)
        pads.append((total // 2, total - total // 2))
    return tuple(pads)
