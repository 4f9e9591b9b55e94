"""Public functions for single operations through the kernels. `accelerated` finds these in a model by itself."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional as F

from netcarve.kernels.convolution import SAFE_CHANNELS
from netcarve.kernels.fusion import with_kernels

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "relu6": F.relu6,
    "hardswish": F.hardswish,
}


def conv2d(
    x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0, dilation: int = 1, groups: int = 1, pool: int = 1
) -> Tensor:
    """Compute `F.conv2d` without a bias, followed by `max_pool` if `pool` is above 1. Sizes hold for both axes."""
    if weight.shape[2:] == (1, 1) and padding == 0 and stride > 1 and weight.shape[1] < SAFE_CHANNELS:
        x = x[:, :, ::stride, ::stride]  # see `is_unsafe`
        stride = 1

    def convolve(x: Tensor) -> Tensor:
        y = F.conv2d(x, weight, None, stride, padding, dilation, groups)
        return F.max_pool2d(y, pool, ceil_mode=True) if pool > 1 else y

    return with_kernels(convolve, x)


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
    activate = ACTIVATIONS[activation]
    return with_kernels(lambda x: activate(F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)), x)


def max_pool(x: Tensor, window: tuple[int, int]) -> Tensor:
    """Compute `F.max_pool2d(x, window, ceil_mode=True)`."""
    return with_kernels(lambda x: F.max_pool2d(x, window, ceil_mode=True), x)
