"""Second-order DARTS: the logits' gradient after one virtual step of the weights (Liu et al., 2019, equations 7, 8)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.engine.snapshots import Snapshot, scratch_buffers, scratch_random
from netcarve.methods.darts.relaxation import learning

_RADIUS = 0.01  # of the finite difference
Backward = Callable[[Any], Tensor]


def first_order(backward: Backward, held: Any, logits: list[nn.Parameter], weights: list[nn.Parameter]) -> Tensor:
    """Give the logits their gradient on the held-out batch `held`, and return its loss."""
    with learning(logits, True), learning(weights, False):
        return backward(held)


def second_order(
    backward: Backward, held: Any, logits: list[nn.Parameter], batch: Any, model: nn.Module, sgd: torch.optim.Optimizer
) -> Tensor:
    """Give the logits their gradient on the held-out batch `held` after a virtual step, and return its loss.

    `batch` is the one that `sgd` trains on next. The weights and the batch-norm statistics end as they were.
    """
    groups = [(group, [p for p in group["params"] if p.requires_grad]) for group in sgd.param_groups]
    weights = [weight for _, members in groups for weight in members]
    values = [weight.detach() for weight in weights]
    original = Snapshot(values)
    rate = sgd.param_groups[0]["lr"]

    def gradient_at(offset: list[Tensor], sign: int) -> list[Tensor]:
        original.restore()
        torch._foreach_add_(values, offset, alpha=sign)
        with scratch_random(values[0].device):  # both sides drop the same units
            first_order(backward, batch, logits, weights)
        return _pop_gradients(logits)

    sgd.zero_grad()
    try:
        with scratch_buffers(model):
            with learning(logits, False):
                backward(batch)
            for group, members in groups:
                _virtual_step(members, group, sgd)
            with learning(logits, True):
                loss = backward(held)
            gradients = _pop_gradients(logits)
            offset = _pop_gradients(weights)
            epsilon = _RADIUS / nn.utils.get_total_norm(offset).clamp(min=1e-12)
            torch._foreach_mul_(offset, epsilon)
            for row, gradient, plus, minus in zip(logits, gradients, gradient_at(offset, 1), gradient_at(offset, -1)):
                row.grad = gradient - rate * (plus - minus) / (2 * epsilon)
    finally:
        original.restore()
        sgd.zero_grad()
    return loss


def _pop_gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    for parameter in parameters:
        parameter.grad = None
    return gradients


def _virtual_step(weights: list[nn.Parameter], group: dict[str, Any], sgd: torch.optim.Optimizer) -> None:
    """Move the weights as SGD would, but leave its momentum as it is."""
    if not weights:
        return
    values = [weight.detach() for weight in weights]
    updates = _pop_gradients(weights)
    momenta = [sgd.state.get(weight, {}).get("momentum_buffer") for weight in weights]
    if moving := [index for index, momentum in enumerate(momenta) if momentum is not None]:
        torch._foreach_add_([updates[i] for i in moving], [momenta[i] for i in moving], alpha=group["momentum"])
    torch._foreach_add_(updates, values, alpha=group.get("weight_decay", 0))
    torch._foreach_add_(values, updates, alpha=-group["lr"])
