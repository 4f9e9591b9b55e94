"""What a network costs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from netcarve.space.paths import extract


class Cost(NamedTuple):
    params: int
    macs: int


def cost(model: nn.Module, input_shape: Sequence[int], architecture: Mapping[str, Any] | None = None) -> Cost:
    """Parameters, and multiply-accumulates of convolutions and matrix products for one input.

    `input_shape` has no batch dimension. A supernet is counted along `architecture`, or its active path.
    """
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    network = extract(model, architecture).eval()
    like = next(network.parameters(), torch.zeros(()))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(like.new_zeros(1, *input_shape))
    return Cost(sum(p.numel() for p in network.parameters()), counter.get_total_flops() // 2)
