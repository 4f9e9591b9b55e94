"""The functions of PyTorch that the kernels can do, each as a function from nodes to a node.

They take PyTorch's own arguments. Each returns None for a case that it cannot do, or that PyTorch would refuse.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.kernels import chain, small_maps
from netcarve.kernels.chain import Axis, Running, Transform, Window
from netcarve.kernels.library import computing_dtype, is_cpu_float32, multiplies_pairs
from netcarve.kernels.nodes import Known, Node, Padded, Transformed, Windowed, is_pending, with_batch_statistics
from netcarve.kernels.units import square_size

MAX_WINDOW = 256  # a maximum's place in its window is kept in one byte
_MOST_DENSE_WEIGHTS = 2**19  # each thread sums a gradient of its own, which should stay in cache
_MOST_WINOGRAD_FILTERS = 384 * 384  # likewise
_WIDE_FILTERS = 128 * 128  # beyond these, small maps have a kernel of their own
_SMALL_MAP = 16 * 16
_FEWEST_WINOGRAD_INPUTS = 8
_MOST_THIN_INPUTS = 32  # such a layer waits for memory, however quick the products are
_leaves_products = False


@contextmanager
def leaving_products_to_pytorch(leaves: bool) -> Iterator[None]:
    """Within this block, PyTorch runs all but the thinnest dense convolutions, if `leaves`. It can use AMX."""
    global _leaves_products
    before, _leaves_products = _leaves_products, leaves
    try:
        yield
    finally:
        _leaves_products = before


def winograd_pays(height: int, width: int, inputs: int, outputs: int) -> bool:
    """Return whether a 3x3 convolution of stride 1 takes Winograd's form: its 4x4 tiles are at least half full."""
    tiles = math.ceil(height / 4) * math.ceil(width / 4)
    return height * width >= 8 * tiles and min(inputs, outputs) >= _FEWEST_WINOGRAD_INPUTS


def _are_float32(*tensors: Any) -> bool:
    return all(tensor is None or is_cpu_float32(tensor) for tensor in tensors)


def _pair(size: Any) -> tuple[int, int]:
    return (size[0], size[-1]) if isinstance(size, Sequence) else (size, size)


def _convolution_dtype(x: Node) -> torch.dtype | None:
    """Return what a convolution of float32 weights gives, if that is one of the kernels' two types."""
    dtype = computing_dtype()
    return dtype if dtype in (torch.bfloat16, x.dtype) else None


