"""diagnosis.json: which classes a model confuses, and the mistakes that it is surest of."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from netcarve.data.dataset import Split
from netcarve.files import write_bytes
from netcarve.report.embedding import data_uri

FORMAT = 1
_MISTAKES, _SIDE = 24, 96
_LOSSLESS_SIDE = 48


def write_diagnosis(path: Path, probabilities: np.ndarray, split: Split, name: str) -> None:
    """`probabilities` has a row for each picture of the split called `name`."""
    labels, classes = split.labels.astype(np.int64), probabilities.shape[1]
    answers = probabilities.argmax(1)
    sureness = np.nan_to_num(probabilities[np.arange(len(labels)), answers].astype(float), posinf=1)
    cells, counts = np.unique(labels * classes + answers, return_counts=True)
    wrong = np.flatnonzero(answers != labels)
    worst = wrong[np.argsort(-sureness[wrong], kind="stable")[:_MISTAKES]]
    mistakes = [
        {
            "label": int(labels[index]),
            "answer": int(answers[index]),
            "probability": round(float(sureness[index]), 4),
            "picture": _thumbnail(split.take(slice(index, index + 1)).pixels()[0]),
        }
        for index in worst
    ]
    confusion = np.stack([*np.divmod(cells, classes), counts], 1).tolist()
    content = {"format": FORMAT, "split": name, "samples": len(labels), "confusion": confusion, "mistakes": mistakes}
    write_bytes(path, (json.dumps(content) + "\n").encode())  # indented, each count would take five lines


def _thumbnail(pixels: np.ndarray) -> str:
    picture = Image.fromarray(np.ascontiguousarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]))
    picture.thumbnail((_SIDE, _SIDE))
    return data_uri(picture, "png" if max(picture.size) <= _LOSSLESS_SIDE else "jpeg")
