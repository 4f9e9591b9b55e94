"""Turns a picture into the network's input. Training and prediction both come through here."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import PIL
from PIL import Image, ImageOps

from netcarve.data import cache
from netcarve.data.dataset import Shape
from netcarve.errors import InputError

# Named, so that a file is never handed to a decoder that runs it, as the one for PostScript would.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
SUFFIXES |= {".heic", ".heif", ".avif"}  # not read, but pictures to their owner, so they are reported
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
MAX_PIXELS = 250_000_000
DECODER = PIL.__version__
_ORIENTATION = 0x0112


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


def resize_rule(mode: str) -> dict[str, Any]:
    """Describe how pictures are prepared, for an exported model's metadata."""
    return {"mode": mode, "filter": "bilinear", "exif_rotation": True, "background": "white", "padding": "black"}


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
        width, height = image.size[::-1] if _is_turned(image) else image.size
        if image.mode == "P":
            colours = np.array(image.getpalette() or [0, 0, 0]).reshape(-1, 3)
            is_gray = (colours == colours[:, :1]).all()
        else:
            is_gray = Image.getmodebase(image.mode) == "L"
        return 1 if is_gray else 3, height, width


def _is_turned(image: Image.Image) -> bool:
    # Pillow gives a TIFF's size upright already, and would decode a whole PNG to look for the tag.
    return "exif" in image.info and image.format != "TIFF" and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)


def read(picture: Item | Image.Image, shape: Shape, resize: str = "stretch") -> np.ndarray:
    """Decode a picture, turn it upright, and resize it to H x W x C bytes."""
    if shape[0] not in MODES:
        raise InputError(f"A picture file cannot give {shape[0]} channels; put such data in an .npz file")
    with _open(picture) as image:
        image.draft(None, (2 * max(shape[1:]),) * 2)  # a large JPEG decodes at a fraction of its size
        ImageOps.exif_transpose(image, in_place=True)
        return _fit(_to_eight_bits(image), shape, resize)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    if image.mode[0] not in "IF":
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))  # Pillow's own conversion would clip at 255
    white = 65535
    if image.mode == "F":
        white = 1 if values.max() <= 1 else 255
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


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
