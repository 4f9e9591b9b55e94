"""Gives pictures their class, tags or numbers, by the ONNX model beside it. It needs ONNX Runtime, NumPy and Pillow.

python predict.py PICTURE|FOLDER... [--top K] [--json] [--explain DIR]
python predict.py --time [--threads N] [--int8]
"""

from __future__ import annotations

import argparse
import hashlib
import io
import itertools
import json
import signal
import statistics
import sys
import time
from collections.abc import Callable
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
FAMILIAR = "familiar.npz"  # the features of training pictures, for a model that tells unknown ones
UNKNOWN = -1  # in place of a class
PATCH_STEPS = 12  # across a picture, in a heat map
PATCH_SIDE = 3  # in such steps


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
    if channels in (1, 3) and (image.mode in ("LA", "P", "PA", "RGBA") or "transparency" in image.info):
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


def unit_rows(features: np.ndarray) -> np.ndarray:
    return features / (np.linalg.norm(features, axis=1, keepdims=True) + 1e-12)


def similarity_to(familiar: Any, features: np.ndarray) -> np.ndarray:
    """Return how near each picture's features are to a training picture's. 0 is as near as is usual in its class.

    `familiar` has the arrays of familiar.npz.
    """
    cosines = unit_rows((unit_rows(features) - familiar["centre"]) / familiar["scale"]) @ familiar["rows"].T
    return -np.log((1.001 - cosines.max(1)) / familiar["usual_distances"][cosines.argmax(1)])


def familiarity(similarities: np.ndarray, scores: np.ndarray, rule: dict) -> np.ndarray:
    """The score is capped, because a picture that is like nothing else can give a huge one."""
    return rule["similarity_weight"] * similarities + rule["score_weight"] * scores.max(1).clip(max=rule["score_cap"])


