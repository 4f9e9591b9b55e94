"""Chooses the augmentation that suits the data and the length of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from netcarve.data.dataset import Dataset
from netcarve.errors import InputError

# The kinds whose strength does not depend on the run, each with the strength that naming it gives.
_FIXED_STRENGTHS: dict[str, Any] = {"vflip": True, "scale": 0.4, "rotate": 15.0, "colour": 0.3, "mixup": 0.2}
KINDS = ("mirror", "shift", "erase", *_FIXED_STRENGTHS)
ERASED_SIDE = 0.4
_TOLERANCE, _GLYPH_TOLERANCE = 0.4, 0.05  # the share of the accuracy above chance that mirroring may cost


@dataclass(frozen=True)
class Augmentation:
    mirror: bool = False
    shift: int = 0  # pixels each way
    erase: float = 0.0  # the share of pictures that lose a patch
    cutout: int = 0  # the side of a square that every picture loses
    classic: bool = False  # as in the DARTS papers: shifts bring in black, not a reflection
    vflip: bool = False
    scale: float = 0.0  # the largest share of each side that a crop leaves out
    rotate: float = 0.0  # degrees each way
    colour: float = 0.0  # how far the factors on brightness, contrast and saturation may lie from 1
    mixup: float = 0.0  # mixup's alpha

    @property
    def distorts(self) -> bool:
        """Whether pixel values are computed anew, and not just moved or blanked."""
        return any((self.scale, self.rotate, self.colour, self.mixup))

    def __str__(self) -> str:
        amounts = {
            "mirror": self.mirror,
            "vflip": self.vflip,
            f"shift {self.shift} px": self.shift,
            f"scale {1 - self.scale:.0%} to 100%": self.scale,
            f"rotate {self.rotate:g} degrees": self.rotate,
            f"colour {self.colour:.0%}": self.colour,
            f"mixup {self.mixup:g}": self.mixup,
            f"erase {self.erase:.0%}": self.erase,
            f"cutout {self.cutout} px": self.cutout,
        }
        return ", ".join(text for text, amount in amounts.items() if amount) or "none"


def parse_kinds(text: str) -> tuple[str, ...] | None:
    """Return the kinds of augmentation that --augment names, or None for "auto"."""
    words = {word.strip() for word in str(text).lower().split(",")}
    if words == {"auto"}:
        return None
    if words == {"none"} or words <= set(KINDS):
        return tuple(kind for kind in KINDS if kind in words)
    raise InputError(f"--augment is {text!r}, but must be auto, none, or some of {','.join(KINDS)}.")


def choose(data: Dataset, epochs: float, kinds: tuple[str, ...] | None) -> Augmentation:
    """Choose the strengths, and the kinds if None. The more often a run sees a picture, the more it is changed."""
    side = min(data.shape[1:])
    shift = round(side / 20 * (1.5 if epochs > 100 else 1))
    erase = round(min(max((epochs - 20) / 50, 0), 0.7), 2) if side >= 8 else 0.0
    if kinds is None:
        return Augmentation(survives_mirroring(data), shift, erase)
    return named(kinds, shift, erase)


def named(kinds: Sequence[str], shift: int, erase: float) -> Augmentation:
    """Return just these kinds. Shifts and erasing get the given strengths, but never too little to show."""
    shift = max(shift, 1) if "shift" in kinds else 0
    erase = max(erase, 0.25) if "erase" in kinds else 0.0
    fixed = {kind: strength for kind, strength in _FIXED_STRENGTHS.items() if kind in kinds}
    return Augmentation("mirror" in kinds, shift, erase, **fixed)


def survives_mirroring(data: Dataset) -> bool:
    """Return whether mirrored pictures still look like their class, as clothes do and digits and arrows do not.

    The test is a nearest-neighbour classifier on thumbnails of the training pictures.
    """
    sample = data.train.some(min(2000, max(50, 6_000_000 // math.prod(data.shape))))
    pixels = torch.from_numpy(sample.pixels()).permute(0, 3, 1, 2)
    are_glyphs = _look_like_glyphs(pixels)
    if are_glyphs and all(len(name) == 1 for name in data.classes):
        return False
    thumbnails = torch.cat([F.adaptive_avg_pool2d(part.float(), 12) for part in pixels.split(100)])
    labels = torch.from_numpy(sample.labels)
    chance = float(((np.bincount(sample.labels) / len(sample)) ** 2).sum())
    upright = _neighbour_accuracy(thumbnails, thumbnails, labels) - chance
    mirrored = _neighbour_accuracy(thumbnails.flip(3), thumbnails, labels) - chance
    tolerance = _GLYPH_TOLERANCE if are_glyphs else _TOLERANCE
    return upright - mirrored <= max(tolerance * upright, 1 / math.sqrt(len(sample)))


def _neighbour_accuracy(queries: torch.Tensor, references: torch.Tensor, labels: torch.Tensor) -> float:
    """Return how often the reference that correlates best with a query, other than its own, has its label."""
    queries, references = (F.normalize((x - x.mean((1, 2, 3), keepdim=True)).flatten(1)) for x in (queries, references))
    similarity = (queries @ references.T).fill_diagonal_(-2)
    return float((labels[similarity.argmax(1)] == labels).float().mean())


def _look_like_glyphs(pixels: torch.Tensor) -> bool:
    """Detect thin strokes on a plain ground. Many glyphs are symmetric, which hides the harm of mirroring the rest."""
    gray = F.adaptive_avg_pool2d(pixels[:200].float().mean(1, keepdim=True), min(32, *pixels.shape[2:]))
    contrast = (gray - gray.flatten(1).median(1).values.view(-1, 1, 1, 1)).abs()
    ink = contrast > 0.3 * contrast.amax((2, 3), keepdim=True)
    return bool(ink.float().mean() < 0.3)
