"""Runs a chain of layers in one call to C each way. csrc/chain.h says what a layer is."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netcarve.kernels.library import (
    Shape,
    address,
    call,
    channels_last,
    empty,
    instruction_set,
    is_in_pairs,
    kernel_backward,
    padded,
)

COPY, DENSE, DEPTHWISE, WINOGRAD, MAX_POOL, AVERAGE_POOL, MEAN = range(7)  # as in chain.h
LINEAR, RELU, RELU6, SILU, HARDSWISH = range(5)
# The kernel, stride and dilation of the forms in depthwise.c.
DEPTHWISE_FORMS = {
    (kernel, stride, dilation) for kernel, dilation in ((3, 1), (5, 1), (7, 1), (3, 2), (5, 2)) for stride in (1, 2)
}

_PASS = struct.Struct("6qd11Qq")
_PASS_TENSORS = (
    *("x", "y", "residual", "moments", "running_mean", "running_variance"),
    *("dx", "dy", "dy_scale", "dmoments", "inner_dmoments"),
)
_LAYER = struct.Struct("15qd16Q")


class Axis(NamedTuple):
    """How a window moves along the rows or the columns. `padding` comes before the first pixel."""

    size: int
    result: int
    kernel: int = 1
    stride: int = 1
    padding: int = 0


class Window(NamedTuple):
    """A convolution or a pool, without its tensors."""

    kind: int
    inputs: int
    outputs: int
    rows: Axis
    columns: Axis
    dilation: int = 1

    @staticmethod
    def copying(shape: Sequence[int]) -> "Window":
        _, channels, height, width = shape
        return Window(COPY, channels, channels, Axis(height, height), Axis(width, width))

    @property
    def is_pointwise(self) -> bool:
        return self.kind == DENSE and self.rows.kernel == self.rows.stride == 1


class Transform(NamedTuple):
    """What a layer does to its input before its window: `gate * activation(norm(x) + addend)`.

    The norm uses the batch's `moments`, which are a row of means and a row of variances, or else `running` ones.
    If it `owns_moments`, they have no history in autograd, and this layer's backward pass goes through them as well.
    That takes two passes, and a last layer that reads each pixel once.
    """

    moments: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    gate: Tensor | None = None
    addend: Tensor | None = None
    running: tuple[Tensor, Tensor] | None = None
    eps: float = 0.0
    activation: int = LINEAR
    owns_moments: bool = False

    def tensors(self) -> tuple[Tensor | None, ...]:
        """Return those that may have a gradient."""
        return self.moments, self.gamma, self.beta, self.gate, self.addend

    @property
    def has_norm(self) -> bool:
        return self.moments is not None or self.running is not None

    @property
    def is_identity(self) -> bool:
        return not (self.has_norm or self.activation) and self.gate is None and self.addend is None


class Layer(NamedTuple):
    transform: Transform
    window: Window
    weight: Tensor | None = None
    bias: Tensor | None = None

    def tensors(self) -> tuple[Tensor | None, ...]:
        """Return those that may have a gradient, in the order of the gradients in chain.h."""
        moments, gamma, beta, gate, addend = self.transform.tensors()
        return moments, gamma, beta, gate, self.weight, self.bias, addend


_TENSORS = 7  # in `Layer.tensors`
_GATE = 3  # its place among them


class Running(NamedTuple):
    """A batch norm's running statistics, to be moved towards a batch's."""

    mean: Tensor | None
    variance: Tensor | None
    momentum: float


class _Plan(NamedTuple):
    """A chain without the tensors that have gradients."""

    layers: list[tuple[Window, int, float, tuple[Tensor, Tensor] | None]]  # each with its activation, eps and running
    shape: Shape
    dtype: torch.dtype
    owns_moments: bool  # as its last layer does
    stores_output: bool


def run_chain(x: Tensor, layers: Sequence[Layer], dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
    """Return the chain's output plus `residual`, stored as `dtype`. In bfloat16, so may its products be."""
    return _run(x, layers, dtype, residual, None)[0]


def run_with_moments(x: Tensor, layers: Sequence[Layer], dtype: torch.dtype, running: Running) -> tuple[Tensor, Tensor]:
    """Return the chain's output and its moments, and move the running statistics."""
    return _run(x, layers, dtype, None, running)


@torch.no_grad()
def measure(x: Tensor, layers: Sequence[Layer], dtype: torch.dtype, running: Running) -> Tensor:
    """Return the moments of the chain's output, which is not stored, and move the running statistics."""
    return _run(x, layers, dtype, None, running, stores_output=False)[1]


