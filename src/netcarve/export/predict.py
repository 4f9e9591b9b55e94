"""Names the class of pictures, with the ONNX model beside this file. It needs only ONNX Runtime, NumPy and Pillow.

python predict.py PICTURE|FOLDER...
python predict.py --time [--threads N] [--int8]
"""

import argparse
import hashlib
import io
import json
import signal
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

MODEL = Path(__file__).with_name("model.onnx")
WANTED_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")  # AVIF needs Pillow 11.3
SUFFIXES = {suffix: name for suffix, name in Image.registered_extensions().items() if name in WANTED_FORMATS}
FORMATS = tuple(name for name in WANTED_FORMATS if name in SUFFIXES.values())
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
BILINEAR = Image.Resampling.BILINEAR


def to_eight_bits(values: np.ndarray, pixel_range: Any) -> Image.Image:
    """Scale values of more than 8 bits, so that the ends of the model's range become black and white."""
    float_white = 1 if np.nan_to_num(values).max() <= 1 else 255
    low, high = pixel_range or (0, float_white if values.dtype.kind == "f" else 65535)
    floats: np.ndarray = values.astype(np.float32 if low == 0 else np.float64)
    return Image.fromarray(np.nan_to_num((floats - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8))


def lower_bytes(path: Any) -> Any:
    """Return the lower bytes of 16-bit colour, which Pillow drops, or None for any other picture."""
    with open(path, "rb") as file, Image.open(file, formats=FORMATS) as image:
        tiles: Any = image.tile if image.format in ("PNG", "TIFF") else []
        for index, tile in enumerate(tiles):
            mode, *others = [tile[3]] if isinstance(tile[3], str) else tile[3]
            if mode[:-1] not in ("RGB;16", "RGBA;16"):
                return None
            # Told that the bytes have the other order, the decoder gives the lower ones.
            is_big = mode.endswith("B") or (mode.endswith("N") and sys.byteorder == "big")
            swapped = mode[:-1] + ("L" if is_big else "B")
            tiles[index] = tile._replace(args=(swapped, *others) if others else swapped)
        return np.asarray(ImageOps.exif_transpose(image)) if tiles else None


def in_srgb(image: Image.Image, profile: Any) -> Any:
    """Convert a picture by its colour profile. One that is damaged or does not fit is ignored."""
    from PIL import ImageCms

    with suppress(OSError, TypeError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        is_srgb = (source.profile.profile_description or "").startswith("sRGB")
        if image.mode in ("L", "RGB", "RGBA", "CMYK") and not is_srgb:
            mode = "RGBA" if image.mode == "RGBA" else "RGB"
            return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode=mode)
    return image


def prepare(path: Any, shape: Any, resize: str, pixel_range: Any = None, colour_profiles: bool = False) -> np.ndarray:
    """Read a picture as C x H x W floats in 0..1, just as it was done in training."""
    channels, height, width = shape
    with open(path, "rb") as file, Image.open(file, formats=FORMATS) as opened:
        side = 2 * max(height, width)
        opened.draft(None, (side, side))  # a JPEG decodes faster at a reduced size
        upright: Any = ImageOps.exif_transpose(opened)
    image = upright
    if upright.mode[0] in "IF":
        image = to_eight_bits(np.asarray(upright), pixel_range)
    elif pixel_range and (lower := lower_bytes(path)) is not None:
        image = to_eight_bits((np.asarray(upright).astype(np.uint16) << 8 | lower)[..., :3], pixel_range)
        if upright.mode == "RGBA":
            image.putalpha(upright.getchannel("A"))
    if colour_profiles and upright.info.get("icc_profile") and upright.mode[0] not in "IF":
        image = in_srgb(image, upright.info["icc_profile"])
    if channels in (1, 3) and (image.mode in ("LA", "PA", "RGBA") or "transparency" in image.info):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if channels not in MODES:
        raise ValueError(f"a picture file cannot give the {channels} channels that this model takes")
    image = image.convert(MODES[channels])
    if resize == "pad":
        scale = min(width / image.width, height / image.height)
        inner = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), BILINEAR)
        image = Image.new(image.mode, (width, height))
        image.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    elif resize == "crop":
        image = ImageOps.fit(image, (width, height), BILINEAR)
    else:
        image = image.resize((width, height), BILINEAR)
    return np.asarray(image, np.float32).reshape(height, width, channels).transpose(2, 0, 1) / 255


