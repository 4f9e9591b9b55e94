"""Two plain layers of cell spaces that PyTorch lacks, and that the kernels recognise."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Zero(nn.Module):
    """The absence of an operation. As a candidate, it competes during a search and is never picked.

    Args:
        stride: The stride of the other candidates, so that its zeros have the shape of their outputs.
    """

    def __init__(self, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x if self.stride == 1 else x[..., :: self.stride, :: self.stride])


class Halve(nn.Module):
    """Halves each side by two 1x1 convolutions, of which the second starts one pixel down and to the right.

    An odd side rounds up, as it does in every other layer with a stride.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(inputs, outputs - outputs // 2, 1, 2, bias=False)
        self.odd = nn.Conv2d(inputs, outputs // 2, 1, 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.even(x), self.odd(F.pad(x, (0, 1, 0, 1))[:, :, 1:, 1:])], 1)
