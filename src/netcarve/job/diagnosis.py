"""diagnosis.json: which classes a model confuses, the mistakes that it is surest of, and some near-duplicates."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from netcarve import storage
from netcarve.data.dataset import SPLITS, Dataset, Split, joined
from netcarve.report.data_uris import data_uri
from netcarve.storage.schemas import DIAGNOSIS
from netcarve.tasks import Prediction

_MAX_MISTAKES = 24
_MAX_GROUPS, _MAX_MEMBERS = 6, 5
_THUMBNAIL_SIDE = 96
_LOSSLESS_SIDE = 48


def write_diagnosis(
    path: Path, predictions: Sequence[Prediction], split: Split, name: str, groups: Sequence[dict[str, Any]] = ()
) -> None:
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
    storage.write(path, DIAGNOSIS, content | {"groups": groups})


def some_groups(data: Dataset) -> list[dict[str, Any]]:
    """Show a few groups: some that straddle the splits, if any do, and then some that are picked at random."""
    splits = [getattr(data, name) for name in SPLITS]
    pictures = joined(*splits)
    places = np.repeat(np.arange(len(SPLITS)), [len(split) for split in splits])
    groups = pictures.groups_or_singles()
    numbers, sizes = np.unique(groups, return_counts=True)
    shuffled = np.random.default_rng(0).permutation(numbers[sizes > 1])
    straddling = shuffled[np.isin(shuffled, groups[places == 0]) & np.isin(shuffled, groups[places > 0])]
    chosen = list(dict.fromkeys([*straddling[: _MAX_GROUPS // 2], *shuffled[:_MAX_GROUPS]]))[:_MAX_GROUPS]
    shown = []
    for number in chosen:
        positions = np.flatnonzero(groups == number)
        some = positions[np.linspace(0, len(positions) - 1, min(_MAX_MEMBERS, len(positions))).round().astype(int)]
        members = [
            {"split": SPLITS[place], "picture": _thumbnail(pixels)}
            for place, pixels in zip(places[some], pictures.take(some).pixels())
        ]
        shown.append({"label": int(pictures.labels[some[0]]), "size": len(positions), "members": members})
    return shown


def _thumbnail(pixels: np.ndarray) -> str:
    picture = Image.fromarray(np.ascontiguousarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]))
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return data_uri(picture, "png" if max(picture.size) <= _LOSSLESS_SIDE else "jpeg")
