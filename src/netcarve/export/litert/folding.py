"""Rewrites a traced model into the few operations that runtimes are fast at."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.export.litert.operations import (
    AFFINE,
    CONVOLUTIONS,
    POOLS,
    WITH_WEIGHTS,
    Model,
    Operation,
    Value,
    constant,
    same_pads,
)

_FUSES_ACTIVATIONS = (*WITH_WEIGHTS, "ADD", "SUB", "MUL")
_NO_PADS = ((0, 0), (0, 0))
_ONE_PIXEL = {"kernel": (1, 1), "stride": (1, 1), "dilation": (1, 1), "pads": _NO_PADS}


def fold(model: Model, for_micro: bool) -> Model:
    """Return the model in built-in operations alone. `for_micro`, it saves RAM and keeps to optimised kernels."""
    for merge in (_affine_into_earlier, _pad_into_convolution, _reshape_into_later):
        model = _merged(model, merge)
    model = _replaced(model, _built_in_affine)
    model = _merged(model, _activation_into_earlier)
    if for_micro:
        peak = max(math.prod(step.inputs[0].shape) + math.prod(step.output.shape) for step in model.operations)
        model = _replaced(model, lambda operation: iter([_widened(_mean_as_pool(operation), peak)]))
    return _replaced(model, _with_built_in_padding)


def _merged(model: Model, merge: Callable[[Operation, Operation], Operation | None]) -> Model:
    """Replace each operation and its only reader by what `merge` makes of the two, if anything."""
    readers = model.count_readers()
    by_output: dict[Value, Operation] = {}
    for operation in model.operations:
        source = operation.inputs[0]
        earlier = by_output.get(source) if readers[source] == 1 else None
        both = merge(earlier, operation) if earlier and not earlier.activation else None
        if both:
            del by_output[source]
        by_output[operation.output] = both or operation
    return Model(model.input, list(by_output.values()))


def _replaced(model: Model, rewrite: Callable[[Operation], Iterator[Operation]]) -> Model:
    return Model(model.input, [new for operation in model.operations for new in rewrite(operation)])


def _tensor(value: Value) -> Tensor:
    assert value.constant is not None
    return value.constant


def _affine_into_earlier(earlier: Operation, later: Operation) -> Operation | None:
    if later.kind != AFFINE:
        return None
    scale, shift = later.options["scale"], later.options.get("shift", 0)
    if earlier.kind == AFFINE:
        options = {"scale": earlier.options["scale"] * scale}
        if "shift" in earlier.options | later.options:
            options["shift"] = earlier.options.get("shift", 0) * scale + shift
        return replace(earlier, output=later.output, options=options)
    if earlier.kind not in WITH_WEIGHTS:
        return None
    x, weight, bias = earlier.inputs
    scaled = _tensor(weight) * scale.reshape(-1, *[1] * (len(weight.shape) - 1))
    return replace(earlier, inputs=[x, constant(scaled), constant(_tensor(bias) * scale + shift)], output=later.output)


def _pad_into_convolution(earlier: Operation, later: Operation) -> Operation | None:
    if earlier.kind != "PAD" or earlier.options["fill"] != 0 or later.kind not in CONVOLUTIONS:
        return None
    batch, *sides, channels = earlier.options["pads"]
    if any(batch + channels):
        return None
    pads = tuple((one[0] + other[0], one[1] + other[1]) for one, other in zip(sides, later.options["pads"]))
    return replace(later, inputs=[earlier.inputs[0], *later.inputs[1:]], options=later.options | {"pads": pads})


def _reshape_into_later(earlier: Operation, later: Operation) -> Operation | None:
    return replace(later, inputs=earlier.inputs) if earlier.kind == later.kind == "RESHAPE" else None


def _activation_into_earlier(earlier: Operation, later: Operation) -> Operation | None:
    if later.kind in ("RELU", "RELU6") and earlier.kind in _FUSES_ACTIVATIONS:
        return replace(earlier, output=later.output, activation=later.kind)
    return None


def _built_in_affine(operation: Operation) -> Iterator[Operation]:
    """On a feature map it is a depthwise convolution, which is one pass and has a scale for each channel in int8."""
    if operation.kind != AFFINE:
        yield operation
        return
    x, output = operation.inputs[0], operation.output
    scale, shift = operation.options["scale"], operation.options.get("shift")
    if shift is None:
        yield replace(operation, kind="MUL", inputs=[x, constant(scale)], options={})
    elif len(output.shape) == 4:
        channels = output.shape[-1]
        weights = [constant(scale.expand(channels).reshape(-1, 1, 1, 1)), constant(shift.expand(channels))]
        yield replace(operation, kind="DEPTHWISE_CONV_2D", inputs=[x, *weights], options=_ONE_PIXEL)
    else:
        scaled = Value(output.shape)
        yield replace(operation, kind="MUL", inputs=[x, constant(scale)], output=scaled, options={})
        yield replace(operation, kind="ADD", inputs=[scaled, constant(shift)], options={})


def _mean_as_pool(operation: Operation) -> Operation:
    shape = operation.inputs[0].shape
    if operation.kind != "MEAN" or len(shape) != 4 or operation.options["axes"] != [1, 2]:
        return operation
    options = {"kernel": shape[1:3], "stride": shape[1:3], "pads": _NO_PADS}
    return replace(operation, kind="AVERAGE_POOL_2D", options=options)


def _widened(operation: Operation, peak: int) -> Operation:
    """Give a strided filter a further row and column of zeros, if a padded copy of its input would raise the `peak`.

    LiteRT's own padding then puts as much before the map as PyTorch's does.
    """
    if operation.kind not in CONVOLUTIONS or 2 * math.prod(operation.inputs[0].shape) <= peak:
        return operation
    pads = operation.options["pads"]
    if pads in (_NO_PADS, same_pads(operation)) or operation.options["dilation"] != (1, 1):
        return operation
    rows, columns = (int(own != same) for own, same in zip(pads, same_pads(operation)))
    x, weight, bias = operation.inputs
    weight = constant(F.pad(_tensor(weight), (0, columns, 0, rows)))
    (top, bottom), (left, right) = pads
    options = {"kernel": weight.shape[2:], "pads": ((top, bottom + rows), (left, right + columns))}
    wider = replace(operation, inputs=[x, weight, bias], options=operation.options | options)
    return wider if same_pads(wider) == options["pads"] else operation


def _with_built_in_padding(operation: Operation) -> Iterator[Operation]:
    """Leave a window with no pads or with LiteRT's own. Any others become an operation before it."""
    if operation.kind not in (*CONVOLUTIONS, *POOLS):
        yield operation
        return
    options = operation.options
    pads = options["pads"]
    is_built_in = pads in (_NO_PADS, same_pads(operation))
    if not is_built_in:
        x, *weights = operation.inputs
        sides = [size + sum(amounts) for size, amounts in zip(x.shape[1:3], pads)]
        padded = Value((x.shape[0], *sides, x.shape[3]))
        fill = torch.finfo().min if operation.kind == "MAX_POOL_2D" else 0
        yield Operation("PAD", [x], padded, {"pads": [(0, 0), *pads, (0, 0)], "fill": fill}, operation.layer)
        operation = replace(operation, inputs=[padded, *weights], options=options | {"pads": _NO_PADS})

    # LiteRT leaves its own pads out of a mean, and counts those that were added before.
    factor = options.get("of_ones", torch.ones(1)) / (1 if is_built_in else options.get("inside", 1))
    if torch.allclose(factor, torch.ones(1)):
        yield operation
    else:
        pooled = Value(operation.output.shape)
        yield replace(operation, output=pooled)
        yield Operation("MUL", [pooled, constant(factor)], operation.output, layer=operation.layer)
