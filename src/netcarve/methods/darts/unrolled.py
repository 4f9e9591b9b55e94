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
    with learning(logits, True), learning(weights, False):
        return backward(held)


def _taken(parameters: list[nn.Parameter]) -> list[Tensor]:
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    for parameter in parameters:
        parameter.grad = None
    return gradients


def second_order(
    backward: Backward, held: Any, logits: list[nn.Parameter], batch: Any, model: nn.Module, sgd: torch.optim.Optimizer
) -> Tensor:
    """`batch` is the one that `sgd` trains on next. The weights and the batch-norm statistics end as they were."""
    groups = [(group, [p for p in group["params"] if p.requires_grad]) for group in sgd.param_groups]
    weights = [weight for _, members in groups for weight in members]
    values = [weight.detach() for weight in weights]
    original, rate = Snapshot(values), sgd.param_groups[0]["lr"]

    def gradient_at(sign: int) -> list[Tensor]:
        original.restore()
        torch._foreach_add_(values, nudge, alpha=sign)
        with scratch_random(values[0].device):  # both sides drop the same units
            first_order(backward, batch, logits, weights)
        return _taken(logits)

    sgd.zero_grad()
    try:
        with scratch_buffers(model):
            with learning(logits, False):
                backward(batch)
            for group, members in groups:
                _virtual_step(members, group, sgd)
            with learning(logits, True):
                loss = backward(held)
            direct, nudge = _taken(logits), _taken(weights)
            epsilon = _RADIUS / nn.utils.get_total_norm(nudge).clamp(min=1e-12)
            torch._foreach_mul_(nudge, epsilon)
            for row, straight, ahead, behind in zip(logits, direct, gradient_at(1), gradient_at(-1)):
                row.grad = straight - rate * (ahead - behind) / (2 * epsilon)
    finally:
        original.restore()
        sgd.zero_grad()
    return loss


def _virtual_step(weights: list[nn.Parameter], group: dict[str, Any], sgd: torch.optim.Optimizer) -> None:
    if not weights:
        return
    values, update = [weight.detach() for weight in weights], _taken(weights)
    moving = [
        (step, m) for step, w in zip(update, weights) if (m := sgd.state.get(w, {}).get("momentum_buffer")) is not None
    ]
    if moving:
        torch._foreach_add_([step for step, _ in moving], [m for _, m in moving], alpha=group["momentum"])
    torch._foreach_add_(update, values, alpha=group.get("weight_decay", 0))
    torch._foreach_add_(values, update, alpha=-group["lr"])
