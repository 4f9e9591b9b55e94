"""diagnosis.json: what a model gets wrong, how well its probabilities hold, and some near-duplicates."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from netcarve import storage
from netcarve.data.dataset import CLASSES, REGRESSION, SPLITS, Dataset, Split, joined, sample_positions
from netcarve.job.figures import Answers
from netcarve.report.data_uris import data_uri
from netcarve.storage.schemas import DIAGNOSIS
from netcarve.tasks import Prediction, Task
from netcarve.tasks.base import BuiltInTask
from netcarve.tasks.curves import precision_and_recall

_MAX_MISTAKES = 24
_MAX_GROUPS, _MAX_MEMBERS = 6, 5
_MAX_POINTS = 300
_THUMBNAIL_SIDE = 96
_LOSSLESS_SIDE = 48


def write_diagnosis(
    path: Path,
    predictions: Sequence[Prediction],
    split: Split,
    name: str,
    groups: Sequence[dict[str, Any]] = (),
    **more: Any,
) -> None:
    """Write the file for the split called `name`, given a prediction for each of its pictures if they have classes."""
    labels = split.labels[: len(predictions)]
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
    content = {"split": name, "samples": len(split), "confusion": confusion, "mistakes": mistakes}
    storage.write(path, DIAGNOSIS, content | {"groups": groups, **more})


def details_of_task(answers: Answers, split: Split, name: str) -> dict[str, Any]:
    """Return the fields that only some tasks have: a curve for two classes, or the worst tags or numbers."""
    task = answers.task
    if task.label_kind == CLASSES:
        if len(task.classes) != 2 or len(np.unique(split.labels)) != 2:
            return {}
        rarer = 1 - int(np.bincount(split.labels).argmax())
        probabilities = task.probabilities(answers.outputs.double())[:, rarer].numpy()
        source = f"the {len(split):,} {name} pictures"
        return {"curve": curve(task.classes[rarer], np.nan_to_num(probabilities), split.labels == rarer, source)}
    assert isinstance(task, BuiltInTask)
    given = task.answers(answers.outputs)
    doubts = task.doubts(answers.outputs, split.targets)
    worst = [index for index in np.argsort(-doubts)[:_MAX_MISTAKES] if (given[index] != split.targets[index]).any()]
    misses = [
        {"label": task.as_text(split.targets[index]), "answer": task.as_text(given[index]), "picture": thumbnail}
        for index, thumbnail in zip(worst, thumbnails(split.take(np.array(worst, int))))
    ]
    if task.label_kind != REGRESSION:
        return {"misses": misses}
    shown = sample_positions(len(split), _MAX_POINTS)
    return {"misses": misses, "scatter": np.stack([split.targets[shown, 0], given[shown, 0]], 1).tolist()}


def curve(name: str, probabilities: np.ndarray, is_positive: np.ndarray, source: str) -> dict[str, Any]:
    precision, recall = precision_and_recall(probabilities, is_positive)
    shown = np.unique(np.linspace(0, len(recall) - 1, _MAX_POINTS).round().astype(int))
    return {"name": name, "source": source, "points": np.stack([recall, precision], 1)[shown].round(4).tolist()}


def thumbnails(split: Split) -> list[str]:
    return [_thumbnail(pixels) for pixels in split.pixels()]


def some_groups(data: Dataset, task: Task) -> list[dict[str, Any]]:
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
        if isinstance(task, BuiltInTask) and task.label_kind != CLASSES:
            shown[-1]["name"] = task.as_text(pictures.targets[some[0]])
    return shown


def _thumbnail(pixels: np.ndarray) -> str:
    picture = Image.fromarray(np.ascontiguousarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]))
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return data_uri(picture, "png" if max(picture.size) <= _LOSSLESS_SIDE else "jpeg")
