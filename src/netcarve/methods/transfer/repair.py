"""Makes a cut's layers give what they gave in the whole network, from moments alone and with no pass over pictures.

A layer that has lost input channels predicts them from those that stay, by least squares, and the prediction is
folded into its weights. A batch norm takes the statistics of the user's pictures, and makes up for that in its scale
and shift. Without this, training mode would throw away the statistics that the network was trained with, which
costs a backbone's features 10 to 30 points of accuracy.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.methods.transfer.importance import Importance, Moments
from netcarve.models.cuts.building import Builder
from netcarve.training.evaluation import batch_norms

_RIDGE = 0.1  # on the correlations, for as many rows as channels. It falls as the rows grow.
_LEAST_RIDGE = 1e-3


@torch.no_grad()
def repair(builder: Builder, importance: Importance) -> None:
    """Refit the layers of a freshly built body."""
    for step in builder.trace.path(builder.cut)[:-1]:
        if step.kind == "batch_norm" and "weight" in step.weights:
            _, kept = builder.kept_channels(step)
            mean, variance = importance.statistics[step.name]
            _move_statistics(builder.layers[step.name], mean[kept], variance[kept])
        elif step.reads_all_channels:
            inputs, outputs = builder.kept_channels(step)
            weight = step.weights["weight"]
            if len(inputs) < weight.shape[1]:
                refit(builder.layers[step.name], weight[outputs], inputs, importance.moments[step.name])


@torch.no_grad()
def adapt_batch_norms(network: nn.Module, batches: Iterable[Tensor]) -> None:
    """Give the batch norms of an uncut network the statistics of these pictures. It computes what it did before."""
    seen: dict[nn.Module, list[tuple[int, Tensor, Tensor]]] = {}  # each batch's count, mean and variance

    def measure(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        values = inputs[0].movedim(1, -1).flatten(0, -2)
        mean = values.mean(0)
        seen.setdefault(norm, []).append((len(values), mean, (values - mean).square_().mean(0)))

    with ExitStack() as hooks:
        for norm in batch_norms(network):
            hooks.enter_context(norm.register_forward_pre_hook(measure))
        for x in batches:
            network.eval()(x)
    for layer, parts in seen.items():
        total = sum(count for count, _, _ in parts)
        mean = torch.stack([count / total * own_mean for count, own_mean, _ in parts]).sum(0)
        spreads = [count / total * (variance + (own_mean - mean) ** 2) for count, own_mean, variance in parts]
        _move_statistics(layer, mean, torch.stack(spreads).sum(0))


def _move_statistics(norm: Any, mean: Tensor, variance: Tensor) -> None:
    """Give a batch norm other running statistics, and leave what it computes in eval mode as it was."""
    slope = norm.weight / (norm.running_var + norm.eps).sqrt()
    norm.bias.add_(slope * (mean - norm.running_mean))
    norm.weight.copy_(slope * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)


@torch.no_grad()
def refit(layer: nn.Module, full_weight: Tensor, kept: Tensor, moments: Moments) -> None:
    """Add to a layer the work of its lost inputs. `full_weight` has all the inputs, of which the layer has `kept`."""
    is_lost = torch.ones(full_weight.shape[1], dtype=torch.bool)
    is_lost[kept] = False
    lost = full_weight[:, is_lost].movedim(1, -1)
    offsets = moments.mean[is_lost]
    mixing = _regression(moments, kept, is_lost)
    if mixing is not None:
        layer.get_parameter("weight").add_((lost @ mixing.T).movedim(-1, 1))
        offsets = offsets - moments.mean[kept] @ mixing
    if isinstance(layer.bias, Tensor):  # without one, the batch norm that follows makes up for it
        layer.bias.add_((lost @ offsets.nan_to_num()).reshape(len(full_weight), -1).sum(1))


def _regression(moments: Moments, kept: Tensor, is_lost: Tensor) -> Tensor | None:
    """Return the kept x lost matrix that predicts the lost channels, or None if only their means are known."""
    if moments.covariance is None:
        return None
    covariance = moments.covariance[kept]
    among_kept = covariance[:, kept]
    variances = among_kept.diagonal()
    ridge = max(_RIDGE * len(kept) / moments.rows, _LEAST_RIDGE)
    penalties = ridge * (variances + variances.mean()) + 1e-12
    factor, failed = torch.linalg.cholesky_ex(among_kept + penalties.diag())
    return None if failed else torch.cholesky_solve(covariance[:, is_lost], factor)