class Classifier:
    def __init__(self, path: Any = MODEL, threads: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(Path(path).read_bytes(), options, ["CPUExecutionProvider"])
        self.about = {k: json.loads(v) for k, v in self.session.get_modelmeta().custom_metadata_map.items()}

    def input_for(self, path: Any) -> np.ndarray:
        """Return a picture as the model takes it."""
        how = self.about["resize"]
        return prepare(path, self.about["input_shape"], how["mode"], how.get("pixel_range"), how.get("colour_profiles"))

    def __call__(self, path: Any) -> tuple[str, float]:
        """Return a picture's class, and its probability."""
        scores = self.session.run(None, {"pictures": self.input_for(path)[None]})[0][0]
        if not np.isfinite(scores).all():
            raise ValueError("the model's scores for it are not finite, so the model is damaged")
        if self.about["scores"] == "logits":
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        return self.about["classes"][scores.argmax()], float(scores.max())

    def times_ms(self, seconds: float = 2) -> list[float]:
        """Return how long each of many runs on one picture took, without its decoding."""
        feed = {"pictures": np.random.rand(1, *self.about["input_shape"]).astype(np.float32)}
        times: list[float] = []
        end = time.perf_counter() + seconds
        while time.perf_counter() < end or len(times) < 12:
            start = time.perf_counter()
            self.session.run(None, feed)
            times.append(1000 * (time.perf_counter() - start))
        return times[2:]  # the first runs warm the caches


def is_damaged(model: Path) -> bool:
    """Return whether a model differs from the checksum in the model.json beside it. Without that, it cannot be told."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        entry = json.loads(model.with_name("model.json").read_bytes())["int8" if "int8" in model.name else "onnx"]
        return entry["sha256"] != hashlib.sha256(model.read_bytes()).hexdigest()
    return False


def pictures_in(folder: Path) -> list[Path]:
    """List the pictures below a folder, but for hidden ones."""
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())
    return sorted(path for path in paths if not any(part[0] == "." for part in path.relative_to(folder).parts))


def printable(text: object) -> str:
    """Escape whatever a terminal would obey, or cannot show."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    return line.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pictures", nargs="*", help="files, or folders of them")
    parser.add_argument("--time", action="store_true", help="time the model on this device")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--int8", action="store_true", help="use model.int8.onnx")
    args = parser.parse_args()
    model = MODEL.with_name("model.int8.onnx") if args.int8 else MODEL
    if not model.exists():
        parser.error(f"there is no {model.name} beside this script: netcarve export writes it")
    if not (args.pictures or args.time) or args.threads < 1:
        parser.error("give some pictures or --time, and at least one thread")
    if is_damaged(model):
        parser.error(f"{model.name} differs from its checksum: copy it again, or remove model.json if that is meant")
    paths: list[Any] = []
    for name in args.pictures:
        found = pictures_in(Path(name)) if Path(name).is_dir() else [name]
        if not found:
            parser.error(printable(f"there are no pictures in {name}"))
        paths += found
    try:
        classifier = Classifier(model, args.threads)
    except Exception as error:  # the runtime's errors share no class
        parser.error(printable(f"{model.name} cannot be loaded ({error}): copy it again"))
    status = 0
    for path in paths:
        try:
            name, probability = classifier(path)
        except Exception as error:  # a damaged file makes a decoder fail in any way
            status = 2
            print(printable(f"{path} cannot be read ({error}). Give a JPEG or PNG file."), file=sys.stderr)
        else:
            print(printable(f"{path}: {name} ({probability:.0%})"))
    if args.time:
        deciles = statistics.quantiles(classifier.times_ms(), n=10)
        print(f"{deciles[4]:.3g} ms a picture (the median; nine in ten take under {deciles[8]:.3g} ms)")
    return status


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):  # end quietly if the reader of the lines goes away, as `head` does
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.exit(main())
