"""Turns a picture into the network's input. Training and prediction both come through here."""

import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import PIL
from PIL import Image, ImageOps

from netcarve.data import cache, tones
from netcarve.data.dataset import Shape
from netcarve.data.tones import Tones
from netcarve.errors import InputError

# Named, so that a file is never handed to a decoder that runs it, as the one for PostScript would.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
SUFFIXES |= {".avif", ".heic", ".heif"}  # the last two are not read, but pictures to their owner, so they are reported
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
MAX_PIXELS = 250_000_000
DEEP_MODES = ("16-bit", "32-bit", "float")
COLOUR_MODES = ("gray", "RGB", "with alpha", "palette", "CMYK", *DEEP_MODES)
# What is known of a picture before it is resized. The extremes are as `tones.extremes` gives them, or NaN for bytes.
SURVEY = np.dtype([("shape", "<i8", 3), ("mode", "<i8"), ("extremes", "<f8", 4)])
DECODER = PIL.__version__
_ORIENTATION = 0x0112
_MODE_NAMES = {"1": "gray", "L": "gray", "P": "palette", "CMYK": "CMYK", "I": "32-bit", "F": "float"}


@dataclass(frozen=True, slots=True)
class Item:
    """A labelled picture file."""

    name: str  # as messages give it
    label: str
    group: str | None = None

    def open(self) -> BinaryIO:
        return open(self.name, "rb")

    def stamp(self) -> object:
        return cache.stamp(Path(self.name))


def has_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def resize_rule(mode: str, rule: Tones) -> dict[str, Any]:
    """Describe how pictures are prepared, for an exported model's metadata."""
    how = {"mode": mode, "filter": "bilinear", "exif_rotation": True, "background": "white", "padding": "black"}
    return how | {"pixel_range": rule.range, "colour_profiles": rule.converts_profiles}


@contextmanager
def _open(picture: Item | Image.Image) -> Iterator[Image.Image]:
    if isinstance(picture, Image.Image):
        yield picture.copy()
        return
    try:
        # Given a path, Pillow maps the file into memory, and then garbles a TIFF that is tagged as turned.
        with picture.open() as file, Image.open(file, formats=FORMATS) as image:
            if math.prod(image.size) > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{picture.name} is not a picture in a known format ({', '.join(FORMATS)})") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{picture.name} is past the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # a damaged file makes a decoder fail in any way
        raise InputError(f"{picture.name} cannot be read ({getattr(error, 'strerror', None) or error})") from error


@contextmanager
def decoding() -> Iterator[None]:
    """Silence Pillow on odd metadata, and lift its size limit past the largest cameras. Enter outside any threads."""
    before = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def peek(picture: Item | Image.Image) -> Shape:
    """Return a picture's upright shape, with one channel if it is gray and three if not."""
    with _open(picture) as image:
        return _shape(image)


def survey(picture: Item | Image.Image) -> np.ndarray:
    """Return a picture's record of the type `SURVEY`. Its mode is a place in `COLOUR_MODES`."""
    with _open(picture) as image:
        shape, mode = _shape(image), _colour_mode(image)
        values = _deep_values(picture, image)
        extremes = tones.extremes(np.zeros(0) if values is None else values)
        return np.array((shape, COLOUR_MODES.index(mode), extremes), SURVEY)


def _shape(image: Image.Image) -> Shape:
    width, height = image.size[::-1] if _is_turned(image) else image.size
    if image.mode == "P":
        colours = np.array(image.getpalette() or [0, 0, 0]).reshape(-1, 3)
        is_gray = (colours == colours[:, :1]).all()
    else:
        is_gray = Image.getmodebase(image.mode) == "L"
    return 1 if is_gray else 3, height, width


def _colour_mode(image: Image.Image) -> str:
    if image.mode.startswith("I;16") or _has_deep_colour(image):
        return "16-bit"
    return "with alpha" if image.mode.endswith("A") else _MODE_NAMES.get(image.mode, "RGB")


def _is_turned(image: Image.Image) -> bool:
    # Pillow gives a TIFF's size upright already, and would decode a whole PNG to look for the tag.
    return "exif" in image.info and image.format != "TIFF" and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)


