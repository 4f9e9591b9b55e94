"""Follows one picture through a network, and notes LiteRT's operations for each of PyTorch's.

It watches ATen's operators, so it needs no particular form of code. Whatever does not depend on the picture becomes a
constant. To teach it an operator, give `_Converter` a method `_on_NAME`, or spell it with others in `_SPELLINGS`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from netcarve.errors import InputError
from netcarve.export.litert.operations import AFFINE, Model, Operation, Value, constant
from netcarve.kernels import using
from netcarve.outputs import class_scores

Order = tuple[int, ...]
_CHANNELS_LAST = (0, 2, 3, 1)
_MADE_OF_OTHERS = torch.DispatchKey.CompositeImplicitAutograd  # such as narrow, when a spelling calls it
_UNCHANGED = ("alias", "clone", "detach", "to_copy")
_RESHAPES = ("view", "unsafe_view", "reshape", "squeeze", "unsqueeze")
_FROM_SHAPE_ALONE = ("zeros_like", "ones_like", "new_zeros", "new_ones", "full_like", "new_full")
_ELEMENTWISE = {"relu": "RELU", "sigmoid": "LOGISTIC", "tanh": "TANH", "hardswish": "HARD_SWISH"}
_ELEMENTWISE |= {"exp": "EXP", "sqrt": "SQRT", "rsqrt": "RSQRT"}
_ARITHMETIC = {"add": "ADD", "sub": "SUB", "mul": "MUL", "div": "DIV"}
_REDUCTIONS = {"mean": "MEAN", "sum": "SUM", "amax": "REDUCE_MAX"}


class _Unsupported(Exception):
    """An operator is used in a way that LiteRT has no operation for. The message says which."""


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    dims = list(range(-len(shape), 0))
    centred = x - x.mean(dims, keepdim=True)
    y = centred * torch.rsqrt((centred * centred).mean(dims, keepdim=True) + epsilon)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _adaptive_pool(pool: Callable[..., Tensor], x: Tensor, size: list[int]) -> Tensor:
    if x.shape[2] % size[0] or x.shape[3] % size[1]:
        raise _Unsupported("an adaptive pool whose windows overlap")
    return pool(x, (x.shape[2] // size[0], x.shape[3] // size[1]))


def _power(x: Tensor, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or exponent not in (2, 0.5):
        raise _Unsupported("a power other than a square or a root")
    return x * x if exponent == 2 else x.sqrt()


def _split(x: Tensor, sizes: int | list[int], dim: int = 0) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)]
    return [x.narrow(dim, sum(sizes[:place]), size) for place, size in enumerate(sizes)]


def _bicubic(x: Tensor, size: list[int], align_corners: bool, *_: Any) -> Tensor:
    """Resize the rows and then the columns, each by a product with a matrix."""
    for length in reversed(size):
        identity = torch.eye(x.shape[3])[None, :, None]
        matrix = F.interpolate(identity, (1, length), mode="bicubic", align_corners=align_corners)[0, :, 0]
        x = x.flatten(0, 2).mm(matrix).unflatten(0, x.shape[:3]).transpose(2, 3)
    return x


def _channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "silu": lambda x: x * torch.sigmoid(x),
    "hardsigmoid": lambda x: F.relu6(x + 3) / 6,
    "neg": lambda x: x * -1,
    "rsub": lambda x, other: x * -1 + other,
    "pow": _power,
    "addmm": lambda bias, x, weight: x.mm(weight) + bias,
    "native_layer_norm": _layer_norm,
    "adaptive_avg_pool2d": functools.partial(_adaptive_pool, F.avg_pool2d),
    "adaptive_max_pool2d": functools.partial(_adaptive_pool, F.max_pool2d),
    "upsample_bicubic2d": _bicubic,
    "t": lambda x: x.transpose(0, -1),
    "select": lambda x, dim, index: x.narrow(dim, index, 1).squeeze(dim),
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    "split": _split,
    "split_with_sizes": _split,
    "stack": lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    "channel_shuffle": _channel_shuffle,
    "native_channel_shuffle": _channel_shuffle,
}


class _Placed(NamedTuple):
    """The value that holds a tensor. Its axis `i` is the tensor's dimension `order[i]`."""

    value: Value
    order: Order


