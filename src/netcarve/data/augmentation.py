"""Which augmentation suits some data and a run's length."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional as F

from netcarve.data.dataset import Dataset
from netcarve.errors import InputError

KINDS = ("mirror", "shift", "erase")
ERASED_SIDE = 0.4
_LOSS, _GLYPH_LOSS = 0.4, 0.05  # of the judge's skill, that mirroring may cost


@dataclass(frozen=True)
class Augmentation:
    mirror: bool = False
    shift: int = 0  # pixels each way
    erase: float = 0.0  # the share of pictures that lose a patch
    cutout: int = 0  # the side of a square that every picture loses
    classic: bool = False  # as in the DARTS papers: shifts bring in black, not a reflection

    def __str__(self) -> str:
        parts = ["mirror"] * self.mirror + [f"shift {self.shift} px"] * bool(self.shift)
        parts += [f"erase {self.erase:.0%}"] * bool(self.erase) + [f"cutout {self.cutout} px"] * bool(self.cutout)
        return ", ".join(parts) or "none"


def parse_kinds(text: str) -> tuple[str, ...] | None:
    """The kinds that were asked for, or None for "auto"."""
    words = {word.strip() for word in str(text).lower().split(",")}
    if words == {"auto"}:
        return None
    if words == {"none"} or words <= set(KINDS):
        return tuple(kind for kind in KINDS if kind in words)
    raise InputError(f"--augment is {text!r}, but must be auto, none, or some of {','.join(KINDS)}.")


def choose(data: Dataset, epochs: float, kinds: tuple[str, ...] | None) -> Augmentation:
    """The more often a run sees each picture, the more it gains from changing them."""
    side = min(data.shape[1:])
    shift = round(side / 20 * (1.5 if epochs > 100 else 1))
    erase = round(min(max((epochs - 20) / 50, 0), 0.7), 2) if side >= 8 else 0.0
    if kinds is None:
        return Augmentation(survives_mirroring(data), shift, erase)
    return Augmentation("mirror" in kinds, max(shift, 1) * ("shift" in kinds), max(erase, 0.25) * ("erase" in kinds))


def survives_mirroring(data: Dataset) -> bool:
    """Whether mirrored pictures still look like their class, as clothes do and digits and arrows do not.

    The judge is the nearest other training picture, among thumbnails.
    """
    some = data.train.some(min(2000, max(50, 6_000_000 // math.prod(data.shape))))
    pixels = torch.from_numpy(some.pixels()).permute(0, 3, 1, 2)
    if (are_glyphs := _look_like_glyphs(pixels)) and all(len(name) == 1 for name in data.classes):
        return False
    small = torch.cat([F.adaptive_avg_pool2d(part.float(), 12) for part in pixels.split(100)])
    labels, chance = torch.from_numpy(some.labels), float(((np.bincount(some.labels) / len(some)) ** 2).sum())

    def features(images: torch.Tensor) -> torch.Tensor:
        return F.normalize((images - images.mean((1, 2, 3), keepdim=True)).flatten(1))

    def skill(images: torch.Tensor) -> float:
        likeness = (features(images) @ features(small).T).fill_diagonal_(-2)
        return float((labels[likeness.argmax(1)] == labels).float().mean()) - chance

    upright = skill(small)
    bearable = _GLYPH_LOSS if are_glyphs else _LOSS
    return upright - skill(small.flip(3)) <= max(bearable * upright, 1 / math.sqrt(len(some)))


def _look_like_glyphs(pixels: torch.Tensor) -> bool:
    """Thin strokes on a plain ground. Many of those are symmetric, so mirroring harms less of them than it seems to."""
    gray = F.adaptive_avg_pool2d(pixels[:200].float().mean(1, keepdim=True), min(32, *pixels.shape[2:]))
    contrast = (gray - gray.flatten(1).median(1).values.view(-1, 1, 1, 1)).abs()
    ink = contrast > 0.3 * contrast.amax((2, 3), keepdim=True)
    return bool(ink.float().mean() < 0.3)


def are_photographs(sample: np.ndarray) -> bool:
    """Of N x 32 x 32 x 3 bytes: whether most have many colours, and change smoothly from one pixel to the next."""

    def is_one(picture: np.ndarray) -> bool:
        values = picture.astype(np.float32)
        is_smooth = np.diff(values, axis=1).var() < values.var((0, 1)).mean()
        return is_smooth and len(np.unique(picture.reshape(-1, 3), axis=0)) > 256

    return len(sample) > 0 and 2 * sum(map(is_one, sample)) > len(sample)
