"""Checks each heavy operation of a pass by itself, against the CPU's float32 on the very same inputs.

Unlike a comparison of whole passes, this is not blurred by the rounding of the layers before.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from netcarve.engine import nested

aten = torch.ops.aten
_NORMS = ("aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm")
_CHECKED = (*_NORMS, "aten::convolution", "pool2d", "aten::mm", "aten::addmm", "aten::bmm")
_NEGLIGIBLE = 0.01  # of an operation's largest result. The gradient of a bias before a batch norm is only rounding.


class OperationCheck(TorchDispatchMode):
    """Within its block, `worst` is the largest relative error of an operation. Each form is tried once."""

    def __init__(self) -> None:
        super().__init__()
        self.worst = 0.0
        self._tried: set[str] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (any(part in function.name() for part in _CHECKED) and self._is_new(function, args)):
            return function(*args, **kwargs)
        plain_args = nested.map_tensors(_plain_copy, args)
        is_norm = "batch_norm" in function.name()
        expected = _plain_batch_norm(function, plain_args) if is_norm else function(*plain_args, **kwargs)
        result = function(*args, **kwargs)
        pairs = [
            (_plain_copy(found), right)
            for found, right in zip(nested.tensors_in(result), nested.tensors_in(expected))
            if found.is_floating_point() and found.shape == right.shape
        ]
        for found, right in pairs:
            least = _NEGLIGIBLE * max(float(other.norm()) for _, other in pairs) + 1e-20
            error = (found - right).norm() / right.norm().clamp(min=least)
            self.worst = max(self.worst, float(error.nan_to_num(torch.inf, torch.inf)))
        return result

    def _is_new(self, function: Any, args: tuple) -> bool:
        form = repr((function, nested.map_tensors(lambda x: (x.shape, x.stride(), x.dtype), args)))
        is_new = form not in self._tried
        self._tried.add(form)
        return is_new


def _plain_batch_norm(function: Any, args: tuple) -> tuple:
    """Return a batch norm's output or its gradients, whichever library computes it. Each saves other statistics."""
    named = dict(zip((argument.name for argument in function._schema.arguments), args))
    x, weight, eps = named["input"], named["weight"], named.get("eps", named.get("epsilon"))
    is_training = named.get("training", named.get("train", True))
    running = (None, None) if is_training else (named["running_mean"], named["running_var"])
    y, mean, inverse_deviation = aten.native_batch_norm(x, weight, named.get("bias"), *running, is_training, 0, eps)
    if "backward" not in function.name():
        return (y,)
    dy = named.get("grad_out", named.get("grad_output"))
    wanted = named.get("output_mask", [True] * 3)
    return aten.native_batch_norm_backward(dy, x, weight, *running, mean, inverse_deviation, is_training, eps, wanted)


def _plain_copy(x: Tensor) -> Tensor:
    dtype = torch.float32 if x.is_floating_point() else x.dtype
    return x.cpu().to(dtype, copy=True, memory_format=torch.contiguous_format)
