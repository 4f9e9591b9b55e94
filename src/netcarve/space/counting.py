"""What a network costs."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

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
    with ExitStack() as stack:  # the counter cannot see into attention's fused forms
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            network(like.new_zeros(1, *input_shape))
    return Cost(sum(p.numel() for p in network.parameters()), counter.get_total_flops() // 2)
