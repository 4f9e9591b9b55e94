"""Tiles many small pictures into one, for a person to look at."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from netcarve.files import atomic

_GAP, _MIN_SIDE = 4, 56  # pixels
_GRAY = 128


def save_sheet(path: Path, cells: np.ndarray) -> None:
    """Save rows x columns x H x W x C bytes as one PNG. Small pictures are enlarged by whole pixels."""
    cells = cells[..., :3] if cells.shape[-1] >= 3 else cells[..., :1].repeat(3, -1)
    zoom = math.ceil(_MIN_SIDE / max(cells.shape[2:4]))
    margins = [(0, 0), (0, 0), (0, _GAP), (0, _GAP), (0, 0)]
    cells = np.pad(cells.repeat(zoom, 2).repeat(zoom, 3), margins, constant_values=_GRAY)
    rows, columns, height, width, _ = cells.shape
    sheet = cells.swapaxes(1, 2).reshape(rows * height, columns * width, 3)[:-_GAP, :-_GAP]
    with atomic(path) as file:
        Image.fromarray(sheet).save(file, "PNG", compress_level=1)
