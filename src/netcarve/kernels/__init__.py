"""Native CPU kernels. Each function here equals some plain PyTorch code, and falls back to that."""

from netcarve.kernels.convolution import conv2d
from netcarve.kernels.fusion import accelerated
from netcarve.kernels.library import describe, instruction_set, using
from netcarve.kernels.mixture import mixture
from netcarve.kernels.norm import batch_norm
from netcarve.kernels.pool import max_pool

__all__ = ["accelerated", "batch_norm", "conv2d", "describe", "instruction_set", "max_pool", "mixture", "using"]
