"""Names the class of pictures, with the ONNX model beside this file. It needs only ONNX Runtime, NumPy and Pillow.

python predict.py PICTURE...
python predict.py --time [--threads N] [--int8]
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

MODEL = Path(__file__).with_name("model.onnx")
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
BILINEAR = Image.Resampling.BILINEAR


def to_eight_bits(image: Image.Image) -> Image.Image:
    """Convert a picture of 16-bit integers, or of floats in 0..1 or 0..255."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    float_white = 1 if values.max() <= 1 else 255
    white = 65535 if image.mode[0] == "I" else float_white
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def prepare(path: Any, shape: Any, resize: str) -> np.ndarray:
    """Read a picture as C x H x W floats in 0..1, just as it was done in training."""
    channels, height, width = shape
    with open(path, "rb") as file, Image.open(file, formats=FORMATS) as opened:
        side = 2 * max(height, width)
        opened.draft(None, (side, side))  # a JPEG decodes faster at a reduced size
        image: Any = ImageOps.exif_transpose(opened)
    if image.mode[0] in "IF":
        image = to_eight_bits(image)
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

    def __call__(self, path: Any) -> tuple[str, float]:
        """Return a picture's class, and its probability."""
        x = prepare(path, self.about["input_shape"], self.about["resize"]["mode"])
        scores = self.session.run(None, {"pictures": x[None]})[0][0]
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


def printable(text: object) -> str:
    """Escape whatever a terminal would obey, or cannot show."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    return line.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pictures", nargs="*")
    parser.add_argument("--time", action="store_true", help="time the model on this device")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--int8", action="store_true", help="use model.int8.onnx")
    args = parser.parse_args()
    model = MODEL.with_name("model.int8.onnx") if args.int8 else MODEL
    if not model.exists():
        parser.error(f"there is no {model.name} beside this script: netcarve export writes it")
    if not (args.pictures or args.time) or args.threads < 1:
        parser.error("give some pictures or --time, and at least one thread")
    classifier = Classifier(model, args.threads)
    status = 0
    for path in args.pictures:
        try:
            name, probability = classifier(path)
            print(printable(f"{path}: {name} ({probability:.0%})"))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            status = 2
            print(printable(f"{path} cannot be read ({error}). Give a JPEG or PNG file."), file=sys.stderr)
    if args.time:
        deciles = statistics.quantiles(classifier.times_ms(), n=10)
        print(f"{deciles[4]:.3g} ms a picture (the median; nine in ten take under {deciles[8]:.3g} ms)")
    return status


if __name__ == "__main__":
    sys.exit(main())
