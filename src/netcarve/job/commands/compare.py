"""netcarve compare: runs side by side, with a paired test on the pictures that none of them has trained on."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from netcarve.data.dataset import MULTILABEL, REGRESSION, Split
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError
from netcarve.job import resources, statistics
from netcarve.job.folder import RunFolder
from netcarve.job.labelled_data import LabelledData
from netcarve.job.reopening import place_of
from netcarve.job.run import Run
from netcarve.job.stored_model import StoredModel, open_model
from netcarve.tasks.intervals import mean_interval

_LEVEL = 0.05
_FEWEST_PICTURES = 6  # with fewer, no difference can reach that level


def compare(runs: Sequence[Run], data: Any, device: str, asked: ReadOptions) -> dict[str, Any]:
    """Compare each later run with the first. The labels are those of `data`, or else of the last run's."""
    if len(runs) < 2:
        raise InputError("Comparing takes two runs or more. For one, use netcarve evaluate.")
    models = [open_model(run) for run in runs]
    kind = _common_task(models)
    last = models[-1].settings
    if data is None:
        RunFolder(runs[-1].path).require_started()
        assert last
        data = place_of(RunFolder(runs[-1].path), last.request, None)

    runtime = resources.choose_runtime(device, False)
    with runtime.applied():
        readings = [LabelledData(run, model, data, asked, runtime, like=last) for run, model in zip(runs, models)]
        shared = _in_common([_unseen_pictures(reading) for reading in readings])
        errors = [_errors(model, models, pictures, runtime.device) for model, pictures in zip(models, shared)]
    if kind == REGRESSION:
        metric, figures = "mae", errors
    elif any(run.result["metric"] == "balanced" for run in runs):
        counts = np.bincount(shared[0].labels)
        weights = counts.sum() / np.count_nonzero(counts) / counts[shared[0].labels]
        metric, figures = "balanced_accuracy", [(1 - each) * weights for each in errors]
    else:
        metric, figures = "accuracy", [1 - each for each in errors]

    groups = shared[-1].groups_or_singles()
    rows = [_about(run) | {metric: float(each.mean())} for run, each in zip(runs, figures)]
    for row, each in zip(rows[1:], figures[1:]):
        row |= _against_first(each - figures[0], groups, comparisons=len(runs) - 1, is_error=metric == "mae")
    warnings = [warning for reading in readings if not reading.is_own for warning in reading.warnings]
    if kind == REGRESSION and len({tuple(sorted(run.classes)) for run in runs}) > 1:
        warnings.append(f"The runs' numbers have different names. All are measured against {runs[-1].classes[0]!r}.")
    about = {"task": kind, "metric": metric, "samples": len(groups)}
    return about | {"runs": rows, "warnings": list(dict.fromkeys(warnings))}


def _common_task(models: list[StoredModel]) -> str:
    kinds = list(dict.fromkeys(model.task.label_kind for model in models))
    if len(kinds) > 1:
        raise InputError(f"These runs have different tasks ({' and '.join(kinds)}). Compare runs of one task.")
    return kinds[0]


def _unseen_pictures(reading: LabelledData) -> tuple[Split, np.ndarray]:
    """Return the pictures and their names. Validation pictures are left out too, since they have chosen the model."""
    pictures, is_seen, checked_for = reading.seen(reading.pictures(), ["train", "validation"])
    if checked_for == "nothing":
        raise InputError(
            f"What {reading.run.path} has trained on is not known: its data has moved or changed. Put it back."
        )
    pictures = pictures.take(~is_seen)
    return pictures, np.array(reading.source.picture_names())[pictures.places]


def _in_common(forms: list[tuple[Split, np.ndarray]]) -> list[Split]:
    """Return, of each model's form of the data, the pictures that all have, in one order."""
    common = functools.reduce(np.intersect1d, [names for _, names in forms])
    if len(common) < _FEWEST_PICTURES:
        raise InputError(
            f"Only {len(common)} of these pictures are new to all the runs, which is too few to compare them on. "
            "Give other labelled pictures with --data. Runs share a test split if one is an update of the other."
        )
    return [split.take(np.intersect1d(names, common, return_indices=True)[1]) for split, names in forms]


def _errors(model: StoredModel, rivals: list[StoredModel], pictures: Split, device: str) -> np.ndarray:
    """Return each picture's error. Of tags, only those count that all the models have."""
    task = model.task
    outputs = model.outputs_for(pictures, device)
    if task.label_kind != MULTILABEL:
        return task.errors(outputs, pictures.targets)
    shared = [index for index, tag in enumerate(task.classes) if all(tag in rival.task.classes for rival in rivals)]
    return task.errors(outputs[:, shared], pictures.targets[:, shared])


def _about(run: Run) -> dict[str, Any]:
    return {"run": str(run.path), "macs": run.macs, "params": run.params, "latency_ms": run.latency_ms}


def _against_first(differences: np.ndarray, groups: np.ndarray, comparisons: int, is_error: bool) -> dict[str, Any]:
    p_value = min(1.0, comparisons * statistics.paired_p_value(differences, groups))  # by Bonferroni's correction
    is_better = (differences.mean() < 0) == is_error
    return {
        "difference": float(differences.mean()),
        "difference_interval": mean_interval(differences, groups),
        "p_value": p_value,
        "verdict": "noise" if p_value > _LEVEL else "better" if is_better else "worse",
    }