def _run(
    x: Tensor,
    layers: Sequence[Layer],
    dtype: torch.dtype,
    residual: Tensor | None,
    running: Any,
    stores_output: bool = True,
) -> Any:
    last = layers[-1].window
    plan = _Plan(
        [(window, transform.activation, transform.eps, transform.running) for transform, window, _, _ in layers],
        (x.shape[0], last.outputs, last.rows.result, last.columns.result),
        dtype,
        layers[-1].transform.owns_moments,
        stores_output,
    )
    tensors = [tensor for layer in layers for tensor in layer.tensors()]
    inputs: Any = (channels_last(x), None if residual is None else channels_last(residual), *map(_laid_out, tensors))
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
        return _Chain.apply(plan, running, *inputs)
    return _forward(plan, running, None, *inputs)


def _laid_out(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    return channels_last(tensor) if tensor.ndim == 4 else tensor.contiguous()


def _layer_records(plan: _Plan, where: Tensor | None, tensors: Sequence[Any], gradients: Sequence[Any]) -> bytes:
    records = b""
    for index, (window, activation, eps, running) in enumerate(plan.layers):
        own = slice(index * _TENSORS, (index + 1) * _TENSORS)
        mean, *others = map(address, tensors[own])
        variance = mean and mean + 4 * window.inputs
        if running:
            mean, variance = map(address, running)
        sizes = (window.kind, activation, window.inputs, window.outputs, window.dilation, *window.rows, *window.columns)
        records += _LAYER.pack(*sizes, eps, mean, variance, address(where), *others, *map(address, gradients[own]))
    return records


def _pass_record(plan: _Plan, x_dtype: torch.dtype, momentum: float = 0.0, **tensors: Tensor | None) -> bytes:
    """Return a `Pass` of chain.h. The tensors that are not named are null."""
    storage = (x_dtype == torch.bfloat16, plan.dtype == torch.bfloat16, is_in_pairs(plan.dtype))
    pointers = (address(tensors.get(name)) for name in _PASS_TENSORS)
    return _PASS.pack(len(plan.layers), plan.shape[0], *storage, False, momentum, *pointers, 0)


def _forward(
    plan: _Plan, running: Running | None, where: Tensor | None, x: Tensor, residual: Tensor | None, *tensors: Any
) -> tuple[Tensor | None, Tensor | None]:
    y = empty(*plan.shape, dtype=plan.dtype) if plan.stores_output else None
    moments = x.new_empty(2, plan.shape[1], dtype=torch.float32) if running else None
    mean, variance, momentum = running or (None, None, 0.0)
    statistics = {"moments": moments, "running_mean": mean, "running_variance": variance}
    record = _pass_record(plan, x.dtype, momentum, x=x, y=y, residual=residual, **statistics)
    call("chain", record + _layer_records(plan, where, tensors, [None] * len(tensors)))
    return y, moments


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, running: Running | None, x: Tensor, residual: Any, *tensors: Any) -> tuple:
        batch, channels, down, across = plan.shape
        where = None
        if plan.layers[-1][0].kind == MAX_POOL:
            where = x.new_empty((batch, down, across, padded(channels)), dtype=torch.uint8)
        y, moments = _forward(plan, running, where, x, residual, *tensors)
        _, activation, _, running_norm = plan.layers[0]
        needs_x = activation or running_norm or any(tensor is not None for tensor in tensors)
        ctx.plan, ctx.x_shape, ctx.x_dtype = plan, x.shape, x.dtype
        ctx.kernels = instruction_set()
        ctx.save_for_backward(x if needs_x else None, y if running else None, moments, where, *tensors)
        return y, moments

    @staticmethod
    @kernel_backward
    def backward(ctx: Any, dy: Tensor, dmoments: Tensor | None) -> tuple[Tensor | None, ...]:
        x, y, moments, where, *tensors = ctx.saved_tensors
        _, _, wants_dx, wants_residual, *wanted = ctx.needs_input_grad
        dy = channels_last(dy)
        dx = empty(*ctx.x_shape, dtype=ctx.x_dtype) if wants_dx else None
        gradients = [torch.empty_like(tensor) if wants else None for tensor, wants in zip(tensors, wanted)]
        for dgate in gradients[_GATE::_TENSORS]:
            if dgate is not None:
                dgate.zero_()
        plan, dmoments = ctx.plan, _laid_out(dmoments)

        def run_pass(dx: Tensor | None, inner_dmoments: Tensor | None, gradients: Sequence[Any]) -> None:
            given = {"x": x, "y": y, "moments": moments, "dy": dy, "dmoments": dmoments}
            record = _pass_record(plan, ctx.x_dtype, 0.0, dx=dx, inner_dmoments=inner_dmoments, **given)
            call("chain", record + _layer_records(plan, where, tensors, gradients))

        if plan.owns_moments:  # the last layer first, which gives the gradient of its moments, and then all before it
            before, last = gradients[:-_TENSORS], gradients[-_TENSORS:]
            inner_dmoments = torch.empty_like(tensors[-_TENSORS])
            run_pass(None, None, [*[None] * len(before), inner_dmoments, *last[1:]])
            run_pass(dx, inner_dmoments, before + [None] * _TENSORS)
        else:
            run_pass(dx, None, gradients)
        return None, None, dx, dy if wants_residual else None, *gradients
