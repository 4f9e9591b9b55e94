"""How the values in picture files become bytes: one range for all that have more than 8 bits, and colour profiles."""

import functools
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

Range = tuple[float, float]  # the values that stand for black and for white
_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_LEAST_USED = 0.25  # of a usual range, for pictures to keep it
_OUTLIER_FACTOR = 8  # a range that is so many times wider than that of nearly all pixels is due to a few
_MOST_SAMPLED = 65_536  # pixels of a picture


class Tones(NamedTuple):
    """A model's rule for its pictures. The default is that of a model which was stored without one.

    Attributes:
        range: Without one, white is 65535 for integers, and 1 or 255 for floats, whichever a picture reaches.
        converts_profiles: Whether a picture with a colour profile is converted to sRGB.
    """

    range: Range | None = None
    converts_profiles: bool = False


def asked_tones(ends: Sequence[float] | None) -> Tones | None:
    """Return the rule that --pixel-range asks for, or None if the training pictures are to decide."""
    return Tones((ends[0], ends[1]), converts_profiles=True) if ends else None


def extremes(values: np.ndarray) -> np.ndarray:
    """Return the lowest and highest finite value, and then the ends of nearly all the others. NaN if none."""
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    if not finite.size:
        return np.full(4, np.nan)
    sample = finite[:: 1 + len(finite) // _MOST_SAMPLED].astype(np.float64)
    low, high = finite.min(), finite.max()
    between = sample[(low < sample) & (sample < high)]  # a mark for no data may fill much of a picture
    return np.array([low, high, *np.quantile(between if between.size else sample, [0.001, 0.999])])


def find_range(rows: np.ndarray) -> Range | None:
    """Return the range for a set of pictures, given the `extremes` of each. It is None if all those are NaN.

    A usual range, such as 0 to 4095, is taken if the values fill a fair part of it. Otherwise it is their own.
    """
    rows = rows[~np.isnan(rows[:, 0])]
    if not len(rows):
        return None
    low, usual_low = rows[:, 0].min(), rows[:, 2].min()
    high, usual_high = rows[:, 1].max(), rows[:, 3].max()
    if high - low > _OUTLIER_FACTOR * (usual_high - usual_low) > 0:  # dead pixels, or a mark for no data
        low, high = usual_low, usual_high
    white = next((white for white in _USUAL_WHITES if high <= 1.01 * white), None)  # resampling overshoots a little
    if white and low >= -0.01 * white and (high == low or high - low >= _LEAST_USED * white):
        return 0.0, float(white)
    return float(low), float(high if high > low else low + 1)


def to_bytes(values: np.ndarray, black_and_white: Range) -> np.ndarray:
    """Scale values to 0..255. One that is not a number becomes black."""
    low, high = black_and_white
    # float32 cannot tell values apart that are large and close together.
    floats: np.ndarray = values.astype(np.float32 if low == 0 else np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.nan_to_num((floats - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8)


def in_srgb(image: Image.Image) -> Image.Image:
    """Convert a picture by its colour profile. As in a browser, one that is damaged or does not fit is ignored."""
    profile = image.info.get("icc_profile")
    is_convertible = isinstance(profile, bytes) and image.mode in ("L", "RGB", "RGBA", "CMYK")
    transform = _transform(profile, image.mode) if is_convertible else None
    return transform.apply(image) if transform else image


@functools.lru_cache(16)
def _transform(profile: bytes, mode: str) -> Any:
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB"):
            return None
        target_mode = "RGBA" if mode == "RGBA" else "RGB"
        # Threads share the transform, and so must not share its cache.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, target_mode, flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        return None
