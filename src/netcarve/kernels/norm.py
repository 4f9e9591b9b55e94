"""Batch norm fused with its activation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from netcarve.kernels.library import call, channels_last, empty, suits

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # in the order of the enum in norm.c
    "identity": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "relu6": F.relu6,
}


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "identity",
) -> Tensor:
    """Compute `F.batch_norm`, whose arguments these are, followed by one of `ACTIVATIONS`."""
    vectors = [vector for vector in (mean, variance, weight, bias) if vector is not None]
    if (
        suits(x, *vectors)
        and all(vector.shape == x.shape[1:2] and vector.is_contiguous() for vector in vectors)
        and (x.numel() > x.shape[1] if training else not torch.is_grad_enabled())
    ):
        settings = (float(momentum), float(eps), training, list(ACTIVATIONS).index(activation))
        return _BatchNorm.apply(channels_last(x), weight, bias, (mean, variance), settings)
    return ACTIVATIONS[activation](F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps))


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, running: tuple, settings: tuple
    ) -> Tensor:
        channels = x.shape[1]
        rows = x.numel() // channels
        y = empty(*x.shape)
        stats = x.new_empty(2, channels)
        call("norm", x, y, weight, bias, *running, stats, *settings, rows, channels)
        ctx.save_for_backward(x, weight, bias, stats)
        ctx.sizes = (settings[-1], rows, channels)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, stats = ctx.saved_tensors
        dx = empty(*x.shape)
        sums = torch.empty_like(stats)  # the gradients of the bias and of the weight
        call("norm_backward", x, channels_last(dy), dx, weight, bias, stats, sums, *ctx.sizes)
        return dx, None if weight is None else sums[1], None if bias is None else sums[0], None, None
