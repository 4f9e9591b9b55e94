"""Cross-layer equalisation (Nagel et al., 2019), with factors from the activations as in SmoothQuant.

All channels of a feature map share one int8 scale, so one large channel leaves the others only a few integer levels.
Dividing a channel by a factor where it is written, and multiplying by the same where it is read, changes no score in
floats.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from netcarve.export.litert import simulation
from netcarve.export.litert.operations import CONVOLUTIONS, POOLS, Model, Operation, Value, constant, grouped

# Operations that commute with a positive factor on each channel.
_CARRIERS = ("ADD", "RELU", "PAD", "RESHAPE", "MEAN", *POOLS)
# 0 changes nothing. 1 makes all channels equally large, but moves the whole imbalance into the next layer's weights.
_EXPONENT = 0.5
# A channel counts as at least this share of the median, so a nearly silent one is not amplified until it clips.
_LEAST_SIZE = 0.25


class _Link(NamedTuple):
    """The layers that write some channels, and those that read them. Only carriers lie between the two."""

    values: list[Value]
    writers: list[Operation]
    readers: list[Operation]


@torch.no_grad()
def equalised(model: Model, batches: Sequence[Tensor]) -> Model:
    """Return a model with the same scores, whose channels are more alike in size on these pictures."""
    model = Model(model.input, [replace(operation) for operation in model.operations])
    links = list(_links(model))
    if not links:
        return model
    sizes = _channel_sizes(model, batches, {value for link in links for value in link.values})
    for link in links:
        size = torch.stack([sizes[value] for value in link.values]).amax(0)
        if size.isfinite().all() and size.median() > 0:
            _divide(link, (size / size.median()).clamp(min=_LEAST_SIZE) ** _EXPONENT)
    return model


def _carries(operation: Operation) -> bool:
    """Return whether a factor on a channel of the inputs comes out as the same factor on that channel."""
    if operation.kind not in _CARRIERS or operation.activation == "RELU6":
        return False
    if operation.kind == "PAD" and operation.options["fill"] not in (0, torch.finfo().min):
        return False
    return all(x.constant is None and x.shape[-1:] == operation.output.shape[-1:] for x in operation.inputs)


def _can_write(operation: Operation) -> bool:
    return operation.kind in CONVOLUTIONS and operation.activation != "RELU6"


def _channel_axis(reader: Operation) -> int:
    """Return the axis of a layer's weights along which its input's channels lie."""
    return 0 if reader.kind == "DEPTHWISE_CONV_2D" else 1


def _can_read(operation: Operation) -> bool:
    if operation.kind not in (*CONVOLUTIONS, "FULLY_CONNECTED"):
        return False
    x, weight, _ = operation.inputs
    # This is false for a grouped convolution, and for a depthwise one with a channel multiplier.
    return weight.shape[_channel_axis(operation)] == x.shape[-1]


def _links(model: Model) -> Iterator[_Link]:
    """Group the tensors that must share factors, as both sides of a sum do. Yield those whose layers absorb them."""
    outputs = [operation.output for operation in model.operations]
    joined = grouped([model.input, *outputs], filter(_carries, model.operations))
    layers = [operation for operation in model.operations if not _carries(operation)]
    groups = [values for value, values in joined.items() if value is values[0]]
    for values in groups:
        writers = [layer for layer in layers if layer.output in values]
        readers = [layer for layer in layers if any(x in values for x in layer.inputs)]
        is_inner = model.input not in values and model.output not in values
        if is_inner and all(map(_can_write, writers)) and all(map(_can_read, readers)):
            yield _Link(values, writers, readers)


def _channel_sizes(model: Model, batches: Sequence[Tensor], values: set[Value]) -> dict[Value, Tensor]:
    """Return the largest magnitude in each channel of these values."""
    sizes = {value: torch.zeros(value.shape[-1]) for value in values}

    def observe(operation: Operation, y: Tensor) -> Tensor:
        if operation.output in sizes and operation.kind != "PAD":  # a max pool's pad is the lowest float
            sizes[operation.output] = sizes[operation.output].maximum(y.abs().flatten(0, -2).amax(0))
        return y

    for batch in batches:
        simulation.run(model, batch, after=observe)
    return sizes


def _divide(link: _Link, factors: Tensor) -> None:
    for writer in link.writers:
        x, weight, bias = writer.inputs
        writer.inputs = [x, _scaled(weight, 1 / factors, axis=0), _scaled(bias, 1 / factors, axis=0)]
    for reader in link.readers:
        x, weight, bias = reader.inputs
        reader.inputs = [x, _scaled(weight, factors, _channel_axis(reader)), bias]


def _scaled(value: Value, factors: Tensor, axis: int) -> Value:
    assert value.constant is not None
    return constant((value.constant.movedim(axis, -1) * factors).movedim(-1, axis))
