"""Results that are not computed yet, and the rules for where a chain of them is cut.

A cut stores a tensor in memory. Everything between two cuts runs as one chain, in cache.
"""

import itertools
import math
from collections.abc import Iterator
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.kernels import chain
from netcarve.kernels.chain import Layer, Running, Transform, Window
from netcarve.kernels.library import Shape
from netcarve.kernels.moments import moments_after

_CACHE_BYTES = 16 * 2**20  # an inverted bottleneck's wide tensor of this size is made again, and never stored
# So is a smaller expanded tensor, from this many values on, if each takes only a few multiplications.
_FEWEST_VALUES_TO_REMAKE = 2**19
_MOST_INPUTS_TO_REMAKE = 32
_LONGEST = 3  # convolutions in one chain. The bands of a longer one would mostly overlap.
_PLAIN_ACTIVATIONS = (F.relu, F.relu6, F.silu, F.hardswish)
_serials = itertools.count()
Kind = TypeVar("Kind", bound="Node")


class Node:
    """A tensor, or the way to compute one from its `source`. What it stands for never changes."""

    source: "Node"
    value: Tensor | None = None
    is_exposed = False  # whether code outside the kernels has had the value

    def __init__(self, shape: Shape, dtype: torch.dtype, needs_grad: bool) -> None:
        self.shape, self.dtype, self.needs_grad = shape, dtype, needs_grad
        self.serial = next(_serials)

    def follow(self, source: "Node", *tensors: Tensor | None) -> None:
        self.source = source
        self.needs_grad = torch.is_grad_enabled() and (
            source.needs_grad or any(tensor is not None and tensor.requires_grad for tensor in tensors)
        )

    def tensor(self) -> Tensor:
        """Return the value, which is computed once."""
        if self.value is None:
            self.settle(self.compute())
        assert self.value is not None
        return self.value

    def settle(self, value: Tensor) -> None:
        self.value = value
        vars(self).pop("source", None)  # which frees the tensors before it

    def compute(self) -> Tensor:
        raise NotImplementedError

    def reads(self) -> Iterator[Tensor | None]:
        """Yield the feature maps that computing this would read."""
        yield from self.source.reads() if self.value is None else [self.value]


class Known(Node):
    is_exposed = True

    def __init__(self, value: Tensor) -> None:
        super().__init__(value.shape, value.dtype, value.requires_grad)  # type: ignore[arg-type]
        self.value = value


class Padded(Node):
    """Zeros around pictures, as `F.pad` takes them. A convolution that follows adds them by itself."""

    def __init__(self, source: Node, sides: tuple[int, ...]) -> None:
        batch, channels, height, width = source.shape
        super().__init__((batch, channels, height + sum(sides[2:]), width + sum(sides[:2])), source.dtype, False)
        self.follow(source)
        self.sides = sides

    def compute(self) -> Tensor:
        return F.pad(self.source.tensor(), self.sides)


class Transformed(Node):
    """Some of a batch norm, an addition, an activation and a gate."""

    def __init__(self, source: Node, transform: Transform) -> None:
        super().__init__(source.shape, source.dtype, False)
        self.follow(source, *transform.tensors())
        self.transform = transform

    def compute(self, residual: Tensor | None = None) -> Tensor:
        transform = self.transform
        if transform.addend is not None and residual is None and not transform.activation:
            transform, residual = transform._replace(addend=None), transform.addend
        is_only_activation = transform.activation and transform._replace(activation=chain.LINEAR).is_identity
        if is_only_activation and residual is None and self.source.value is not None:
            return _PLAIN_ACTIVATIONS[transform.activation - 1](self.source.value)
        if self.needs_grad and not transform.is_identity:  # or the backward pass would have to convolve again
            self.source.tensor()
        x, layers = chain_to(self.source)
        if not (layers and transform.is_identity):
            layers.append(Layer(transform, Window.copying(self.shape)))
        return chain.run_chain(x, layers, self.dtype, residual)

    def reads(self) -> Iterator[Tensor | None]:
        yield from super().reads()
        if self.value is None:
            yield from (self.transform.addend, self.transform.gate)


