"""Finds the changes under which the pictures keep their classes, and so give free training pictures.

Each flip and turn is put to two tests, on features that keep the pictures' layout:

- A classifier of the unchanged pictures must still know the changed ones. Digits and hands fail this in a mirror.
- The changed pictures must be hard to tell from the unchanged ones. Anything with a sky above it fails this upside
  down. Mirroring is spared this test, since print on a package gives it away and it still helps.

Any classifier can tell that a picture was cropped or faded, so those changes are put to the first test alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Evidence = dict[str, tuple[float, float]]  # what `compare` found for each change
FLIPS = ("mirror", "vflip", "turn")
_LEAST_KEPT = 0.8
_MOST_TOLD = 0.65
_PENALTY = 0.5  # of ridge regression, on features of length 1


def _crop(x: Tensor) -> Tensor:
    """Enlarge a part of each picture that lies off its centre."""
    height, width = x.shape[2:]
    part = x[:, :, height // 16 : height * 3 // 4 + 1, width // 5 : width * 9 // 10 + 1]
    return F.interpolate(part, (height, width), mode="bilinear")


def _fade(x: Tensor) -> Tensor:
    """Take half of each picture's colour away, and some of its contrast."""
    return 0.7 * torch.lerp(x, x.mean(1, keepdim=True), 0.5)


CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "mirror": lambda x: x.flip(3),
    "vflip": lambda x: x.flip(2),
    "turn": lambda x: x.transpose(2, 3),
    "crop": _crop,
    "fade": _fade,
}


def compare(plain: Tensor, changed: Tensor, targets: Tensor) -> tuple[float, float]:
    """Test one change, given the features of the same pictures without and with it, and their ideal outputs.

    Returns:
        kept: The share of a classifier's lead over guessing that is left on the changed pictures.
        told: How often a changed picture is told from its original. Guessing gives a half.
    """
    centre = plain.mean(0)
    plain, changed = (F.normalize((features - centre).double()) for features in (plain, changed))
    targets = targets.double() - targets.double().mean(0)
    inverse = torch.linalg.inv(plain @ plain.T + _PENALTY * torch.eye(len(plain)))
    weights = inverse @ targets

    def lead(features: Tensor) -> float:
        """Classify each picture by the ridge regression of all the others, and correlate that with the truth."""
        mixing = features @ plain.T @ inverse
        outputs = mixing @ targets - (mixing.diagonal() / inverse.diagonal())[:, None] * weights
        return float(F.cosine_similarity(outputs.flatten(), targets.flatten(), dim=0))

    noise = len(plain) ** -0.5  # with no lead to lose, a change loses nothing
    kept = (max(lead(changed), 0) + noise) / (max(lead(plain), 0) + noise)
    differences = changed - plain
    agreement = (differences * (differences.sum(0) - differences)).sum(1)  # with the other pictures' differences
    return round(kept, 3), round(float((agreement > 0).double().mean()), 3)


def symmetries(evidence: Evidence) -> list[str]:
    """Return the flips that pass. Each counts only if those before it do."""
    passed = []
    for name in filter(evidence.__contains__, FLIPS):
        kept, told = evidence[name]
        if kept < _LEAST_KEPT or (name != "mirror" and told > _MOST_TOLD):
            break
        passed.append(name)
    return passed
