"""The optimizers that a recipe can name. The trainer sets their learning rate before every step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from netcarve.training.muon import Muon
from netcarve.training.recipe import Recipe


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def can_fuse(parameters: list[nn.Parameter]) -> bool:
    """Return whether to use PyTorch's fused optimizers on the device of these parameters."""
    return parameters[0].device.type != "mps"


def _muon(model: nn.Module, recipe: Recipe) -> Optimizer:
    optimizer = Muon(model)
    filters = optimizer.param_groups[0]
    filters["lr_scale"] *= recipe.filter_rate
    return optimizer


def _adam(model: nn.Module, recipe: Recipe) -> Optimizer:
    return torch.optim.Adam(trainable(model), betas=(0.9, 0.99), fused=True)


def _sgd(model: nn.Module, recipe: Recipe) -> Optimizer:
    weights = trainable(model)
    optimizer = torch.optim.SGD(
        weights, recipe.rate, recipe.momentum, weight_decay=recipe.weight_decay, fused=can_fuse(weights)
    )
    return _with_momentum(optimizer, weights)


def _with_momentum(sgd: Optimizer, weights: list[nn.Parameter]) -> Optimizer:
    for weight in weights:  # the fused form needs a buffer for all or for none
        sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd


def _sgd_no_bias_decay(model: nn.Module, recipe: Recipe) -> Optimizer:
    """SGD whose weight decay spares biases and batch norms."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    weights = list(model.parameters())
    if weights[0].is_cpu or not can_fuse(weights):  # on a card, only the fused form can skip an update without a copy
        return torch.optim.SGD(groups, recipe.rate, recipe.momentum)
    return _with_momentum(torch.optim.SGD(groups, recipe.rate, recipe.momentum, fused=True), weights)


def load_part(part: Any, saved: dict[str, Any]) -> None:
    """Load the state of a module, an optimizer or anything else that has one."""
    if isinstance(part, Optimizer):
        _load_optimizer(part, saved)
    else:
        part.load_state_dict(saved)


def _load_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Load a state that may come from another device, where the optimizer was fused or not, or the layout differed."""
    made = {parameter: state for parameter, state in optimizer.state.items() if state}
    groups = [
        stored | {key: own[key] for key in ("fused", "foreach") if key in own}
        for stored, own in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    optimizer.load_state_dict(saved | {"param_groups": groups})
    for parameter, state in made.items():
        optimizer.state[parameter] = state | optimizer.state[parameter]
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if parameter.ndim == 4 and isinstance(value, Tensor) and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter).copy_(value)  # a fused step pairs values by their address


OPTIMIZERS: dict[str, Callable[[nn.Module, Recipe], Optimizer]] = {
    "muon": _muon,
    "adam": _adam,
    "sgd": _sgd,
    "sgd_no_bias_decay": _sgd_no_bias_decay,
}
