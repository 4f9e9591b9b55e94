"""A linear probe: ridge regression on a network's frozen features, scored by leave-one-out cross-validation."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.engine import create_supervised_evaluator, single_process
from netcarve.engine.placement import to_training_layout
from netcarve.kernels import accelerated
from netcarve.tasks import Task
from netcarve.training.context import Context
from netcarve.training.evaluation import batch_norms

_PENALTIES = (0.03, 0.1, 0.3, 1, 3, 10)  # times the mean squared singular value


class Sample(NamedTuple):
    features: Tensor
    labels: Tensor
    counts: Tensor  # how often each picture occurs


class Fit(NamedTuple):
    residuals: Tensor  # of each picture, when it is left out
    error: float
    weight: Tensor
    bias: Tensor


class Probe(NamedTuple):
    accuracy: float
    error: float  # the mean squared distance from the targets
    weight: Tensor
    bias: Tensor


def probe_pictures(classes: int, pictures: int) -> int:
    """Return how many of the training pictures a probe is fitted to."""
    return min(pictures, max(600, min(5 * classes, 4000)))


def fitting_bytes(classes: int, pictures: int) -> int:
    """Return about how much memory fitting a probe takes beside the features: eight doubles for each output."""
    return 64 * classes * probe_pictures(classes, pictures)


def least_squares(
    features: Tensor, targets: Tensor, counts: Tensor, scale: float = 1, groups: np.ndarray | None = None
) -> Fit:
    """Fit a linear layer with the penalty that has the least leave-one-out error. A picture weighs as its count.

    The layer gives `scale` times the targets. Pictures that share a number in `groups` are left out together.
    """
    x = features.double()
    y = targets.double()
    shares = (counts / counts.sum()).double()
    roots = shares.sqrt()[:, None]
    mean_x = shares @ x
    mean_y = shares @ y
    centred = roots * (x - mean_x)
    u, squares = _left_singular(centred)
    projected = u.T @ (roots * (y - mean_y))
    blocks = [] if groups is None else _groups_by_size(groups)

    def leave_one_out(penalty: float) -> tuple[float, Tensor, Tensor]:
        damping = 1 / (squares + penalty * squares.mean() + 1e-12)
        fitted = u @ ((damping * squares)[:, None] * projected) / roots
        # Dividing by one minus the leverage gives the residual that a picture would have if it were left out.
        leverage = shares + u.square() @ (damping * squares)
        residuals = (y - mean_y - fitted) / (1 - leverage)[:, None]
        for rows in blocks:  # for a group, its block of the hat matrix takes the leverage's place
            hat = roots[rows] @ roots[rows].mT + (u[rows] * (damping * squares)) @ u[rows].mT
            remainder = (1 + 1e-9) * torch.eye(rows.shape[1], dtype=hat.dtype) - hat
            residuals[rows] = (
                torch.linalg.solve(remainder, roots[rows] * (y[rows] - mean_y - fitted[rows])) / roots[rows]
            )
        return float(shares @ residuals.square().sum(1)), residuals, damping

    error, residuals, damping = min(map(leave_one_out, _PENALTIES), key=lambda fit: fit[0])
    weight = scale * centred.T @ (u @ (damping[:, None] * projected))
    return Fit(residuals, error, weight.T, scale * mean_y - mean_x @ weight)


def _groups_by_size(groups: np.ndarray) -> list[Tensor]:
    """Return, for each size from two up, the rows of the groups of that size as a matrix. One group of all is none."""
    order = np.argsort(groups, kind="stable")
    _, members, counts = np.unique(groups[order], return_inverse=True, return_counts=True)
    sizes = [size for size in np.unique(counts).tolist() if 1 < size < len(groups)]
    return [torch.from_numpy(order[counts[members] == size].reshape(-1, size)) for size in sizes]


def _left_singular(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the left singular vectors and the squared singular values, for a wide matrix from its Gram matrix."""
    if len(matrix) < matrix.shape[1]:
        squares, u = torch.linalg.eigh(matrix @ matrix.T)
        return u, squares.clamp(min=0)
    u, singular, _ = torch.linalg.svd(matrix, full_matrices=False)
    return u, singular.square()


def ridge(features: Tensor, labels: Tensor, counts: Tensor, task: Task, groups: np.ndarray | None = None) -> Probe:
    """Fit a probe to the labels. It is never scored on a picture whose group it was fitted to."""
    targets = task.encode(labels).double()
    fit = least_squares(features, targets, counts, task.probe_scale, groups)
    accuracy = (counts / counts.sum()).double() @ task.correct(targets - fit.residuals, labels).double()
    return Probe(max(0.0, float(accuracy)), fit.error, fit.weight.float(), fit.bias.float())


def features_of(body: nn.Module, context: Context, count: int, batch_stats: bool) -> Sample:
    """Run a headless network on `count` training pictures. `batch_stats` recalibrates its batch norms on each batch."""
    feed = context.train.some(count)
    # A balanced feed repeats pictures. Each is run once, and weighs as often as it occurs.
    _, first_positions, counts = np.unique(feed.split.rows, return_index=True, return_counts=True)
    order = np.argsort(first_positions)
    positions = first_positions[order]
    pieces = max(1, len(positions) // (2 * context.memory.micro_batch))
    to_training_layout(body, feed.device)
    evaluator = create_supervised_evaluator(body, amp_mode=context.runtime.amp_mode)
    with single_process(), accelerated(body), evaluator.stepping() as step:
        for norm in batch_norms(body):
            norm.training = batch_stats
        features = torch.cat([step(feed.plain(piece))[0] for piece in np.array_split(positions, pieces)])
    labels = torch.from_numpy(feed.split.targets[positions])
    return Sample(features.float().cpu(), labels, torch.from_numpy(counts[order]))
