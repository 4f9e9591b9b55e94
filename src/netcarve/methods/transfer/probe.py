"""A linear probe: ridge regression on a network's frozen features, scored by leave-one-out cross-validation."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.engine import create_supervised_evaluator, single_process
from netcarve.engine.placement import to_channels_last
from netcarve.kernels import accelerated
from netcarve.tasks import Task
from netcarve.training.context import Context
from netcarve.training.evaluation import batch_norms

_PENALTIES = (0.03, 0.1, 0.3, 1, 3, 10)  # times the mean squared singular value
_LOGIT_SCALE = 6  # turns a fit to one-hot rows into scores of the usual size


class Probe(NamedTuple):
    accuracy: float
    error: float  # the mean squared distance from the targets
    weight: Tensor
    bias: Tensor


def probe_pictures(classes: int, pictures: int) -> int:
    """Return how many of the training pictures a probe is fitted to."""
    return min(pictures, max(600, min(5 * classes, 4000)))


def ridge(features: Tensor, labels: Tensor, counts: Tensor, task: Task) -> Probe:
    """Fit a probe with the penalty that has the least leave-one-out error. A picture weighs as much as its count."""
    x = features.double()
    y = task.encode(labels).double()
    shares = (counts / counts.sum()).double()
    roots = shares.sqrt()[:, None]
    mean_x = shares @ x
    mean_y = shares @ y
    u, singular, v = torch.linalg.svd(roots * (x - mean_x), full_matrices=False)
    projected = u.T @ (roots * (y - mean_y))
    probes = []
    for penalty in _PENALTIES:
        damped = singular / (singular.square() + penalty * singular.square().mean() + 1e-12)
        fitted = u @ ((damped * singular)[:, None] * projected) / roots
        # Dividing by one minus the leverage gives the residual that a picture would have if it were left out.
        leverage = shares + u.square() @ (damped * singular)
        residuals = (y - mean_y - fitted) / (1 - leverage)[:, None]
        accuracy = shares @ task.correct(y - residuals, labels).double()
        error = shares @ residuals.square().sum(1)
        weight = _LOGIT_SCALE * v.T @ (damped[:, None] * projected)
        bias = _LOGIT_SCALE * mean_y - mean_x @ weight
        probes.append(Probe(float(accuracy), float(error), weight.T.float(), bias.float()))
    return min(probes, key=lambda fit: fit.error)


def probe(body: nn.Module, context: Context) -> Probe:
    """Fit a probe to a headless network's features of training pictures, with batch statistics as in training."""
    feed = context.train.some(probe_pictures(len(context.task.classes), len(context.train)))
    # A balanced feed repeats pictures. Each is run once, and weighs as often as it occurs.
    _, first_positions, counts = np.unique(feed.split.rows, return_index=True, return_counts=True)
    order = np.argsort(first_positions)
    positions = first_positions[order]
    pieces = max(1, len(positions) // (2 * context.memory.micro_batch))
    to_channels_last(body, feed.device)
    evaluator = create_supervised_evaluator(body, amp_mode=context.runtime.amp_mode)
    with single_process(), accelerated(body), evaluator.stepping() as step:
        for norm in batch_norms(body):
            norm.training = True
        features = torch.cat([step(feed.plain(piece))[0] for piece in np.array_split(positions, pieces)])
    labels = torch.from_numpy(feed.split.labels[positions])
    return ridge(features.float().cpu(), labels, torch.from_numpy(counts[order]), context.task)
