"""Refits each layer that has lost input channels, so that it gives what it gave with them.

The lost channels are predicted from those that stay, by least squares, and the prediction is folded into the
layer's weights. That needs only the moments of the whole network's channels, and no pass over the pictures.
"""

import torch
from torch import Tensor, nn

from netcarve.methods.transfer.importance import Moments
from netcarve.models.cuts.building import Builder

_RIDGE = 0.1  # on the correlations, for as many rows as channels. It falls as the rows grow.
_LEAST_RIDGE = 1e-3


@torch.no_grad()
def repair(builder: Builder, moments: dict[str, Moments]) -> None:
    """Refit the layers of a freshly built body."""
    for step in builder.trace.path(builder.cut)[:-1]:
        if not step.reads_all_channels:
            continue
        inputs, outputs = builder.kept_channels(step)
        weight = step.weights["weight"]
        if len(inputs) < weight.shape[1]:
            refit(builder.layers[step.name], weight[outputs], inputs, moments[step.name])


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