def conv2d(
    x: Node, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Node | None:
    dtype = _convolution_dtype(x)
    if dtype is None or not _are_float32(weight, bias) or weight.ndim != 4 or isinstance(padding, str):
        return None
    node = _native_conv2d(x, dtype, weight, bias, stride, padding, dilation, groups)
    if node is None and dtype == torch.bfloat16 and not (_leaves_products or multiplies_pairs()):
        with torch.autocast("cpu", enabled=False):  # PyTorch would emulate bfloat16, at a fraction of the speed
            return Known(F.conv2d(x.tensor().float(), weight, bias, stride, padding, dilation, groups).to(dtype))
    return node


def _native_conv2d(
    x: Node, dtype: torch.dtype, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Node | None:
    outputs, group_inputs, *kernel = weight.shape
    kernel, stride, dilation = map(square_size, (tuple(kernel), _pair(stride), _pair(dilation)))
    top, left = bottom, right = _pair(padding)
    if is_pending(x, Padded):
        left, right, top, bottom = (own + more for own, more in zip((left, right, top, bottom), x.sides))
        x = x.source
    _, inputs, height, width = x.shape
    reach = (kernel - 1) * dilation + 1
    if not (
        min(kernel, stride, dilation, outputs) > 0
        and inputs == group_inputs * groups
        and (bias is None or bias.shape == (outputs,))
        and 0 <= min(left, right, top, bottom) <= max(left, right, top, bottom) < reach
        and reach <= min(height + top + bottom, width + left + right)
    ):
        return None
    rows = Axis(height, (height + top + bottom - reach) // stride + 1, kernel, stride, top)
    columns = Axis(width, (width + left + right - reach) // stride + 1, kernel, stride, left)
    window = Window(chain.DENSE, inputs, outputs, rows, columns, dilation)
    if groups == inputs == outputs and (kernel, stride, dilation) in chain.DEPTHWISE_FORMS:
        return Windowed(x, window._replace(kind=chain.DEPTHWISE), dtype, weight, bias)
    if groups == dilation == 1:
        return _dense(x, window, dtype, weight, bias)
    return None


def _dense(x: Node, window: Window, dtype: torch.dtype, weight: Tensor, bias: Tensor | None) -> Node | None:
    batch, inputs, height, width = x.shape
    if window.is_pointwise and height == width == 1:
        # With one pixel to a picture, preparing the weights in any way would take longer than the product.
        with torch.autocast("cpu", enabled=False):
            return Known(F.linear(x.tensor().flatten(1).float(), weight.flatten(1), bias).to(dtype)[:, :, None, None])
    if _leaves_products and inputs > _MOST_THIN_INPUTS:
        return None
    keeps_size = (window.rows, window.columns) == (Axis(height, height, 3, 1, 1), Axis(width, width, 3, 1, 1))
    filters = inputs * window.outputs
    fits_chain = filters <= _MOST_WINOGRAD_FILTERS
    is_small = batch * height * width < 24 * window.outputs if fits_chain else height * width <= _SMALL_MAP
    if keeps_size and filters > _WIDE_FILTERS and is_small:
        y = small_maps.small_maps_conv2d(x.tensor(), weight)
        return Known((y if bias is None else y + bias[:, None, None]).to(dtype))
    if keeps_size and fits_chain and winograd_pays(height, width, inputs, window.outputs):
        return Windowed(x, window._replace(kind=chain.WINOGRAD), dtype, weight, bias)
    return Windowed(x, window, dtype, weight, bias) if weight.numel() <= _MOST_DENSE_WEIGHTS else None


def pad(x: Node, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Node | None:
    is_zeros = mode == "constant" and not value
    return Padded(x, tuple(pad)) if is_zeros and len(pad) == 4 and min(pad) >= 0 else None


def batch_norm(
    x: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Node | None:
    batch, channels, height, width = x.shape
    vectors = [vector for vector in (running_mean, running_var, weight, bias) if vector is not None]
    if not (_are_float32(*vectors) and all(v.shape == (channels,) and v.is_contiguous() for v in vectors)):
        return None
    has_statistics = running_mean is not None and running_var is not None
    if has_statistics and (running_mean.requires_grad or running_var.requires_grad):
        return None
    if not training:
        norm = Transform(None, weight, bias, running=(running_mean, running_var), eps=eps)
        return Transformed(_ready_for_transform(x), norm) if has_statistics else None
    if not is_pending(x, Windowed):
        return None  # the statistics would need a pass of their own, and then PyTorch is as quick
    if batch * height * width < 2 or (not has_statistics and running_mean is not running_var):
        return None
    return with_batch_statistics(
        x, Running(running_mean, running_var, momentum), Transform(None, weight, bias, eps=eps)
    )


def _ready_for_transform(x: Node) -> Node:
    """Return `x`, computed unless it is a window, which is all that a transform can follow in a chain."""
    if not isinstance(x, Windowed):
        x.tensor()
    return x


def _extended(x: Node, can_join: Callable[[Transform], bool], **parts: Any) -> Transformed:
    """Return `x` with further parts of a transform: of its own, if they can join that, or else of a new one."""
    if is_pending(x, Transformed) and can_join(x.transform):
        return Transformed(x.source, x.transform._replace(**parts))
    return Transformed(_ready_for_transform(x), Transform(**parts))


def _is_linear(transform: Transform) -> bool:
    return not transform.activation and transform.gate is None


def _activation(kind: int, x: Node, inplace: bool = False) -> Node:
    return _extended(x, _is_linear, activation=kind)


def hardtanh(x: Node, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Node | None:
    return _activation(chain.RELU6, x) if (min_val, max_val) == (0, 6) else None


def add(x: Node, other: Any) -> Node | None:
    """Add two maps of one shape. The one that began earlier is computed first, since the other may go on from it."""
    if not isinstance(other, Node) or (x.shape, x.dtype) != (other.shape, other.dtype):
        return None
    earlier, later = sorted((x, other), key=lambda node: (node.value is None, node.serial))
    addend = earlier.tensor()
    if is_pending(later, Transformed) and later.transform.addend is None:
        if not _is_linear(later.transform):
            return Known(later.compute(residual=addend))
        return Transformed(later.source, later.transform._replace(addend=addend))
    return Transformed(later, Transform(addend=addend)) if is_pending(later, Windowed) else None


def multiply(x: Node, gate: Any) -> Node | None:
    """Scale each channel of each picture, as a squeeze-and-excitation block does."""
    if isinstance(gate, Node) and x.shape[2:] == (1, 1):
        x, gate = gate, x
    if not (isinstance(gate, Node) and gate.shape == (*x.shape[:2], 1, 1) and gate.dtype == x.dtype):
        return None
    if x.shape == gate.shape:
        return None
    return _extended(x, lambda own: own.gate is None and own.addend is None, gate=gate.tensor().float().flatten(1))


def _pool_axis(size: int, kernel: int, stride: int, padding: int, ceil_mode: bool) -> Axis | None:
    rounding = math.ceil if ceil_mode else math.floor
    if min(kernel, stride) < 1 or not 0 <= padding <= kernel // 2:
        return None
    result = rounding((size + 2 * padding - kernel) / stride) + 1
    if (result - 1) * stride >= size + padding:  # a window must begin before the padding at the end
        result -= 1
    return Axis(size, result, kernel, stride, padding) if result > 0 else None


def _pool(kind: int, x: Node, kernel: Any, stride: Any, padding: Any, ceil_mode: bool) -> Node | None:
    _, channels, *sizes = x.shape
    geometry = zip(sizes, _pair(kernel), _pair(stride or kernel), _pair(padding))
    rows, columns = (_pool_axis(*along, ceil_mode) for along in geometry)
    if rows is None or columns is None or rows.kernel * columns.kernel > MAX_WINDOW:
        return None
    return Windowed(x, Window(kind, channels, channels, rows, columns), x.dtype)


def max_pool2d(
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node | None:
    if return_indices or _pair(dilation) != (1, 1):
        return None
    return _pool(chain.MAX_POOL, x, kernel_size, stride, padding, ceil_mode)


def avg_pool2d(
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node | None:
    if divisor_override is not None or (count_include_pad and _pair(padding) != (0, 0)):
        return None
    return _pool(chain.AVERAGE_POOL, x, kernel_size, stride, padding, ceil_mode)


def adaptive_max_pool2d(x: Node, output_size: Any, return_indices: bool = False) -> Node | None:
    return max_pool2d(x, x.shape[2:], return_indices=return_indices) if _pair(output_size) == (1, 1) else None


def adaptive_avg_pool2d(x: Node, output_size: Any) -> Node | None:
    return _spatial_mean(x) if _pair(output_size) == (1, 1) else None


def _spatial_mean(x: Node) -> Node:
    _, channels, height, width = x.shape
    window = Window(chain.MEAN, channels, channels, Axis(height, 1, height), Axis(width, 1, width))
    return Known(Windowed(x, window, x.dtype).tensor())


def mean(x: Node, dim: Any = None, keepdim: bool = False) -> Node | None:
    if not (isinstance(dim, list | tuple) and sorted(dim) in ([2, 3], [-2, -1])):
        return None
    pooled = _spatial_mean(x)
    return pooled if keepdim else Known(pooled.tensor().flatten(1))


# By name, which a function of `torch` or of `torch.nn.functional` shares with a tensor's method.
OPERATIONS: dict[str, Callable[..., Node | None]] = {
    "conv2d": conv2d,
    "pad": pad,
    "batch_norm": batch_norm,
    "relu": functools.partial(_activation, chain.RELU),
    "relu6": functools.partial(_activation, chain.RELU6),
    "silu": functools.partial(_activation, chain.SILU),
    "hardswish": functools.partial(_activation, chain.HARDSWISH),
    "hardtanh": hardtanh,
    "add": add,
    "mul": multiply,
    "max_pool2d": max_pool2d,
    "avg_pool2d": avg_pool2d,
    "adaptive_max_pool2d": adaptive_max_pool2d,
    "adaptive_avg_pool2d": adaptive_avg_pool2d,
    "mean": mean,
}
