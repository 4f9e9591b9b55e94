"""diagnosis.json: which classes a model confuses, and the mistakes that it is surest of."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from netcarve import storage
from netcarve.data.dataset import Split
from netcarve.report.data_uris import data_uri
from netcarve.storage.schemas import DIAGNOSIS
from netcarve.tasks import Prediction

_MAX_MISTAKES = 24
_THUMBNAIL_SIDE = 96
_LOSSLESS_SIDE = 48


def write_diagnosis(path: Path, predictions: Sequence[Prediction], split: Split, name: str) -> None:
    """Write the file for the split called `name`, given a prediction for each of its pictures."""
    labels = split.labels.astype(np.int64)
    answers = np.array([prediction.label for prediction in predictions], np.int64)
    confidence = np.nan_to_num([prediction.probability for prediction in predictions], posinf=1)
    wrong = np.flatnonzero(answers != labels)
    surest = wrong[np.argsort(-confidence[wrong], kind="stable")[:_MAX_MISTAKES]]
    mistakes = [
        {
            "label": int(labels[index]),
            "answer": int(answers[index]),
            "probability": round(float(confidence[index]), 4),
            "picture": _thumbnail(split.take(slice(index, index + 1)).pixels()[0]),
        }
        for index in surest
    ]
    pairs = Counter(zip(labels.tolist(), answers.tolist()))
    confusion = [[label, answer, count] for (label, answer), count in sorted(pairs.items())]
    content = {"split": name, "samples": len(labels), "confusion": confusion, "mistakes": mistakes}
    storage.write(path, DIAGNOSIS, content)


def _thumbnail(pixels: np.ndarray) -> str:
    picture = Image.fromarray(np.ascontiguousarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]))
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return data_uri(picture, "png" if max(picture.size) <= _LOSSLESS_SIDE else "jpeg")
