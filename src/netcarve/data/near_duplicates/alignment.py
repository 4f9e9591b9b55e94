"""Finds the affine transform that lays one thumbnail over another: a coarse search of poses, then Lucas-Kanade."""

import functools
import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.data.near_duplicates.filters import band, centres, equalised, overlap, sampling_grid, warp

_SKETCH_SIDE = 16
_WINDOW_SIDE = 8
_WINDOW_SHARE = 0.75  # of a side. A window in the middle stays inside the picture in most poses.
_DEGREES = (-24, -12, 0, 12, 24)
_SCALES = (0.82, 1, 1.2)
_SHIFTS = (-0.28, -0.14, 0, 0.14, 0.28)  # of half a side
_QUERIES_AT_ONCE = 32


def sketches(gray: Tensor) -> Tensor:
    """Return each thumbnail's coarse structure, as a vector that `flipped_windows` and `best_poses` take."""
    side = gray.shape[-1]
    return equalised(band(gray, side / 24, side / 7, _SKETCH_SIDE), 2, floor=0.3, noise=0.5).flatten(1)


@functools.cache
def _poses() -> Tensor:
    poses = []
    for degrees, scale, across, down in itertools.product(_DEGREES, _SCALES, _SHIFTS, _SHIFTS):
        cosine, sine = scale * math.cos(math.radians(degrees)), scale * math.sin(math.radians(degrees))
        poses.append([[cosine, -sine, across], [sine, cosine, down], [0, 0, 1]])
    return torch.tensor(poses)


@functools.cache
def _flips() -> Tensor:
    """Return the eight flips and quarter turns. The first changes nothing."""
    flips = [torch.diag(torch.tensor([across, down, 1.0])) for across in (1, -1) for down in (1, -1)]
    return torch.stack([*flips, *(flip[[1, 0, 2]] for flip in flips)])


@functools.cache
def _window_matrix(of_flips: bool) -> Tensor:
    """Return the matrix that cuts a window, less its mean, out of a sketch in every flip or in every pose."""
    transforms = (_flips() if of_flips else _poses()) @ torch.diag(torch.tensor([_WINDOW_SHARE, _WINDOW_SHARE, 1]))
    pixels = _SKETCH_SIDE**2
    grid = sampling_grid(transforms, _WINDOW_SIDE).reshape(1, len(transforms), -1, 2)
    matrix = F.grid_sample(torch.eye(pixels).view(1, pixels, _SKETCH_SIDE, -1), grid, align_corners=False)[0]
    return (matrix - matrix.mean(2, keepdim=True)).flatten(1)


def _cut_windows(sketch: Tensor, of_flips: bool) -> Tensor:
    cut = (sketch @ _window_matrix(of_flips)).view(len(sketch), -1, _WINDOW_SIDE**2)
    return cut.div_(cut.norm(dim=2, keepdim=True) + 1e-6)


def flipped_windows(sketch: Tensor) -> Tensor:
    """Return the middle of each sketch in all eight flips, as vectors of length 1."""
    return _cut_windows(sketch, of_flips=True)


def best_poses(sketch: Tensor, partners: Tensor, priors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Try every pose of N sketches against the `flipped_windows` of their N x K partners.

    Returns:
        For the `count` partners of each whose correlation plus prior is highest: the partner's place among the K,
        and the transform that warps the picture onto it.
    """
    results = []
    for own, others, prior in zip(*(x.split(_QUERIES_AT_ONCE) for x in (sketch, partners, priors))):
        scores = (others.flatten(1, 2) @ _cut_windows(own, of_flips=False).mT).view(*prior.shape, -1)
        best = (scores.amax(2) + prior).topk(min(count, prior.shape[1])).indices
        ways = scores[torch.arange(len(own))[:, None], best].numpy().argmax(2)  # NumPy's is many times faster
        flips, poses = torch.from_numpy(ways // len(_poses())), torch.from_numpy(ways % len(_poses()))
        results.append((best, _poses()[poses] @ _flips()[flips].mT))
    places, transforms = map(torch.cat, zip(*results))
    return places, transforms


def refined(moving: Tensor, fixed: Tensor, transforms: Tensor) -> Tensor:
    """Improve the transforms that warp `moving` onto `fixed`, on coarse structure first and then on fine."""
    side = fixed.shape[-1]
    both = torch.cat([moving, fixed])
    for structure, steps in ((band(both, side / 30, side / 10, 32), 5), (band(both, 0.8, 2.4), 3)):
        first, second = equalised(structure, 3, floor=0.4, noise=0.5).chunk(2)
        transforms = _lucas_kanade(first, second, transforms, steps)
    return transforms


def _lucas_kanade(moving: Tensor, fixed: Tensor, transforms: Tensor, steps: int) -> Tensor:
    """Take Gauss-Newton steps in the inverse compositional form (Baker and Matthews, 2004)."""
    side = fixed.shape[-1]
    inside = overlap(transforms, side)
    down, across = (gradient * inside for gradient in torch.gradient(fixed, spacing=2 / side, dim=(1, 2)))
    x, y = centres(side), centres(side)[:, None]
    jacobian = torch.stack([across * x, across * y, across, down * x, down * y, down], 1).flatten(2)
    inverse_hessian = torch.linalg.inv_ex(jacobian @ jacobian.mT + 0.1 * torch.eye(6)).inverse
    for _ in range(steps):
        error = (warp(moving, transforms) - fixed).flatten(1)[:, None]
        # Gauss-Newton steps fall short on pictures that differ in more than their pose.
        step = 1.4 * (error @ jacobian.mT @ inverse_hessian).view(-1, 2, 3)
        transforms = transforms @ (torch.eye(3) - F.pad(step.nan_to_num().clamp(-0.2, 0.2), (0, 0, 0, 1)))
    return transforms