def read(picture: Item | Image.Image, shape: Shape, resize: str = "stretch", rule: Tones | None = None) -> np.ndarray:
    """Decode a picture, turn it upright, and resize it to H x W x C bytes."""
    if shape[0] not in MODES:
        raise InputError(f"A picture file cannot give {shape[0]} channels; put such data in an .npz file")
    rule = rule or Tones()
    with _open(picture) as image:
        image.draft(None, (2 * max(shape[1:]),) * 2)  # a large JPEG decodes at a fraction of its size
        # Without a range, 16-bit colour keeps the upper bytes that Pillow gives.
        values = _deep_values(picture, image) if rule.range or image.mode[0] in "IF" else None
        if values is None:
            ImageOps.exif_transpose(image, in_place=True)
            return _fit(tones.in_srgb(image) if rule.converts_profiles else image, shape, resize)
        pixels = tones.to_bytes(values, rule.range or _assumed_range(values, image.mode))
        scaled = Image.fromarray(pixels)
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        if image.mode.startswith("RGB") and rule.converts_profiles:
            scaled.info["icc_profile"] = image.info.get("icc_profile")
        return _fit(tones.in_srgb(scaled), shape, resize)


def _assumed_range(values: np.ndarray, mode: str) -> tuple[float, float]:
    """Return the values of black and white for a picture of more than 8 bits whose data set has no range."""
    if mode != "F":
        return 0, 65535
    return (0, 1) if np.nan_to_num(values).max() <= 1 else (0, 255)


def _deep_values(picture: Item | Image.Image, image: Image.Image) -> np.ndarray | None:
    """Return the upright values of a picture with more than 8 bits, without its alpha, or None for any other."""
    is_colour = _has_deep_colour(image)
    if not is_colour and image.mode[0] not in "IF":
        return None
    ImageOps.exif_transpose(image, in_place=True)
    if not is_colour:
        return np.asarray(image)
    # Pillow keeps only the upper byte of 16-bit colour. Told that the bytes have the other order, it gives the lower.
    with _open(picture) as again:
        tiles = getattr(again, "tile", [])
        tiles[:] = [tile._replace(args=_with_swapped_bytes(tile.args)) for tile in tiles]
        lower = np.asarray(ImageOps.exif_transpose(again))
    return (np.asarray(image).astype(np.uint16) << 8 | lower)[..., :3]


def _has_deep_colour(image: Image.Image) -> bool:
    """Return whether a file that is not yet decoded has 16 bits for each of its colours."""
    tiles = getattr(image, "tile", []) if image.format in ("PNG", "TIFF") else []
    return bool(tiles) and _raw_mode(tiles[0].args)[:-1] in ("RGB;16", "RGBA;16")


def _raw_mode(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else arguments[0]


def _with_swapped_bytes(arguments: Any) -> Any:
    """Return a decoder's arguments, with the opposite order of bytes in its raw mode: B(ig), L(ittle) or N(ative)."""
    mode = _raw_mode(arguments)
    is_big = mode.endswith("B") or (mode.endswith("N") and sys.byteorder == "big")
    swapped = mode[:-1] + ("L" if is_big else "B")
    return swapped if isinstance(arguments, str) else (swapped, *arguments[1:])


def _fit(image: Image.Image, shape: Shape, resize: str) -> np.ndarray:
    channels, height, width = shape
    if channels in (1, 3) and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(MODES[channels])
    bilinear = Image.Resampling.BILINEAR
    if resize == "pad":
        scale = min(width / image.width, height / image.height)
        inner = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), bilinear)
        image = Image.new(image.mode, (width, height))
        image.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    elif resize == "crop":
        image = ImageOps.fit(image, (width, height), bilinear)
    else:
        image = image.resize((width, height), bilinear)
    return np.asarray(image).reshape(height, width, channels)


def conform(images: np.ndarray, shape: Shape, resize: str = "stretch") -> np.ndarray:
    """Bring an N x H x W x C array to `shape`, as `read` would its pictures."""
    channels, height, width = shape
    if images.shape[1:] == (height, width, channels):
        return np.ascontiguousarray(images)
    if images.shape[3] != channels and not (images.shape[3] in MODES and channels in (1, 3)):
        raise InputError(f"The pictures have {images.shape[3]} channels, but {channels} are needed.")
    result = np.empty((len(images), height, width, channels), np.uint8)
    for target, pixels in zip(result, images):
        if channels not in (1, 3):  # bands of measurements, not colours and opacity
            for band in range(channels):
                target[..., band : band + 1] = _fit(Image.fromarray(pixels[..., band]), (1, height, width), resize)
        else:
            target[:] = _fit(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), shape, resize)
    return result
