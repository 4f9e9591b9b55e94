"""Import this module to run a script that was written in 2020, for the PyTorch of then and an NVIDIA card.

From then on, in the importing thread:

- `view` copies where it must. A comparison used to give a contiguous tensor, and the top-5 accuracy of most scripts of
  that time depends on that.
- Without a CUDA card, `cuda` leaves a tensor or a model where it is.
"""

from typing import Any

import torch
from torch import Tensor

from netcarve.kernels.views import CopyingViews


class _OldPyTorch(CopyingViews):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is Tensor.cuda and not torch.cuda.is_available():
            return args[0]
        return super().__torch_function__(function, types, args, kwargs)


_OldPyTorch().__enter__()
