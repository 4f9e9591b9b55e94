"""What int8 costs in accuracy: netcarve's quantising against ONNX Runtime's own, on the same fine-tuned networks.

    python benchmarks/quantising.py TASKS_DIR [--seconds 20] [--cases aerial:timm/resnet18.a1_in1k ...]

real_task_sources.py makes the tasks. Both quantisers see the same 64 training pictures, and give each filter 7 bits and
a scale of its own. The errors are those on up to 500 of a task's spare pictures.
"""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from measuring import measure, print_row
from onnxruntime import quantization

from netcarve.export.predict import Classifier, prepare
from netcarve.export.targets.int8 import quantise

V3, V4 = "timm/mobilenetv3_large_100.ra_in1k", "timm/mobilenetv4_conv_small.e2400_r224_in1k"
CASES = (f"aerial:{V3}", f"aerial:{V4}", "clothing:timm/resnet18.a1_in1k", f"grocery:{V4}", f"solar:{V4}")
CASES += (f"steel:{V3}", f"letters:{V4}", "speakers:none")


def fine_tune(task: Path, start: str, seconds: int, out: Path) -> Path:
    flags = ["--no-test", "--no-int8", "--pretrained", start, "--time", f"{seconds}s", "--out", out]
    measure("-m", "netcarve", "search", task / "train", *flags)
    return out / "model" / "model.onnx"


def load_pictures(folder: Path, count: int, model: Path) -> tuple[np.ndarray, np.ndarray]:
    about = Classifier(model).about
    paths = sorted(folder.glob("*/*"))
    paths = random.Random(0).sample(paths, min(count, len(paths)))
    pictures = [prepare(path, about["input_shape"], about["resize"]["mode"]) for path in paths]
    return np.stack(pictures), np.array([about["classes"].index(path.parent.name) for path in paths])


def plainly_quantised(model: Path, pictures: np.ndarray) -> bytes:
    class Reader(quantization.CalibrationDataReader):
        feeds = ({"pictures": picture[None]} for picture in pictures)

        def get_next(self) -> dict | None:
            return next(self.feeds, None)

    out = model.with_name("plain.onnx")
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(model, out, Reader(), per_channel=True, reduce_range=True, activation_type=unsigned)
    return out.read_bytes()


def answers(content: bytes, pictures: np.ndarray) -> np.ndarray:
    session = onnxruntime.InferenceSession(content)
    return np.array([session.run(None, {"pictures": picture[None]})[0].argmax() for picture in pictures])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks_dir", type=Path)
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="TASK:PRETRAINED")
    args = parser.parse_args()

    print_row("Task", "Start", "Floats", "ONNX Runtime's int8", "netcarve's int8")
    print_row(*["---"] * 5)
    for case in args.cases:
        name, start = case.split(":")
        with tempfile.TemporaryDirectory() as scratch:
            model = fine_tune(args.tasks_dir / name, start, args.seconds, Path(scratch, "run"))
            calibration, _ = load_pictures(args.tasks_dir / name / "train", 64, model)
            pictures, labels = load_pictures(args.tasks_dir / name / "spare", 500, model)
            floats = model.read_bytes()
            forms = floats, plainly_quantised(model, calibration), quantise(floats, [torch.from_numpy(calibration)])
        print_row(name, start, *(f"{np.mean(answers(form, pictures) != labels):.1%}" for form in forms))


if __name__ == "__main__":
    main()
