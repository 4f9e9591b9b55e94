"""The augmentations that compute new pixel values: scale, rotation, colour and mixup. Each works on a whole batch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from netcarve.data.augmentation import Augmentation
from netcarve.data.draws import Draws


class Distortion(NamedTuple):
    """The random numbers for one batch. Each part is None if that kind of change is not wanted.

    Attributes:
        views: The N x 2 x 3 matrices with which `affine_grid` crops and rotates.
        colours: N x 3 factors on brightness, contrast and saturation.
        own_shares: The share that each picture has in its blend with another.
    """

    views: np.ndarray | None
    colours: np.ndarray | None
    own_shares: np.ndarray | None


def draw_distortion(aspect: float, augmentation: Augmentation, draws: Draws) -> Distortion:
    """Draw for pictures of this height over width."""
    views = colours = own_shares = None
    if augmentation.scale or augmentation.rotate:
        views = _draw_views(aspect, augmentation, draws)
    if augmentation.colour:
        colours = np.stack([draws.uniform(1 - augmentation.colour, 1 + augmentation.colour) for _ in range(3)], 1)
    if augmentation.mixup:
        own_shares = _draw_own_shares(augmentation.mixup, draws)
    return Distortion(views, colours, own_shares)


def distort(pixels: Tensor, distortion: Distortion, upload: Callable[[Tensor], Tensor]) -> Tensor:
    """Return N x C x H x W pictures, cropped, rotated and recoloured, as floats from 0 to 255.

    `upload` takes the random numbers to the pictures' device.
    """
    x = pixels.to(torch.float32, memory_format=torch.contiguous_format)
    if distortion.views is not None:
        grid = F.affine_grid(upload(_as_tensor(distortion.views)), list(x.shape), align_corners=False)
        x = F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)
    if distortion.colours is not None:
        x = _recolour(x, *upload(_as_tensor(distortion.colours.T.reshape(3, -1, 1, 1, 1))))
    return x


def blend(x: Tensor, own_shares: np.ndarray, upload: Callable[[Tensor], Tensor]) -> Tensor:
    """Blend each of N x H x (W C) pictures with the one before. A batch is shuffled, so that is a random one."""
    return torch.lerp(x.roll(1, 0), x, upload(_as_tensor(own_shares.reshape(-1, 1, 1))))


def _as_tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))


def _draw_views(aspect: float, augmentation: Augmentation, draws: Draws) -> np.ndarray:
    """Return the N x 2 x 3 matrices with which `affine_grid` crops and rotates pictures of this height over width."""
    side = draws.uniform(1 - augmentation.scale, 1)
    across = (1 - side) * draws.uniform(-1, 1)
    down = (1 - side) * draws.uniform(-1, 1)
    angle = np.radians(draws.uniform(-augmentation.rotate, augmentation.rotate))
    cos = side * np.cos(angle)
    sin = side * np.sin(angle)
    # Both axes run from -1 to 1, so without the aspect a rotation would shear a picture that is not square.
    matrices = np.array([[cos, -sin * aspect, across], [sin / aspect, cos, down]])
    return matrices.transpose(2, 0, 1)


def _recolour(x: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    """Scale each picture's brightness, contrast and saturation by its own factors. Hues stay as they are."""
    x = torch.lerp(x.mean(1, keepdim=True), x, saturation)
    x = torch.lerp(x.mean((1, 2, 3), keepdim=True), x, contrast)
    return x.mul_(brightness).clamp_(0, 255)


def _draw_own_shares(alpha: float, draws: Draws) -> np.ndarray:
    """Return the share that each picture has in its blend with another.

    Mixup (Zhang et al., 2018) draws the share from Beta(alpha, alpha), and weights the two labels' losses by it.
    Drawing from Beta(alpha + 1, alpha) and keeping the picture's own label has the same expected loss (Huszár, 2017).
    Labels thus stay whole, and any task's loss works.
    """
    return draws.beta(alpha + 1, alpha)
