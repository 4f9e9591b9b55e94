"""Checks each heavy operation of a pass by itself, against the CPU's float32 on the very same inputs.

Unlike a comparison of whole passes, this is not blurred by the rounding of the layers before.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from netcarve.engine import nested

_CHECKED = ("aten::convolution", "aten::native_batch_norm", "pool2d", "aten::mm", "aten::addmm", "aten::bmm")


class OperationCheck(TorchDispatchMode):
    """Within its block, `worst` is the largest relative error of an operation in bfloat16. Each form is tried once."""

    def __init__(self) -> None:
        super().__init__()
        self.worst = 0.0
        self._tried: set[str] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (any(part in function.name() for part in _CHECKED) and self._is_new(function, args)):
            return function(*args, **kwargs)
        expected = function(*nested.map_tensors(_plain_copy, args), **kwargs)
        result = function(*args, **kwargs)
        for found, right in zip(nested.tensors_in(result), nested.tensors_in(expected)):
            if found.dtype == torch.bfloat16 and found.shape == right.shape:
                error = (_plain_copy(found) - right).norm() / right.norm().clamp(min=1e-6)
                self.worst = max(self.worst, float(error.nan_to_num(torch.inf, torch.inf)))
        return result

    def _is_new(self, function: Any, args: tuple) -> bool:
        if not any(x.dtype == torch.bfloat16 for x in nested.tensors_in(args)):
            return False
        form = repr((function, nested.map_tensors(lambda x: (x.shape, x.stride()), args)))
        is_new = form not in self._tried
        self._tried.add(form)
        return is_new


def _plain_copy(x: Tensor) -> Tensor:
    dtype = torch.float32 if x.is_floating_point() else x.dtype
    return x.cpu().to(dtype, copy=True, memory_format=torch.contiguous_format)
