"""The batch statistics after a 1x1 convolution, found from its input without running it.

For weights W and an input of mean m and covariance C, the means are W m and the variances the diagonal of W C W'.
So a widening convolution's output need not exist before its batch norm is known.
"""

from typing import Any

import torch
from torch import Tensor

from netcarve.kernels.chain import DENSE, Layer, Running, Transform, Window, run_chain
from netcarve.kernels.library import call, channels_last, instruction_set, kernel_backward


def moments_after(x: Tensor, weight: Tensor, bias: Tensor | None, running: Running) -> Tensor:
    """Return the means and the variances of `F.conv2d(x, weight, bias)` as two rows, and move the running ones."""
    moments = _Moments.apply(channels_last(x), weight, bias)
    if running.mean is not None and running.variance is not None:
        pixels = x.numel() // x.shape[1]
        mean, variance = moments.detach()
        running.mean.data.lerp_(mean, running.momentum)
        running.variance.data.lerp_(variance * (pixels / (pixels - 1)), running.momentum)
    return moments


class _Moments(torch.autograd.Function):
    """It computes in float64, which autocast leaves alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        channels = x.shape[1]
        mean = x.new_empty(channels, dtype=torch.float64)
        covariance = mean.new_empty(channels, channels)
        call("covariance", x, x.dtype == torch.bfloat16, mean, covariance, x.numel() // channels, channels)
        matrix = weight.flatten(1).double()
        projected = matrix @ covariance
        ctx.kernels = instruction_set()
        ctx.save_for_backward(x, matrix, mean, projected)
        means = matrix @ mean if bias is None else matrix @ mean + bias
        return torch.stack([means, (projected * matrix).sum(1).clamp_(min=0)]).float()

    @staticmethod
    @kernel_backward
    def backward(ctx: Any, dmoments: Tensor) -> tuple[Tensor | None, ...]:
        x, matrix, mean, projected = ctx.saved_tensors
        dmeans, dvariances = dmoments.double()
        dx = dweight = None
        if ctx.needs_input_grad[0]:  # itself a 1x1 convolution, of x less its mean
            pixels = x.numel() // x.shape[1]
            weight = (matrix.T * (dvariances * (2 / pixels))) @ matrix
            centre = Transform(running=(mean.float(), torch.ones_like(mean, dtype=torch.float32)))
            window = Window.copying(x.shape)._replace(kind=DENSE)
            dx = run_chain(x, [Layer(centre, window, weight.float(), (dmeans @ matrix / pixels).float())], x.dtype)
        if ctx.needs_input_grad[1]:
            dweight = torch.addr(2 * dvariances[:, None] * projected, dmeans, mean).float()[:, :, None, None]
        return dx, dweight, dmoments[0] if ctx.needs_input_grad[2] else None
