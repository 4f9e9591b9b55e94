"""Muon's Newton-Schulz iteration on a CPU, for all of a network's filters in one call. Its twin is in muon.py."""

import array
from collections.abc import Sequence

import torch
from torch import Tensor

from netcarve.kernels.library import PLAIN, call, instruction_set, is_cpu_float32

_MOST_SHARES = 2  # a filter with more than so many threads' share of the work is left to PyTorch, which divides it


def orthogonalise_in_place(filters: Sequence[Tensor], quintic: Sequence[float], iterations: int) -> list[int]:
    """Orthogonalise filters as matrices with a row for each output. Return the indices of those that were left out."""
    if instruction_set() == PLAIN:
        return list(range(len(filters)))
    costs = [_cost(tensor) for tensor in filters]
    loads = [0] * torch.get_num_threads()
    most = _MOST_SHARES * sum(costs) / len(loads)
    records = array.array("Q")
    left_out = []
    for index in sorted(range(len(filters)), key=costs.__getitem__, reverse=True):
        tensor = filters[index]
        if 0 < costs[index] <= most and is_cpu_float32(tensor) and tensor.is_contiguous():
            thread = loads.index(min(loads))
            loads[thread] += costs[index]
            records.extend((tensor.data_ptr(), len(tensor), tensor.numel() // len(tensor), thread))
        else:
            left_out.append(index)
    call("orthogonalise", records, len(filters) - len(left_out), *quintic, iterations)
    return sorted(left_out)


def _cost(tensor: Tensor) -> int:
    """Return about four times the multiplications for one filter."""
    side, other = sorted([tensor.shape[0], tensor.shape[1:].numel()])
    return side * side * (6 * other + 40 * side)