def _natural(x: Tensor) -> Order:
    return tuple(range(x.ndim))


def _pair(sizes: Sequence[int]) -> tuple[int, int]:
    return sizes[0], sizes[-1]


def _window(x: Tensor, y: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any = (1,)) -> dict[str, Any]:
    """Return the options of a convolution or a pool. The pad at the end is only what its last window reaches."""
    kernel, stride, padding, dilation = map(_pair, (kernel, stride or kernel, padding, dilation))
    pads = []
    for side in (0, 1):
        reach = (y.shape[2 + side] - 1) * stride[side] + (kernel[side] - 1) * dilation[side] + 1
        pads.append((padding[side], max(0, reach - padding[side] - x.shape[2 + side])))
    return {"kernel": kernel, "stride": stride, "dilation": dilation, "pads": tuple(pads)}


class _Converter(TorchDispatchMode):
    """A method `_on_NAME` gets the operator's result `y`, and then its arguments."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.layers = ["the network"]  # those that are running, the innermost last
        self.input = Value(tuple(x.permute(_CHANNELS_LAST).shape))
        self._placed = {x: _Placed(self.input, _CHANNELS_LAST)}  # tensors hash by their identity
        self._arrangements: dict[tuple[_Placed, Order], Value] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__.strip("_")
        is_from_picture = any(self._varies(leaf) for leaf in tree_leaves((args, kwargs)))
        if not is_from_picture or name in _FROM_SHAPE_ALONE:
            return function(*args, **kwargs)
        if function.has_kernel_for_dispatch_key(_MADE_OF_OTHERS) and not function.py_kernels.get(_MADE_OF_OTHERS):
            with self:
                return function.decompose(*args, **kwargs)
        result = function(*args, **kwargs)
        results = list(result) if isinstance(result, list | tuple) else [result]
        try:
            if name in _SPELLINGS:
                with self:
                    spelled = tree_leaves(_SPELLINGS[name](*args, **kwargs))
                placed = [self._placed[tensor] for tensor in spelled]
            else:
                placed = [self._convert(name, results[0], args, kwargs)]
        except _Unsupported as error:
            raise InputError(
                f"LiteRT has no operation for {error}, which {self.layers[-1]} uses. Replace that layer, or deploy "
                "model.onnx."
            ) from None
        self._placed.update(zip(results, placed))
        for further in results[len(placed) :]:  # such as a pool's indices. They are no constants.
            self._placed[further] = _Placed(Value(()), ())
        return result

    def _varies(self, argument: Any) -> bool:
        return isinstance(argument, Tensor) and argument in self._placed

    def _convert(self, name: str, y: Any, args: tuple, kwargs: dict[str, Any]) -> _Placed:
        if not (isinstance(y, Tensor) and y.dtype == torch.float32):
            raise _Unsupported(name)
        if name in _UNCHANGED:
            return self._placed[args[0]]
        if name in _RESHAPES:
            return self._reshaped(args[0], y.shape)
        if name in _ELEMENTWISE:
            return self._elementwise(_ELEMENTWISE[name], args[0])
        if name in _ARITHMETIC and len(args) == 2 and not kwargs:
            return self._arithmetic(_ARITHMETIC[name], y, *args)
        if name in _REDUCTIONS:
            return self._reduction(_REDUCTIONS[name], y, *args)
        if not hasattr(self, f"_on_{name}"):
            raise _Unsupported(name)
        return getattr(self, f"_on_{name}")(y, *args, **kwargs)

    # Layouts.

    def _add(self, kind: str, inputs: list[Value], shape: Sequence[int], **options: Any) -> Value:
        self.operations.append(Operation(kind, inputs, Value(tuple(shape)), options, self.layers[-1]))
        return self.operations[-1].output

    def _result(self, kind: str, inputs: list[Value], y: Tensor, order: Order, **options: Any) -> _Placed:
        return _Placed(self._add(kind, inputs, y.permute(order).shape, **options), order)

    def _with_shape(self, value: Value, shape: Sequence[int]) -> Value:
        return value if value.shape == tuple(shape) else self._add("RESHAPE", [value], shape)

    def _rearranged(self, placed: _Placed, order: Order) -> Value:
        if (placed, order) not in self._arrangements:
            value = placed.value
            axes = [placed.order.index(dim) for dim in order]
            shape = [value.shape[axis] for axis in axes]
            long_axes = [axis for axis in axes if value.shape[axis] > 1]
            if long_axes == sorted(long_axes):
                self._arrangements[placed, order] = self._with_shape(value, shape)
            else:
                self._arrangements[placed, order] = self._add("TRANSPOSE", [value], shape, axes=axes)
        return self._arrangements[placed, order]

    def arranged(self, x: Any, order: Order) -> Value:
        """Return a tensor or a number with its dimensions in this order. Leading ones of size 1 are added."""
        shape = [1] * (len(order) - torch.as_tensor(x).ndim) + list(torch.as_tensor(x).shape)
        if not self._varies(x):
            return constant(torch.as_tensor(x).reshape(shape).permute(order))
        return self._rearranged(self._placed[x] if x.ndim == len(order) else self._reshaped(x, shape), order)

    def _reshaped(self, x: Tensor, shape: Sequence[int]) -> _Placed:
        placed = self._placed[x]
        if tuple(shape) == x.shape:
            return placed
        long_dims = [dim for dim in placed.order if x.shape[dim] > 1]
        value = placed.value if long_dims == sorted(long_dims) else self._rearranged(placed, _natural(x))
        return _Placed(self._with_shape(value, shape), tuple(range(len(shape))))

    def _on_permute(self, y: Tensor, x: Tensor, dims: list[int]) -> _Placed:
        value, order = self._placed[x]
        dims = [dim % x.ndim for dim in dims]
        return _Placed(value, tuple(dims.index(dim) for dim in order))

    def _on_transpose(self, y: Tensor, x: Tensor, first: int, second: int) -> _Placed:
        dims = list(range(x.ndim))
        dims[first], dims[second] = dims[second], dims[first]
        return self._on_permute(y, x, dims)

    def _on_expand(self, y: Tensor, x: Tensor, *_: Any) -> _Placed:
        if y.numel() == x.numel():
            return self._reshaped(x, y.shape)
        return self._arithmetic("ADD", y, x, torch.zeros(y.shape))

    def _on_slice(self, y: Tensor, x: Tensor, dim: int = 0, start: Any = 0, end: Any = None, step: int = 1) -> _Placed:
        value, order = self._placed[x]
        if y.shape == x.shape:
            return _Placed(value, order)
        bounds = [(0, size, 1) for size in value.shape]
        bounds[order.index(dim % x.ndim)] = slice(start, end, step).indices(x.shape[dim])
        return self._result("STRIDED_SLICE", [value], y, order, bounds=bounds)

    def _on_cat(self, y: Tensor, parts: list[Tensor], dim: int = 0) -> _Placed:
        order = self._placed[next(filter(self._varies, parts))].order
        inputs = [self.arranged(part, order) for part in parts]
        return self._result("CONCATENATION", inputs, y, order, axis=order.index(dim % y.ndim))

    def _on_constant_pad_nd(self, y: Tensor, x: Tensor, sizes: list[int], fill: float = 0) -> _Placed:
        if min(sizes) < 0:
            raise _Unsupported("a negative padding")
        value, order = self._placed[x]
        by_dim = {x.ndim - 1 - place: pads for place, pads in enumerate(zip(sizes[::2], sizes[1::2]))}
        return self._result("PAD", [value], y, order, pads=[by_dim.get(dim, (0, 0)) for dim in order], fill=fill)

    # Arithmetic.

    def _elementwise(self, kind: str, x: Tensor, **options: Any) -> _Placed:
        value, order = self._placed[x]
        return _Placed(self._add(kind, [value], value.shape, **options), order)

    def _on_hardtanh(self, y: Tensor, x: Tensor, low: float = -1, high: float = 1) -> _Placed:
        if (low, high) != (0, 6):
            raise _Unsupported("a clamp other than ReLU6")
        return self._elementwise("RELU6", x)

    _on_clamp = _on_hardtanh

    def _on_leaky_relu(self, y: Tensor, x: Tensor, slope: float = 0.01) -> _Placed:
        return self._elementwise("LEAKY_RELU", x, slope=slope)

    def _on_gelu(self, y: Tensor, x: Tensor, approximate: str = "none") -> _Placed:
        return self._elementwise("GELU", x, approximate=approximate)

    def _on_softmax(self, y: Tensor, x: Tensor, dim: int, *_: Any) -> _Placed:
        dim %= x.ndim
        order = (*(other for other in self._placed[x].order if other != dim), dim)
        return self._result("SOFTMAX", [self.arranged(x, order)], y, order)

    def _arithmetic(self, kind: str, y: Tensor, first: Any, second: Any) -> _Placed:
        if kind in ("ADD", "MUL") and not self._varies(first):
            first, second = second, first
        whole = [x for x in (first, second) if self._varies(x) and x.ndim == y.ndim]
        order = self._placed[max(whole, key=Tensor.numel)].order if whole else _natural(y)
        left, right = self.arranged(first, order), self.arranged(second, order)
        is_per_channel = math.prod(right.shape[:-1]) == 1 and left.shape == y.permute(order).shape
        if right.constant is None or not is_per_channel:
            return self._result(kind, [left, right], y, order)
        amount = right.constant.flatten()
        if kind in ("MUL", "DIV"):
            return self._result(AFFINE, [left], y, order, scale=amount if kind == "MUL" else 1 / amount)
        return self._result(AFFINE, [left], y, order, scale=torch.ones(1), shift=amount if kind == "ADD" else -amount)

    def _on_native_batch_norm(
        self, y: Tensor, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
    ) -> _Placed:
        if training:
            raise _Unsupported("a norm by each batch's own statistics")
        scale = torch.rsqrt(variance + rest[-1]) * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        order = (0, *range(2, x.ndim), 1)
        return self._result(AFFINE, [self.arranged(x, order)], y, order, scale=scale, shift=shift)

    def _on_native_batch_norm_legit_no_training(self, y: Tensor, x: Tensor, *rest: Any) -> _Placed:
        weight, bias, mean, variance, *numbers = rest
        return self._on_native_batch_norm(y, x, weight, bias, mean, variance, False, *numbers)

    def _reduction(self, kind: str, y: Tensor, x: Tensor, dims: Any = None, keepdim: bool = False) -> _Placed:
        value, order = self._placed[x]
        dims = [dim % x.ndim for dim in dims or range(x.ndim)]
        shape = [1 if dim in dims else x.shape[dim] for dim in order]
        reduced = self._add(kind, [value], shape, axes=sorted(map(order.index, dims)))
        if keepdim:
            return _Placed(reduced, order)
        kept = [dim for dim in order if dim not in dims]
        return _Placed(self._with_shape(reduced, [x.shape[dim] for dim in kept]), tuple(map(sorted(kept).index, kept)))

    # Layers with weights or windows.

    def _on_convolution(self, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> _Placed:
        stride, padding, dilation, is_transposed, _, groups = options
        if is_transposed or x.ndim != 4 or self._varies(weight):
            raise _Unsupported("a convolution that is transposed, is not 2D, or has computed weights")
        kind = "DEPTHWISE_CONV_2D" if groups == x.shape[1] > 1 else "CONV_2D"
        weights = [constant(weight), constant(torch.zeros(len(weight)) if bias is None else bias)]
        window = _window(x, y, weight.shape[2:], stride, padding, dilation)
        return self._result(kind, [self.arranged(x, _CHANNELS_LAST), *weights], y, _CHANNELS_LAST, **window)

    def _on_mm(self, y: Tensor, x: Tensor, other: Tensor) -> _Placed:
        order = _natural(y)
        if self._varies(other) or math.prod(other.shape[:-2]) > 1:
            return self._result("BATCH_MATMUL", [self.arranged(x, order), self.arranged(other, order)], y, order)
        rows = self._with_shape(self.arranged(x, order), x.shape[-2:])
        weights = [constant(other.flatten(0, -2).T), constant(torch.zeros(y.shape[-1]))]
        return _Placed(self._with_shape(self._add("FULLY_CONNECTED", [rows, *weights], y.shape[-2:]), y.shape), order)

    _on_bmm = _on_mm

    def _on_max_pool2d_with_indices(
        self, y: Tensor, x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), *_: Any
    ) -> _Placed:
        if max(dilation) > 1:
            raise _Unsupported("a dilated pool")
        window = _window(x, y, kernel, stride, padding)
        return self._result("MAX_POOL_2D", [self.arranged(x, _CHANNELS_LAST)], y, _CHANNELS_LAST, **window)

    def _on_avg_pool2d(
        self, y: Tensor, x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), *rest: Any
    ) -> _Placed:
        # Folding needs to know how much of each window is inside the map, and what PyTorch makes of a map of ones.
        window = _window(x, y, kernel, stride, padding)
        ones = torch.ones(1, 1, *x.shape[2:])
        (top, bottom), (left, right) = window["pads"]
        inside = F.avg_pool2d(F.pad(ones, (left, right, top, bottom)), window["kernel"], window["stride"])
        of_ones = F.avg_pool2d(ones, window["kernel"], window["stride"], padding, *rest)
        shares = {"inside": inside.permute(_CHANNELS_LAST), "of_ones": of_ones.permute(_CHANNELS_LAST)}
        inputs = [self.arranged(x, _CHANNELS_LAST)]
        return self._result("AVERAGE_POOL_2D", inputs, y, _CHANNELS_LAST, **window, **shares)

    def _on_upsample_bilinear2d(self, y: Tensor, x: Tensor, size: Any, align_corners: bool, *_: Any) -> _Placed:
        inputs = [self.arranged(x, _CHANNELS_LAST)]
        return self._result("RESIZE_BILINEAR", inputs, y, _CHANNELS_LAST, align_corners=align_corners)

    def _on_upsample_nearest2d(self, y: Tensor, x: Tensor, *_: Any) -> _Placed:
        return self._result("RESIZE_NEAREST_NEIGHBOR", [self.arranged(x, _CHANNELS_LAST)], y, _CHANNELS_LAST)


def _watch_layers(network: nn.Module, running: list[str], stack: ExitStack) -> None:
    """Keep `running` up to date with the layers that are at work, until the stack is closed."""
    names = {layer: name.removeprefix("network.") for name, layer in network.named_modules()}

    def enter(layer: nn.Module, _: Any) -> None:
        is_whole = names[layer] in ("", "network")
        running.append("the network" if is_whole else f"the layer {names[layer]} ({type(layer).__name__})")

    def leave(*_: Any) -> None:
        running.pop()

    for layer in names:
        stack.enter_context(layer.register_forward_pre_hook(enter))
        stack.enter_context(layer.register_forward_hook(leave))


@torch.no_grad()
def trace(network: nn.Module, input_shape: Sequence[int]) -> Model:
    """Return the operations that lead to a network's scores, or refuse it by the layer that LiteRT lacks."""
    x = torch.zeros(1, *input_shape)
    converter = _Converter(x)
    with ExitStack() as stack:
        _watch_layers(network, converter.layers, stack)
        with using("plain"), converter:
            y = class_scores(network.eval()(x))
    needed = {converter.arranged(y, _natural(y))}
    live: list[Operation] = []
    for operation in reversed(converter.operations):
        if operation.output in needed:
            needed.update(operation.inputs)
            live.insert(0, operation)
    made = {converter.input, *(operation.output for operation in live)}
    if not live or any(value.constant is None and value not in made for value in needed):
        raise InputError("LiteRT cannot follow this network: it uses indices or statistics. Deploy model.onnx.")
    return Model(converter.input, live)
