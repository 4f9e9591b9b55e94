"""Decides whether two thumbnails show the same thing, or only look alike.

Two trousers, or two drawings of an ellipse, have nearly the same edges. What only a copy shares is what happens
*along* the edges and between them: texture, specks, and the wobble of a line. So that is what is compared.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.data.near_duplicates.filters import band, blur, correlation, equalised, overlap, warp

_MOST_STRETCH = 1.25  # of one axis against the other
_LEAST_OVERLAP = 0.3
# The evidence is the correlation of the detail, times the root of the share of the picture that has such detail.
_ENOUGH_EVIDENCE = 0.38
# Less of it will do if both of these correlations are high too.
_SOME_EVIDENCE = 0.26
_SAME_DETAIL = 0.74
_SAME_SHADING = 0.98
# Less again makes a copy likely, but only in data that is known to be full of copies.
_LITTLE_EVIDENCE = 0.12
_LIKE_DETAIL = 0.35
_LIKE_SHADING = 0.95


class Verdict(NamedTuple):
    """For each pair: whether it is surely a copy, whether it is likely one, and the evidence for that."""

    is_copy: Tensor
    is_likely: Tensor
    evidence: Tensor


def are_equal(first: Tensor, second: Tensor) -> Tensor:
    """Return which pairs are the same as they lie, but for exposure and compression."""
    first, second = (blur(x, x.shape[-1] / 40, 32) for x in (first, second))
    shading = correlation(*(x - x.mean((1, 2), keepdim=True) for x in (first, second)))
    edges = correlation(*(x - blur(x, 1.5) for x in (first, second)))
    return (shading > 0.997) & (edges > 0.985)


def compare(moving: Tensor, fixed: Tensor, transforms: Tensor) -> Verdict:
    """Judge whether pairs have the same detail, once the transforms have warped `moving` onto `fixed`."""
    inside = overlap(transforms, fixed.shape[-1])
    area = inside.mean((1, 2))
    pair = [blur(x, 0.7) for x in (warp(moving, transforms, "bicubic"), fixed)]
    cosine, sine, coherence = _edge_directions(pair[0] + pair[1])
    detail = correlation(*(inside * _curvature_along_edges(x, cosine, sine) for x in pair))

    texture = inside * equalised(band(fixed, 0.6, 1.2), 1.5, floor=0.1, noise=0.15)
    detailed_share = (2 * texture**2 * (1 - coherence**2)).mean((1, 2))
    evidence = detail * detailed_share.sqrt()

    means = [(x * inside).mean((1, 2)) / area for x in pair]
    shading = correlation(*(inside * (x - mean[:, None, None]) for x, mean in zip(pair, means)))
    is_clean_copy = (evidence > _SOME_EVIDENCE) & (detail > _SAME_DETAIL) & (shading > _SAME_SHADING)
    longest, shortest = torch.linalg.svdvals(transforms[:, :2, :2]).unbind(1)
    is_plausible = (area > _LEAST_OVERLAP) & (longest < _MOST_STRETCH * shortest)
    is_likely = (evidence > _LITTLE_EVIDENCE) & (detail > _LIKE_DETAIL) & (shading > _LIKE_SHADING)
    return Verdict(is_plausible & ((evidence > _ENOUGH_EVIDENCE) | is_clean_copy), is_plausible & is_likely, evidence)


def _edge_directions(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Read the structure tensor at each pixel.

    Returns:
        The cosine and the sine of twice the gradient's angle, and the coherence, which is 1 on a clean edge.
    """
    down, across = torch.gradient(x, dim=(1, 2))
    xx, yy, xy = (blur(product, 1.5) for product in (across * across, down * down, across * down))
    strength = ((xx - yy) ** 2 + 4 * xy**2).sqrt() + 1e-6
    return (xx - yy) / strength, 2 * xy / strength, strength / (xx + yy + 1e-6)


def _curvature_along_edges(x: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    """Return the second derivative at right angles to the gradient, which is zero on a clean edge."""
    padded = F.pad(x, (1, 1, 1, 1), "replicate")
    xx = padded[:, 1:-1, 2:] + padded[:, 1:-1, :-2] - 2 * x
    yy = padded[:, 2:, 1:-1] + padded[:, :-2, 1:-1] - 2 * x
    across = padded[:, :, 2:] - padded[:, :, :-2]
    xy = (across[:, 2:] - across[:, :-2]) / 4
    return equalised((xx + yy - cosine * (xx - yy)) / 2 - sine * xy, 1.5, floor=0.1, noise=0.14)
