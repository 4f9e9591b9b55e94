"""A network as the list of operations that one picture goes through, which is what its latency depends on."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from netcarve.outputs import class_scores

CONVOLUTIONS = ("dense", "pointwise", "depthwise")
_KINDS = {
    **dict.fromkeys(["add", "sub", "mul", "div"], "sum"),
    **dict.fromkeys(["relu", "hardtanh"], "relu"),
    **dict.fromkeys(["silu", "gelu", "sigmoid", "tanh", "hardswish", "hardsigmoid", "softmax", "exp"], "curve"),
    **dict.fromkeys(["native_batch_norm", "native_batch_norm_legit_no_training"], "norm"),
    **dict.fromkeys(["max_pool2d_with_indices", "adaptive_max_pool2d"], "max_pool"),
    **dict.fromkeys(["avg_pool2d", "adaptive_avg_pool2d", "mean"], "average_pool"),
    **dict.fromkeys(["mm", "addmm", "bmm"], "product"),
    **dict.fromkeys(["cat", "stack"], "join"),
    "upsample_bicubic2d": "resize",  # the other ways to resize take about as long as a copy
}
_FREE = ("empty", "unsafe_view")


class Block(NamedTuple):
    """One operation. Height and width are its output's. `reads` is how many values go into each output value."""

    kind: str
    channels: int
    height: int
    width: int
    reads: int = 1
    inputs: int = 0  # a convolution's channels, per group
    stride: int = 1


def convolution(inputs: int, outputs: int, kernel: int, size: Sequence[int], stride: int = 1) -> Block:
    """Return the block of a convolution with an output of `size`. With `inputs=0`, it is depthwise."""
    kind = _convolution_kind(depthwise=not inputs, taps=kernel**2)
    inputs = max(inputs, 1)
    return Block(kind, outputs, size[0], size[1], inputs * kernel**2, inputs, stride)


def _convolution_kind(depthwise: bool, taps: int) -> str:
    if depthwise:
        return "depthwise"
    return "pointwise" if taps == 1 else "dense"


def with_folding(blocks: Sequence[Block]) -> list[Block]:
    """Mark each batch norm and ReLU that a runtime can fold into the convolution before it."""
    marked: list[Block] = []
    for block in blocks:
        folds = block.kind in ("norm", "relu") and marked and marked[-1].kind in (*CONVOLUTIONS, "folded_norm")
        marked.append(block._replace(kind=f"folded_{block.kind}") if folds else block)
    return marked


def _block(kind: str, y: Tensor, reads: int = 1) -> Block:
    if y.ndim == 4:
        return Block(kind, y.shape[0] * y.shape[1], y.shape[2], y.shape[3], reads)
    return Block(kind, y.numel(), 1, 1, reads)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[Block] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        y = class_scores(result)
        name = function.overloadpacket.__name__.strip("_")
        if function.is_view or name in _FREE or not isinstance(y, Tensor):
            return result
        kind = _KINDS.get(name, "copy")
        if name == "convolution":
            _, inputs, *kernel = args[1].shape
            stride, groups = args[3][0], args[8]
            kind = _convolution_kind(depthwise=groups > 1 and inputs == 1, taps=math.prod(kernel))
            block = _block(kind, y, inputs * math.prod(kernel))._replace(inputs=inputs, stride=stride)
        elif kind == "product":
            block = _block(kind, y, args[-1].shape[-2])
        elif name in ("max_pool2d_with_indices", "avg_pool2d"):
            block = _block(kind, y, args[1][0] * args[1][-1])
        else:
            block = _block(kind, y, args[0].numel() // max(y.numel(), 1) if kind.endswith("pool") else 1)
        self.blocks.append(block)
        return result


@torch.no_grad()
def traced(network: nn.Module, input_shape: Sequence[int]) -> list[Block]:
    """Return the blocks that one picture goes through. This leaves the network in eval mode."""
    x = torch.zeros(1, *input_shape)
    network.eval()
    with _Recorder() as recorder:
        y = class_scores(network(x))
    return with_folding([_block("input", x), *recorder.blocks, _block("output", y)])
