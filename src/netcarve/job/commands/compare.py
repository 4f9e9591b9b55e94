"""netcarve compare: runs side by side, with a paired test on the pictures that none of them has trained on."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from netcarve.data.dataset import CLASSES, REGRESSION, Split
from netcarve.data.read_options import ReadOptions
from netcarve.engine.runtime import Runtime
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
    kinds = list(dict.fromkeys(model.task.label_kind for model in models))
    if len(kinds) > 1:
        raise InputError(f"These runs have different tasks ({' and '.join(kinds)}). Compare runs of one task.")
    if kinds[0] != CLASSES and len({frozenset(run.classes) for run in runs}) > 1 and len(runs[0].classes) > 1:
        raise InputError("These runs have different tags or numbers. Measure each with netcarve evaluate.")
    if data is None:
        last = RunFolder(runs[-1].path)
        last.require_started()
        assert models[-1].settings
        data = place_of(last, models[-1].settings.request, None)

    runtime = resources.choose_runtime(device, False)
    warnings: list[str] = []
    with runtime.applied():
        unseen = [_unseen_pictures(run, model, data, asked, runtime, warnings) for run, model in zip(runs, models)]
        shared = _in_common(unseen)
        errors = [
            model.task.errors(model.outputs_for(pictures, runtime.device), pictures.targets)
            for model, pictures in zip(models, shared)
        ]
    is_balanced = any(run.result["metric"] == "balanced" for run in runs)
    metric = "mae" if kinds[0] == REGRESSION else "balanced_accuracy" if is_balanced else "accuracy"
    figures = [each if metric == "mae" else 1 - each for each in errors]
    if is_balanced:
        counts = np.bincount(shared[0].labels)
        figures = [each * len(each) / np.count_nonzero(counts) / counts[shared[0].labels] for each in figures]

    groups = shared[-1].groups_or_singles()
    rows = [_about(run) | {metric: float(each.mean())} for run, each in zip(runs, figures)]
    for row, each in zip(rows[1:], figures[1:]):
        row |= _against_first(each - figures[0], groups, comparisons=len(runs) - 1, is_error=metric == "mae")
    about = {"task": kinds[0], "metric": metric, "samples": len(groups)}
    return about | {"runs": rows, "warnings": list(dict.fromkeys(warnings))}


def _unseen_pictures(
    run: Run, model: StoredModel, data: Any, asked: ReadOptions, runtime: Runtime, warnings: list[str]
) -> Split:
    """Leave out the validation pictures too: they have chosen the model, even if it did not train on them."""
    labelled = LabelledData(run, model, data, asked, runtime)
    pictures, is_seen, checked_for = labelled.seen(labelled.pictures(), ["train", "validation"])
    if checked_for == "nothing":
        raise InputError(
            f"What {run.path} has trained on is not known, since its data has moved or changed. Put it back."
        )
    warnings += [] if labelled.is_own else labelled.warnings
    return pictures.take(~is_seen)


def _in_common(splits: list[Split]) -> list[Split]:
    """Return, of each model's form of the data, the pictures that all have, in one order."""
    places = [split.places for split in splits if split.places is not None]
    common = functools.reduce(np.intersect1d, places)
    if len(common) < _FEWEST_PICTURES:
        raise InputError(
            f"Only {len(common)} of these pictures are new to all the runs, which is too few to compare them on. "
            "Give other labelled pictures with --data. Runs share a test split if one is an update of the other."
        )
    return [split.take(np.intersect1d(own, common, return_indices=True)[1]) for split, own in zip(splits, places)]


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
