"""Chooses the augmentation that suits the data and the length of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from netcarve.data.dataset import REGRESSION, Dataset, Split
from netcarve.errors import InputError

# The kinds whose strength does not depend on the run, each with the strength that naming it gives.
_FIXED_STRENGTHS: dict[str, Any] = {"vflip": True, "scale": 0.4, "rotate": 15.0, "colour": 0.3, "mixup": 0.2}
KINDS = ("mirror", "shift", "erase", *_FIXED_STRENGTHS)
ERASED_SIDE = 0.4
_TEXTURE_SCALES = 3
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

    The test is a nearest-neighbour classifier of the training pictures, by their layout and by their texture. The
    better of the two must do about as well on mirrored pictures as on upright ones.
    """
    if data.label_kind == REGRESSION and len(data.classes) > 1:  # the labels that are tested stand for the first alone
        return False
    sample = data.train.some(min(2000, max(50, 12_000_000 // math.prod(data.shape))))
    pixels = torch.from_numpy(sample.pixels()).permute(0, 3, 1, 2)
    layouts = torch.cat([F.adaptive_avg_pool2d(part.float(), 12) for part in pixels.split(100)])
    layouts -= layouts.mean((1, 2, 3), keepdim=True)
    textures = torch.cat([_textures(part.float().mean(1, keepdim=True)) for part in pixels.split(100)])
    mean_texture = (textures + textures.flip(3)).mean(0) / 2
    textures -= mean_texture
    chance = float(((np.bincount(sample.labels) / len(sample)) ** 2).sum())
    by_layout, by_texture = (_neighbour_accuracy(x, x, sample) for x in (layouts, textures))
    noise = 1 / math.sqrt(len(np.unique(sample.groups_or_singles())))
    are_glyphs = _look_like_glyphs(pixels) and by_texture <= by_layout + noise
    if are_glyphs and all(len(name) == 1 for name in data.classes):
        return False
    upright = max(by_layout, by_texture) - chance
    worse, better = sorted(_neighbour_accuracy(x.flip(3), x, sample) - chance for x in (layouts, textures))
    if worse < -1.5 * noise:  # mirrored pictures pass for another class
        return False
    allowed = max(_GLYPH_TOLERANCE * upright, noise) if are_glyphs else max(_TOLERANCE * upright, 1.5 * noise)
    return upright - better <= allowed


def _textures(gray: torch.Tensor) -> torch.Tensor:
    """Return how much each picture changes over several distances in every direction, wherever that is in it.

    The result is N x distances x 3 x 5, for steps down and across, so a picture's mirror image gives its mirror image.
    """
    by_distance = []
    for _ in range(_TEXTURE_SCALES):
        height, width = gray.shape[2:]
        padded = F.pad(gray, (2, 2, 2, 2), "replicate")
        steps = [padded[..., 2 + y : 2 + y + height, x : x + width] for y in range(3) for x in range(5)]
        changes = torch.stack([(step - gray).abs_().mean((1, 2, 3)) for step in steps], 1)
        by_distance.append((changes + 0.1).log().view(-1, 3, 5))
        gray = F.avg_pool2d(gray, 2, ceil_mode=True)
    return torch.stack(by_distance, 1)


def _neighbour_accuracy(queries: torch.Tensor, references: torch.Tensor, sample: Split) -> float:
    """Return how often the reference that correlates best with a query has its label. Its own group does not count."""
    labels, groups = torch.from_numpy(sample.labels), torch.from_numpy(sample.groups_or_singles())
    similarity = F.normalize(queries.flatten(1)) @ F.normalize(references.flatten(1)).T
    similarity[groups[:, None] == groups] = -2
    return float((labels[similarity.argmax(1)] == labels).float().mean())


def _look_like_glyphs(pixels: torch.Tensor) -> bool:
    """Detect thin strokes on a plain ground. Many glyphs are symmetric, which hides the harm of mirroring the rest."""
    gray = F.adaptive_avg_pool2d(pixels[:200].float().mean(1, keepdim=True), min(32, *pixels.shape[2:]))
    contrast = (gray - gray.flatten(1).median(1).values.view(-1, 1, 1, 1)).abs()
    strongest = contrast.amax((2, 3), keepdim=True)
    ink, ground = contrast > 0.3 * strongest, contrast <= 0.1 * strongest
    return bool(ink.float().mean() < 0.3 and ground.float().mean() > 0.55)
