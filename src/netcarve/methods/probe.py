"""Judges a network's features with no training: a ridge classifier on them, scored by leaving one picture out."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.data.batches import Feed
from netcarve.engine import create_supervised_evaluator, single_process
from netcarve.engine.placement import to_channels_last
from netcarve.kernels import accelerated
from netcarve.methods.context import Context

_PENALTIES = (0.03, 0.1, 0.3, 1, 3, 10)  # times the mean squared singular value
_LOGITS = 6  # turns a fit to one-hot rows into scores of the usual size


class Probe(NamedTuple):
    accuracy: float
    error: float  # squared, against one-hot rows
    weight: Tensor
    bias: Tensor


def pictures_for(classes: int, pictures: int) -> int:
    return min(pictures, max(600, min(5 * classes, 4000)))


def ridge(features: Tensor, labels: Tensor, counts: Tensor, classes: int) -> Probe:
    """A picture weighs as much as its count. The penalty is the one with the least error."""
    x, y, shares = features.double(), nn.functional.one_hot(labels, classes).double(), (counts / counts.sum()).double()
    centre, prior, roots = shares @ x, shares @ y, shares.sqrt()[:, None]
    u, singular, v = torch.linalg.svd(roots * (x - centre), full_matrices=False)
    projected, fits = u.T @ (roots * (y - prior)), []
    for penalty in _PENALTIES:
        damped = singular / (singular.square() + penalty * singular.square().mean() + 1e-12)
        leverage = shares + u.square() @ (damped * singular)
        residuals = (y - prior - u @ ((damped * singular)[:, None] * projected) / roots) / (1 - leverage)[:, None]
        right, weight = ((y - residuals).argmax(1) == labels).double(), _LOGITS * v.T @ (damped[:, None] * projected)
        bias = _LOGITS * prior - centre @ weight
        fits.append(
            Probe(float(shares @ right), float(shares @ residuals.square().sum(1)), weight.T.float(), bias.float())
        )
    return min(fits, key=lambda fit: fit.error)


def probe(body: nn.Module, context: Context, classes: int) -> Probe:
    """On training pictures alone. Each batch is normalised by its own statistics, as it is in training."""
    some: Feed = context.train.some(pictures_for(classes, len(context.train)))
    _, places, counts = np.unique(some.split.rows, return_index=True, return_counts=True)  # a balanced feed repeats
    order = np.argsort(places)
    pieces = max(1, min(len(places) // (2 * context.memory.micro_batch), len(places) // 2))
    norms = [module for module in to_channels_last(body, some.device).modules() if isinstance(module, nn.BatchNorm2d)]
    evaluator = create_supervised_evaluator(body, amp_mode=context.runtime.amp_mode)
    with single_process(), accelerated(body), evaluator.stepping() as step:
        for norm in norms:
            norm.training = True
        features = (
            torch.cat([step(some.plain(part))[0] for part in np.array_split(places[order], pieces)]).float().cpu()
        )
    return ridge(features, torch.from_numpy(some.split.labels[places[order]]), torch.from_numpy(counts[order]), classes)
