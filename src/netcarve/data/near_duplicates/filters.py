"""Filters and warps for stacks of square gray thumbnails, which are N x S x S floats from 0 to 255."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def thumbnails(pixels: np.ndarray, side: int) -> Tensor:
    """Resize N x H x W x C bytes to N x C x side x side bytes."""
    channels_first = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    return F.interpolate(channels_first, (side, side), mode="bilinear", antialias=True)


def centres(side: int) -> Tensor:
    """Return the coordinates of the pixels' centres along one axis. A picture reaches from -1 to 1."""
    return (torch.arange(side) + 0.5) * 2 / side - 1


@functools.cache
def _gaussian(side: int, sigma: float, new_side: int) -> Tensor:
    distances = (centres(new_side)[:, None] - centres(side)) * side / 2
    weights = torch.exp(-0.5 * (distances / sigma) ** 2)
    weights[weights < 1e-6] = 0  # denormal numbers would slow every product
    return weights / weights.sum(1, keepdim=True)


def blur(x: Tensor, sigma: float, new_side: int | None = None) -> Tensor:
    """Blur by a Gaussian of `sigma` pixels. With `new_side`, also resample."""
    matrix = _gaussian(x.shape[-1], sigma, new_side or x.shape[-1])
    return matrix @ (x @ matrix.T)


def band(x: Tensor, fine: float, coarse: float, new_side: int | None = None) -> Tensor:
    """Keep the structures whose size lies between two blurs."""
    return blur(x, fine, new_side) - blur(x, coarse, new_side)


def equalised(x: Tensor, sigma: float, floor: float, noise: float) -> Tensor:
    """Give every region of a band the same contrast, so that faint texture counts as much as a strong edge.

    A region stays faint if its contrast is below `floor` times the picture's, or below `noise` gray levels.
    """
    energy = x * x
    least = floor**2 * energy.mean((1, 2), keepdim=True) + noise**2
    return x * torch.rsqrt(blur(energy, sigma) + least)


def correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine between each pair of pictures."""
    first, second = first.flatten(1), second.flatten(1)
    return (first * second).sum(1) / (first.norm(dim=1) * second.norm(dim=1) + 1e-6)


def sampling_grid(transforms: Tensor, side: int) -> Tensor:
    """Return the N x side x side x 2 places that N x 3 x 3 affine transforms send the pixels to."""
    along = centres(side)
    places = torch.stack([along.repeat(side), along.repeat_interleave(side), torch.ones(side * side)])
    return (transforms[:, :2] @ places).view(-1, 2, side, side).permute(0, 2, 3, 1)


def warp(x: Tensor, transforms: Tensor, mode: str = "bilinear") -> Tensor:
    """Give each pixel the value at the place that its picture's transform sends it to."""
    grid = sampling_grid(transforms, x.shape[-1])
    return F.grid_sample(x[:, None], grid, mode, "border", align_corners=False)[:, 0]


def overlap(transforms: Tensor, side: int) -> Tensor:
    """Return 1 for the pixels that lie well inside both a picture and its warped partner, and 0 for the others."""
    across, down = sampling_grid(transforms, side).abs().unbind(3)
    own = centres(side).abs()
    return (torch.maximum(torch.maximum(across, down), torch.maximum(own, own[:, None])) < 0.94).float()
