"""The cost of one step, and the blocks that its latency is predicted from, by arithmetic on shapes."""

import math
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from netcarve.models.cuts.channels import PRODUCTS, REDUCTIONS, is_elementwise
from netcarve.models.cuts.graph import BATCH, DENSE_KINDS, PerPicture, Step
from netcarve.space.blocks import Block

Shape = tuple[int, ...]
_FREE = ("input", "constant", "reshape", "expand", "getitem")
_FOLDED = ("pad", "constant_pad_nd")  # into the convolution or the pool that follows
_KINDS = {
    **dict.fromkeys(["add", "sub", "rsub", "mul", "div"], "sum"),
    **dict.fromkeys(["relu", "relu6", "hardtanh", "clamp", "leaky_relu"], "relu"),
    **dict.fromkeys(["layer_norm", "group_norm", "softmax", "log_softmax", "prelu"], "curve"),
    **dict.fromkeys(["avg_pool2d", "adaptive_avg_pool2d", *REDUCTIONS], "average_pool"),
    "batch_norm": "norm",
    **dict.fromkeys(["max_pool2d", "adaptive_max_pool2d"], "max_pool"),
    **dict.fromkeys(["cat", "narrow"], "join"),
}
_MAY_MULTIPLY = (
    "conv",
    "mm",
    "linear",
    "einsum",
    "tensordot",
    "matmul",
    "attention",
)  # in other operators' names


class Work(NamedTuple):
    params: int
    macs: int
    blocks: list[Block]


def work_of(step: Step, inputs: list[Shape], shape: Shape) -> Work:
    """Return the work of a step for one picture, given the shapes of its inputs and its result in a cut."""
    if step.kind in _FREE or step.kind in _FOLDED:
        return Work(math.prod(shape) if step.is_learnt else 0, 0, [])
    if step.kind in DENSE_KINDS:
        block = _convolution(step, inputs[0], shape) if step.kind == "conv" else _product(shape, inputs[0][-1])
        outputs = shape[1] if step.kind == "conv" else shape[-1]
        biases = outputs if "bias" in step.weights else 0
        return Work(outputs * block.reads + biases, _macs(block), [block])
    if step.kind in PRODUCTS and min(map(len, inputs)) > 1:
        blocks = _attention(inputs, shape) if step.kind != "matmul" else [_product(shape, inputs[0][-1])]
        return Work(0, sum(_macs(block) for block in blocks if block.kind != "curve"), blocks)

    kind = _KINDS.get(step.kind, "curve" if is_elementwise(step) else "copy")
    if step.kwargs.get("mode") == "bicubic":
        kind = "resize"  # the other ways to resize take about as long as a copy
    if kind in ("norm", "relu") and _follows_convolution(step):
        kind = f"folded_{kind}"
    block = _block(kind, shape)
    if step.kind in ("max_pool2d", "avg_pool2d"):
        block = block._replace(reads=step.args[1][0] * step.args[1][-1])
    elif kind.endswith("pool"):
        block = block._replace(reads=max(1, math.prod(inputs[0]) // math.prod(shape)))
    params = 0
    if "weight" in step.weights:
        channels = shape[-1] if step.kind == "layer_norm" else shape[1]
        params = channels if step.kind == "prelu" else 2 * channels
    return Work(params, _counted_macs(step), [block])


def _follows_convolution(step: Step) -> bool:
    """Return whether a runtime can fold a batch norm or a ReLU into the convolution before it."""
    source = step.inputs[0]
    return source.kind == "conv" or (source.kind == "batch_norm" and source.inputs[0].kind == "conv")


def _macs(block: Block) -> int:
    return block.channels * block.height * block.width * block.reads


def _block(kind: str, shape: Shape) -> Block:
    if len(shape) == 4 and shape[0] % BATCH == 0:
        return Block(kind, shape[0] // BATCH * shape[1], shape[2], shape[3])
    return Block(kind, max(1, math.prod(shape) // BATCH), 1, 1)


def _convolution(step: Step, source: Shape, shape: Shape) -> Block:
    _, group_width, height, width = step.weights["weight"].shape
    inputs = source[1] if step.reads_all_channels else group_width
    kind = "pointwise" if height * width == 1 else "dense"
    if inputs == 1 and not step.reads_all_channels:
        kind = "depthwise"
    stride = step.kwargs["stride"]
    block = _block(kind, shape)
    return block._replace(reads=inputs * height * width, inputs=inputs, stride=stride[0])


def _product(shape: Shape, inputs: int) -> Block:
    """Return the block of a matrix product. One with many rows takes about as long as a 1x1 convolution."""
    rows = math.prod(shape[:-1]) // BATCH
    if rows == 1:
        return Block("product", shape[-1], 1, 1, inputs)
    return Block("pointwise", shape[-1], 1, rows, inputs, inputs)


def _attention(inputs: list[Shape], shape: Shape) -> list[Block]:
    *_, keys, key_size = inputs[1]
    scores = (*shape[:-1], keys)
    return [_product(scores, key_size), _block("curve", scores), _product(shape, keys)]


def _counted_macs(step: Step) -> int:
    """Count the multiply-accumulates of an operator that is not understood, and whose inputs thus stay whole."""
    if not any(part in step.kind for part in _MAY_MULTIPLY):
        return 0
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    def example(value: Any) -> Any:
        if isinstance(value, PerPicture):
            return value.count * BATCH
        return torch.zeros(value.shape, dtype=value.dtype) if isinstance(value, Step) else value

    args, kwargs = tree_map(example, (step.args, step.kwargs))
    with FlopCounterMode(display=False) as counter:
        step.operator(*args, **kwargs)
    return counter.get_total_flops() // 2 // BATCH
