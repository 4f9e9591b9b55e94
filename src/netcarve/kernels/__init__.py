"""Native CPU kernels. Each function here equals some plain PyTorch code, and falls back to that."""

from netcarve.kernels.functional import batch_norm, conv2d, max_pool
from netcarve.kernels.fusion import accelerated
from netcarve.kernels.library import describe, instruction_set, using
from netcarve.kernels.mixture import mixture

__all__ = ["accelerated", "batch_norm", "conv2d", "describe", "instruction_set", "max_pool", "mixture", "using"]
