"""Compares a module under `accelerated` with the same module in plain float64."""

import copy

import torch
from torch import nn

from netcarve import kernels


def grad_functions(y):
    """Return the names of the autograd nodes that lead to a tensor, but for those of the leaves."""
    seen, waiting = set(), [y.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    names = (type(node).__name__ for node in seen)
    return sorted(name.split("Backward")[0] for name in names if name != "AccumulateGrad")


def randomised(module):
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.running_var):
                if tensor is not None:
                    tensor.data.uniform_(0.5, 2.5)
            for tensor in (layer.bias, layer.running_mean):
                if tensor is not None:
                    tensor.data.normal_()
    return module


def one_pass(module, x, bfloat16=False):
    """Return the output, and then every gradient and buffer."""
    x = x.detach().requires_grad_(x.requires_grad)
    with torch.autocast("cpu", enabled=bfloat16):
        y = module(x * 1)
    leaves = [tensor for tensor in (x, *module.parameters()) if tensor.requires_grad]
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    gradients = torch.autograd.grad(y, leaves, upstream, materialize_grads=True) if y.requires_grad else ()
    return [y, *gradients, *module.buffers()]


def distance(found, expected, order):
    """Return the largest error of any tensor, relative to its size or, if it is all but zero, to the others'."""
    assert [tensor.shape for tensor in found] == [tensor.shape for tensor in expected]
    sizes = [float(torch.linalg.vector_norm(tensor.detach().double(), order)) for tensor in expected]
    errors = [float(torch.linalg.vector_norm((a.double() - b).detach(), order)) for a, b in zip(found, expected)]
    return max(
        error / max(size, max(sizes) / 20, 1e-9) if error >= 0 else torch.inf for error, size in zip(errors, sizes)
    )


def agree(module, shape, threads=1, bfloat16=False, input_grad=True):
    """Assert that the kernels give a module's outputs, gradients and statistics. Return the autograd nodes that ran.

    Rounding now and then tips a ReLU or a maximum. A fault shows for every input, so a few are tried.
    """
    errors = []
    for seed in range(3):
        torch.manual_seed(seed)
        x = (torch.randn(shape) + 0.5).requires_grad_(input_grad)
        mine = copy.deepcopy(randomised(module))
        torch.set_num_threads(threads)
        with kernels.accelerated(mine):
            found = one_pass(mine, x, bfloat16)
        torch.set_num_threads(1)  # with more threads than free cores, the reference's many small steps mostly wait
        expected = one_pass(copy.deepcopy(module).double(), x.double())
        if bfloat16:  # PyTorch's own error tells what the precision allows
            theirs = one_pass(copy.deepcopy(module), x, bfloat16=True)
            assert found[0].dtype == theirs[0].dtype
            errors.append(distance(found, expected, 2) / max(0.02, 2 * distance(theirs, expected, 2)))
        else:
            errors.append(distance(found, expected, torch.inf) / 2e-4)
        if errors[-1] < 1:
            return grad_functions(found[0])
    raise AssertionError(f"The errors are {errors} times what is allowed.")
