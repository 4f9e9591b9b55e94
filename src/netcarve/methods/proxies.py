"""Zero-cost scores of a freshly initialised network. Higher is better."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netcarve.engine.nested import map_tensors
from netcarve.outputs import class_scores

# NASWOT was defined for ReLU. Its smooth relatives bend at the same place.
_RELUS = {F.relu, F.relu_, torch.relu, Tensor.relu, Tensor.relu_}
_ACTIVATIONS = _RELUS | {F.relu6, F.hardtanh, F.leaky_relu, F.silu, F.gelu, F.hardswish}


class _ActivationPatterns(TorchFunctionMode):
    """Records each activation's autograd node, and on how many of its units each two pictures have the same sign."""

    def __init__(self, pictures: int) -> None:
        super().__init__()
        self.pictures = pictures
        self.agreements: list[tuple[Any, Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function not in _ACTIVATIONS or args[0].ndim == 0 or len(args[0]) % self.pictures:
            return function(*args, **(kwargs or {}))
        signs = (args[0].detach() > 0).reshape(self.pictures, -1).float().mul_(2).sub_(1)
        output = function(*args, **(kwargs or {}))
        self.agreements.append((output.grad_fn, ((signs @ signs.T).cpu().double() + signs.shape[1]) / 2))
        return output


def _autograd_nodes(output: Tensor) -> set[Any]:
    """Return the nodes that `output` depends on."""
    nodes = set()
    stack = [output.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return nodes


def naswot(network: nn.Module, x: Tensor) -> float:
    """Return the log-determinant of how many activations each two pictures agree on (Mellor et al., 2021)."""
    with torch.enable_grad(), _ActivationPatterns(len(x)) as patterns:
        output = class_scores(network.train()(x.clone().requires_grad_().clone()))
    nodes = _autograd_nodes(output)
    kernel = sum((part for node, part in patterns.agreements if node in nodes), torch.zeros(len(x), len(x)).double())
    is_singular = torch.linalg.matrix_rank(kernel, hermitian=True) < len(x)
    return -torch.inf if is_singular else float(torch.linalg.slogdet(kernel)[1])


def _to_double(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def synflow(network: nn.Module, x: Tensor) -> float:
    """Return the sum, over all layers and the paths through them, of the product of a path's absolute weights.

    This is Tanaka et al., 2020. It reads only the shape of `x`, and leaves the network's weights changed.
    """
    network.cpu().double().eval()
    with torch.enable_grad(), ExitStack() as hooks:
        for parameter in network.parameters():
            parameter.detach().abs_()
        for layer in network.modules():
            if next(layer.parameters(recurse=False), None) is not None:  # the network may cast to float32 itself
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: map_tensors(_to_double, inputs)))
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                hooks.enter_context(layer.register_forward_hook(lambda _, inputs, __: inputs[0].clone()))
        total = class_scores(network(torch.ones(1, *x.shape[1:], dtype=torch.float64))).sum()
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
        weights = [layer.weight for layer in layers if layer.weight.requires_grad]
        gradients = torch.autograd.grad(total, weights, allow_unused=True) if weights and total.requires_grad else ()
    return sum(float((w.detach() * g).abs().sum()) for w, g in zip(weights, gradients) if g is not None)
