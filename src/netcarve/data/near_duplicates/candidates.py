"""Describes thumbnails by short vectors, and proposes the nearest ones as partners."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.data.near_duplicates.filters import band, blur, centres

_GRID = 12  # the side of the maps that are counted into histograms
_DIMENSIONS = 48
_MOST_SAMPLED = 2000  # pictures from which the principal axes are found


def signatures(pictures: Tensor) -> Tensor:
    """Return a vector for each of N x C x S x S floats that changes little with its exposure, crop, turn or flip.

    It is a set of joint histograms: brightness against texture at two scales, against spots, and against hue.
    """
    side = pictures.shape[-1]
    small = blur(pictures, side / 32, _GRID)
    weights = torch.exp(-(centres(_GRID) ** 2 + centres(_GRID)[:, None] ** 2) / 0.4)  # a crop keeps the middle
    weights /= weights.sum()
    brightness = small.mean(1)
    brightness = brightness - (brightness * weights).sum((1, 2), keepdim=True)
    contrast = (brightness**2 * weights).sum((1, 2), keepdim=True).sqrt() + 1

    gray = pictures.mean(1)
    fine, coarse = (band(gray, side / parts, 2.5 * side / parts, 2 * _GRID) / contrast for parts in (56, 24))
    bins = [_bins(0.5 * (blur(x * x, 0.9, _GRID) + 1e-4).log(), 5, -4, -0.5) for x in (fine, coarse)]
    bins.append(_bins(blur(coarse, 0.6, _GRID), 5, -0.6, 0.6))
    if pictures.shape[1] == 3:
        red, green, blue = (small / (small.mean(1, keepdim=True) + 10)).unbind(1)
        bins += [_bins(red - green, 5, -0.3, 0.3), _bins(blue - green, 5, -0.3, 0.3)]
    by_brightness = _bins(brightness / contrast, 6, -2, 2) * weights.flatten()
    return (by_brightness @ torch.cat(bins, 1).mT).flatten(1).sqrt()


def _bins(maps: Tensor, count: int, low: float, high: float) -> Tensor:
    """Share each pixel out between the two nearest of `count` levels. Return N x count x pixels."""
    places = (maps.flatten(1).clamp(low, high) - low) * ((count - 1) / (high - low))
    return (1 - (places[:, None] - torch.arange(count)[:, None]).abs_()).clamp_(min=0)


def whitened(vectors: Tensor) -> Tensor:
    """Keep the principal axes, even out most of their variance, and scale each vector to length 1."""
    sample = vectors[:: 1 + len(vectors) // _MOST_SAMPLED].double()
    mean = sample.mean(0)
    variances, axes = torch.linalg.eigh((sample - mean).T @ (sample - mean) / len(sample))
    scaled_axes = axes[:, -_DIMENSIONS:] / (variances[-_DIMENSIONS:].abs() + 1e-9) ** 0.35
    return F.normalize((vectors - mean.float()) @ scaled_axes.float())


def nearest(vectors: Tensor, queries: Tensor, is_allowed: Tensor, count: int) -> Tensor:
    """Return the positions of each query's nearest vectors. The allowed ones come first."""
    similarity = (vectors[queries] @ vectors.T).masked_fill_(~is_allowed, -2)
    return similarity.topk(min(count, len(vectors))).indices


def partition(vectors: np.ndarray, most: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Halve the vectors along random directions until no part has more than `most`. Return each part's positions."""
    waiting, parts = [np.arange(len(vectors))], []
    while waiting:
        positions = waiting.pop()
        if len(positions) <= most:
            parts.append(np.sort(positions))
            continue
        one, other = vectors[rng.choice(positions, 2, replace=False)]
        order = np.argsort(vectors[positions] @ (one - other), kind="stable")
        waiting += np.array_split(positions[order], 2)
    return parts
