"""What a network costs."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from netcarve.space.paths import extract


class Cost(NamedTuple):
    """A network's parameters, and its multiply-accumulates for one input."""

    params: int
    macs: int


def cost(model: nn.Module, input_shape: Sequence[int], architecture: Mapping[str, Any] | None = None) -> Cost:
    """Count a network's parameters, and the multiply-accumulates of its convolutions and matrix products.

    Args:
        model: A plain network or a supernet.
        input_shape: The shape of one input, without a batch dimension.
        architecture: The path of a supernet to count, by default the active one.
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