class Windowed(Node):
    """A convolution or a pool."""

    def __init__(
        self, source: Node, window: Window, dtype: torch.dtype, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> None:
        super().__init__((source.shape[0], window.outputs, window.rows.result, window.columns.result), dtype, False)
        self.follow(source, weight, bias)
        self.window, self.weight, self.bias = window, weight, bias
        self.length = 1  # the windows in the chain that ends here
        if is_pending(source, Transformed) and not self._can_apply(source):
            source.tensor()
        before = source.source if is_pending(source, Transformed) else source
        if is_pending(before, Windowed) and self._can_follow(before):
            self.length += before.length
        else:
            before.tensor()

    def _can_apply(self, node: Transformed) -> bool:
        """Return whether this window should do a transform on its way in, and not read the stored result."""
        transform, window = node.transform, self.window
        if transform.addend is not None:  # the next block adds that sum too
            return False
        if transform.owns_moments:
            return window.is_pointwise or window.kind == chain.MEAN
        if node.needs_grad and node.source.is_exposed and not transform.has_norm:
            # The backward pass would need the activation's input, which PyTorch's own lets a model overwrite. Only
            # the operations of cells, which begin with a ReLU, gain enough to forbid that.
            return window.is_pointwise or window.kind == chain.DEPTHWISE
        return True

    def _can_follow(self, before: "Windowed") -> bool:
        """Return whether the output of `before` should go straight on to this window, and not to memory."""
        first, second = before.window, self.window
        follows_pool = before.weight is None
        wants_whole_tiles = second.kind in (chain.MEAN, chain.WINOGRAD)  # not the bands of a chain
        must_be_last = isinstance(before.source, Transformed) and before.source.transform.owns_moments
        if follows_pool or wants_whole_tiles or must_be_last:
            return False
        if self.weight is None:  # a pool shrinks what is stored, and by itself needs no input to go backward
            return not self.needs_grad or (self.source is before and before.length == 1)
        if before.length == _LONGEST or first.kind == chain.WINOGRAD:
            return False
        if first.kind == chain.DEPTHWISE:  # which is cheap to run again
            return second.is_pointwise
        if not self.needs_grad:  # nothing runs again, so it only remains to store the narrower tensors
            return first.outputs > first.inputs
        return second.kind == chain.DEPTHWISE and before.is_remade_expansion

    @property
    def _exceeds_cache(self) -> bool:
        return math.prod(self.shape) * self.dtype.itemsize >= _CACHE_BYTES

    @property
    def is_remade_expansion(self) -> bool:
        """Whether this is a widening 1x1 convolution whose output is made again wherever it is needed."""
        window = self.window
        is_cheap = window.inputs <= _MOST_INPUTS_TO_REMAKE and math.prod(self.shape) >= _FEWEST_VALUES_TO_REMAKE
        return window.is_pointwise and window.outputs >= 2 * window.inputs and (is_cheap or self._exceeds_cache)

    @property
    def is_remade_depthwise(self) -> bool:
        """Whether this is the depthwise layer after such an expansion, and its output is made again too."""
        return self.needs_grad and self.window.kind == chain.DEPTHWISE and self.length == 2 and self._exceeds_cache

    def compute(self) -> Tensor:
        return chain.run_chain(*chain_to(self), self.dtype)


def is_pending(node: Node, kind: type[Kind]) -> TypeGuard[Kind]:
    """Return whether a node is of this kind, and not computed yet."""
    return type(node) is kind and node.value is None


def chain_to(node: Node) -> tuple[Tensor, list[Layer]]:
    """Return the nearest tensor before a node, and the layers that lead from there to it."""
    layers = []
    while is_pending(node, Windowed):
        source = node.source
        transform = Transform()
        if is_pending(source, Transformed):
            transform, source = source.transform, source.source
        layers.append(Layer(transform, node.window, node.weight, node.bias))
        node = source
    return node.tensor(), layers[::-1]


def with_batch_statistics(node: Windowed, running: Running, norm: Transform) -> Node:
    """Return a batch norm of a window that is not computed yet. It must know all of that, but need not store it."""
    if node.is_remade_expansion:
        assert node.weight is not None
        node.length = 1  # its source is computed now, so its chain begins there
        moments = moments_after(node.source.tensor(), node.weight, node.bias, running)
        return Transformed(node, norm._replace(moments=moments))
    if node.is_remade_depthwise:
        moments = chain.measure(*chain_to(node), node.dtype, running)
        return Transformed(node, norm._replace(moments=moments, owns_moments=True))
    y, moments = chain.run_with_moments(*chain_to(node), node.dtype, running)
    node.settle(y)
    return Transformed(node, norm._replace(moments=moments))
