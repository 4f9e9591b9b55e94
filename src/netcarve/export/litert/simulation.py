"""Runs LiteRT's operations in PyTorch, on a whole batch. Each tensor has the pictures as a further, first axis."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.export.litert.operations import CONVOLUTIONS, POOLS, Model, Operation, Value

_ON_EACH_VALUE: dict[str, Callable[..., Tensor]] = {
    "RELU": F.relu,
    "RELU6": F.relu6,
    "LOGISTIC": torch.sigmoid,
    "TANH": torch.tanh,
    "HARD_SWISH": F.hardswish,
    "EXP": torch.exp,
    "SQRT": torch.sqrt,
    "RSQRT": torch.rsqrt,
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
    "DIV": operator.truediv,
}
_REDUCTIONS = {"MEAN": torch.mean, "SUM": torch.sum, "REDUCE_MAX": torch.amax}
_RESIZES = {"RESIZE_BILINEAR": "bilinear", "RESIZE_NEAREST_NEIGHBOR": "nearest"}


def run(
    model: Model,
    pictures: Tensor,
    constant_of: Callable[[Value], Tensor | None] = lambda value: value.constant,
    after: Callable[[Operation, Tensor], Tensor] = lambda operation, y: y,
) -> Tensor:
    """Return the scores of N x C x H x W pictures.

    Args:
        model: A folded one.
        pictures: Floats in 0..1.
        constant_of: Gives the tensor of a constant.
        after: Gets each operation with its result, and returns what later ones are to read.
    """
    tensors = {model.input: pictures.permute(0, 2, 3, 1)[:, None]}
    readers = model.count_readers()
    for operation in model.operations:
        inputs = [tensors[value] if value.constant is None else constant_of(value) for value in operation.inputs]
        y = _apply(operation, *inputs)  # type: ignore[arg-type]
        if operation.activation:
            y = _ON_EACH_VALUE[operation.activation](y)
        tensors[operation.output] = after(operation, y)
        for value in operation.inputs:
            readers[value] -= 1
            if not readers[value]:
                tensors.pop(value, None)
    return tensors[model.output].flatten(1)


def _apply(operation: Operation, x: Tensor, *others: Tensor) -> Tensor:
    kind, options, shape = operation.kind, operation.options, operation.output.shape
    if kind in _ON_EACH_VALUE:
        return _ON_EACH_VALUE[kind](x, *others)
    if kind in _REDUCTIONS:
        return _REDUCTIONS[kind](x, [axis + 1 for axis in options["axes"]], keepdim=True)  # type: ignore[operator]
    if kind in (*CONVOLUTIONS, *POOLS, *_RESIZES):
        maps = x.reshape(-1, *operation.inputs[0].shape[1:]).permute(0, 3, 1, 2)
        return _on_maps(operation, maps, *others).permute(0, 2, 3, 1).reshape(-1, *shape)
    match kind:
        case "FULLY_CONNECTED":
            return F.linear(x.reshape(-1, operation.inputs[0].shape[-1]), *others).reshape(-1, *shape)
        case "BATCH_MATMUL":
            return x @ others[0]
        case "LEAKY_RELU":
            return F.leaky_relu(x, options["slope"])
        case "GELU":
            return F.gelu(x, approximate=options["approximate"])
        case "SOFTMAX":
            return x.softmax(-1)
        case "RESHAPE":
            return x.reshape(-1, *shape)
        case "TRANSPOSE":
            return x.permute(0, *(axis + 1 for axis in options["axes"]))
        case "STRIDED_SLICE":
            return x[(slice(None), *(slice(*bounds) for bounds in options["bounds"]))]
        case "PAD":
            return F.pad(x, [pad for pads in reversed(options["pads"]) for pad in pads], value=options["fill"])
        case "CONCATENATION":
            count = next(len(part) for part in (x, *others) if part.ndim > len(shape))
            parts = [part if part.ndim > len(shape) else part.expand(count, *part.shape) for part in (x, *others)]
            return torch.cat(parts, options["axis"] + 1)
    raise NotImplementedError(kind)


def _on_maps(operation: Operation, x: Tensor, *weights: Tensor) -> Tensor:
    kind, options = operation.kind, operation.options
    if kind in _RESIZES:
        size = operation.output.shape[1:3]
        return F.interpolate(x, size, mode=_RESIZES[kind], align_corners=options.get("align_corners"))
    (top, bottom), (left, right) = options["pads"]
    if kind in POOLS:  # LiteRT pads the end by as much as the start, or by one more
        window = (options["kernel"], options["stride"], (top, left))
        if kind == "MAX_POOL_2D":
            return F.max_pool2d(F.pad(x, (0, right - left, 0, bottom - top), value=torch.finfo().min), *window)
        if (top, left) == (bottom, right):
            return F.avg_pool2d(x, *window, count_include_pad=False)
        sums = F.avg_pool2d(F.pad(x, (left, right, top, bottom)), options["kernel"], options["stride"])
        return sums / options["inside"].permute(0, 3, 1, 2)
    if (top, left) != (bottom, right):
        x = F.pad(x, (0, right - left, 0, bottom - top))
    groups = operation.inputs[0].shape[3] // operation.inputs[1].shape[1]
    return F.conv2d(x, weights[0], weights[1], options["stride"], (top, left), options["dilation"], groups)