class Decider:
    """Turns a model's outputs into answers. `netcarve predict` uses this class too.

    Each row of outputs has a picture's scores and then, if the model tells unknown pictures, its features.
    """

    def __init__(self, about: dict, folder: Path) -> None:
        self.names = about["classes"]
        self.kind = about["scores"]  # "logits" or "lengths" for one class, "tags", or "values"
        decision = about.get("decision") or {}
        self.temperature = decision.get("temperature")
        self.thresholds = {
            self.names.index(name): rule["threshold"] for name, rule in decision.get("recall", {}).items()
        }
        self.unknown: Any = decision.get("unknown")
        if self.unknown:
            content = (folder / FAMILIAR).read_bytes()
            if hashlib.sha256(content).hexdigest() != self.unknown["sha256"]:
                raise ValueError(f"{folder / FAMILIAR} is damaged, or belongs to another model")
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                self.familiar = {name: arrays[name].astype(np.float32) for name in arrays}

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        scores = outputs[:, : len(self.names)].astype(float)
        return (np.log(scores.clip(1e-9)) if self.kind == "lengths" else scores) / (self.temperature or 1)

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        logits = self.logits(outputs)
        if self.kind == "tags":
            return np.exp(-np.logaddexp(0, -logits))
        if self.kind == "lengths" and self.temperature is None:
            return np.exp(logits)
        return np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))

    def familiarity(self, outputs: np.ndarray) -> np.ndarray:
        scores, features = np.split(outputs, [len(self.names)], 1)
        return familiarity(similarity_to(self.familiar, features), scores, self.unknown)

    def classes(self, outputs: np.ndarray) -> np.ndarray:
        """Return each picture's class or UNKNOWN. A class that reaches its threshold comes before all else."""
        probabilities = self.probabilities(outputs)
        chosen = probabilities.argmax(1)
        if self.unknown:
            chosen[self.familiarity(outputs) < self.unknown["threshold"]] = UNKNOWN
        for index, threshold in self.thresholds.items():
            chosen[probabilities[:, index] >= threshold] = index
        return chosen

    def tag_thresholds(self) -> np.ndarray:
        return np.array([self.thresholds.get(index, 0.5) for index in range(len(self.names))])

    def rows(self, outputs: np.ndarray, top: int | None = None) -> list[dict]:
        """Return each picture's answer, as --json prints it."""
        if self.kind == "values":
            return [{"values": {n: float(f"{x:.6g}") for n, x in zip(self.names, row)}} for row in outputs.tolist()]
        probabilities = self.probabilities(outputs)
        rows: list[dict] = []
        for index, row in zip(self.classes(outputs), probabilities):
            likeliest = np.argsort(-row, kind="stable")
            rounded = row.round(4).tolist()
            if self.kind == "tags":
                given = likeliest[(row >= self.tag_thresholds())[likeliest]]
                rows.append({"labels": [self.names[tag] for tag in given]})
            elif index == UNKNOWN:
                rows.append({"class": "unknown", "probability": max(rounded), "unknown": True})
            else:
                rows.append({"class": self.names[index], "probability": rounded[index]})
            if top:
                rows[-1]["top"] = [{"class": self.names[k], "probability": rounded[k]} for k in likeliest[:top]]
            rows[-1]["probabilities"] = dict(zip(self.names, rounded))
        for row, value in zip(rows, self.familiarity(outputs) if self.unknown else ()):
            row |= {"unknown": row.get("unknown", False), "familiarity": round(float(value), 4)}
        return rows

    def evidence_lost(self, outputs: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        """Return how far each row of `hidden` falls short of one picture's `outputs`, in support of its answer."""
        if self.kind == "values":
            return np.abs(hidden - outputs).sum(1)
        logits = self.logits(np.concatenate([outputs, hidden]))
        index = int(logits[0].argmax())
        if self.kind != "tags" and (chosen := self.classes(outputs)[0]) != UNKNOWN:
            index = int(chosen)
        support = logits[:, index]
        if self.kind != "tags":
            support = support - np.logaddexp.reduce(np.delete(logits, index, 1), 1)
        return support[0] - support[1:]


def line(row: dict) -> str:
    """Return a picture's answer in words."""

    def listed(names: Any) -> str:
        return ", ".join(f"{name} ({row['probabilities'][name]:.0%})" for name in names)

    if "values" in row:
        values = row["values"].items()
        return ", ".join(f"{name} {value:.4g}" if len(values) > 1 else f"{value:.4g}" for name, value in values)
    top = [entry["class"] for entry in row.get("top", ())]
    if row.get("unknown"):
        return f"unknown; likeliest {listed(top)}" if top else "unknown"
    answer = row["labels"] if "labels" in row else [row["class"]]
    if "class" in row:
        return listed(list(dict.fromkeys(answer + top))[: len(top) or 1])
    others = [name for name in top if name not in answer]
    return (listed(answer) or "no tag") + (f"; not {listed(others)}" if others else "")


def heat_map(x: np.ndarray, run: Callable[[np.ndarray], np.ndarray], decider: Decider) -> np.ndarray:
    """Return, on a coarse grid, how much the answer loses when a patch is painted over in the picture's mean colour.

    This is occlusion sensitivity (Zeiler and Fergus, 2014). `run` gives the outputs for a batch.
    """
    down, across = (np.linspace(0, side, PATCH_STEPS + 1).round().astype(int) for side in x.shape[1:])
    spans = [(max(start, 0), min(start + PATCH_SIDE, PATCH_STEPS)) for start in range(-1, PATCH_STEPS - 1)]
    totals, counts = np.zeros((2, PATCH_STEPS, PATCH_STEPS))
    outputs = run(x[None])
    for top, bottom in spans:
        batch = np.repeat(x[None], len(spans), 0)
        for picture, (left, right) in zip(batch, spans):
            picture[:, down[top] : down[bottom], across[left] : across[right]] = x.mean((1, 2), keepdims=True)
        for lost, (left, right) in zip(decider.evidence_lost(outputs, run(batch)), spans):
            totals[top:bottom, left:right] += lost
            counts[top:bottom, left:right] += 1
    return totals / counts


def draw_heat_map(x: np.ndarray, heat: np.ndarray) -> Image.Image:
    """Return the picture as the model sees it, and beside it the same, red where its answer comes from."""
    scale = max(1, 224 / max(x.shape[1:]))
    size = (round(x.shape[2] * scale), round(x.shape[1] * scale))
    channels = x[:3] if len(x) >= 3 else x[[0, 0, 0]]
    picture = Image.fromarray((255 * channels).round().astype(np.uint8).transpose(1, 2, 0)).resize(size, BILINEAR)
    strength = (180 * heat.clip(0) / max(heat.max(), 1e-9)).astype(np.uint8)
    mask = Image.fromarray(strength).resize(size, Image.Resampling.BICUBIC)
    marked = Image.composite(Image.new("RGB", size, "red"), picture.convert("L").convert("RGB"), mask)
    return Image.fromarray(np.concatenate([np.asarray(picture), np.asarray(marked)], 1))


def heat_map_path(folder: Path, picture: Any, taken: set) -> Path:
    """Return NAME.heat.png, with a number if another picture of this call has had that name."""
    stem = Path(picture).stem[:200] if picture else "picture"
    names = (f"{stem}.heat.png" if number == 1 else f"{stem}-{number}.heat.png" for number in itertools.count(1))
    name = next(name for name in names if name.lower() not in taken)
    taken.add(name.lower())
    return folder / name


class Classifier:
    def __init__(self, path: Any = MODEL, threads: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(Path(path).read_bytes(), options, ["CPUExecutionProvider"])
        self.about = {k: json.loads(v) for k, v in self.session.get_modelmeta().custom_metadata_map.items()}
        self.decider = Decider(self.about, Path(path).parent)

    def input_for(self, path: Any) -> np.ndarray:
        """Return a picture as the model takes it."""
        how = self.about["resize"]
        return prepare(path, self.about["input_shape"], how["mode"], how.get("pixel_range"), how.get("colour_profiles"))

    def outputs(self, batch: np.ndarray) -> np.ndarray:
        outputs = np.concatenate(self.session.run(None, {"pictures": batch}), 1)
        if not np.isfinite(outputs).all():
            raise ValueError("the model's scores for it are not finite, so the model is damaged")
        return outputs

    def answer(self, path: Any, top: int | None = None) -> dict:
        """Return what --json prints for a picture. This serves every kind of model."""
        return self.decider.rows(self.outputs(self.input_for(path)[None]), top)[0]

    def __call__(self, path: Any) -> tuple[str, float]:
        """Return a picture's class, and its probability."""
        if self.decider.kind in ("tags", "values"):
            raise ValueError("this model gives no class: call answer(path)")
        outputs = self.outputs(self.input_for(path)[None])
        row = self.decider.rows(outputs)[0]
        probabilities = self.decider.probabilities(outputs)[0]
        exact = probabilities.max() if row.get("unknown") else probabilities[self.decider.names.index(row["class"])]
        return row["class"], float(exact)

    def explain(self, path: Any) -> Image.Image:
        """Return a picture beside its heat map."""
        x = self.input_for(path)
        return draw_heat_map(x, heat_map(x, self.outputs, self.decider))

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


def print_answers(classifier: Classifier, paths: list, args: argparse.Namespace) -> int:
    status = 0
    rows = []
    taken: set = set()
    for path in paths:
        try:
            row = {"file": str(path), **classifier.answer(path, args.top)}
        except Exception as error:  # a damaged file makes a decoder fail in any way
            status = 2
            print(printable(f"{path} cannot be read ({error}). Give a JPEG or PNG file."), file=sys.stderr)
            continue
        if args.explain:
            row["heat_map"] = str(heat_map_path(args.explain, path, taken))
            try:
                args.explain.mkdir(parents=True, exist_ok=True)
                classifier.explain(path).save(row["heat_map"])
            except OSError as error:
                print(printable(f"Cannot write to {args.explain} ({error}). Choose another folder."), file=sys.stderr)
                return 2
        if args.json:
            rows.append(row)
        else:
            print(printable(f"{path}: {line(row)}"))
    if args.json:
        print(json.dumps(rows, indent=2))
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pictures", nargs="*", help="files, or folders of them")
    parser.add_argument("--top", type=int, metavar="K", help="give the K likeliest classes")
    parser.add_argument("--json", action="store_true", help="print JSON, with every class's probability")
    parser.add_argument("--explain", type=Path, metavar="DIR", help="write a heat map of each picture there")
    parser.add_argument("--time", action="store_true", help="time the model on this device")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--int8", action="store_true", help="use model.int8.onnx")
    args = parser.parse_args()
    model = MODEL.with_name("model.int8.onnx") if args.int8 else MODEL
    if not model.exists():
        parser.error(f"there is no {model.name} beside this script: netcarve export writes it")
    if not (args.pictures or args.time) or args.threads < 1:
        parser.error("give some pictures or --time, and at least one thread")
    if args.top is not None and args.top < 1:
        parser.error("--top must be 1 or more")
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
    status = print_answers(classifier, paths, args)
    if args.time:
        deciles = statistics.quantiles(classifier.times_ms(), n=10)
        print(f"{deciles[4]:.3g} ms a picture (the median; nine in ten take under {deciles[8]:.3g} ms)")
    return status


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):  # end quietly if the reader of the lines goes away, as `head` does
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.exit(main())
