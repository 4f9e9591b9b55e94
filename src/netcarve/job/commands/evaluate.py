"""netcarve evaluate: measures a finished run's model on labelled data."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from netcarve.data.dataset import CLASSES, SPLITS, Split
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError
from netcarve.export.predict import UNKNOWN
from netcarve.job import resources
from netcarve.job.decision import with_temperature
from netcarve.job.figures import Answers, figures
from netcarve.job.labelled_data import LabelledData, trained_splits
from netcarve.job.request import live_objects
from netcarve.job.run import Run
from netcarve.job.stored_model import StoredModel, open_model
from netcarve.tasks import MultiLabel, Task
from netcarve.training import prediction


def evaluate(
    run: Run, data: Any, split: str | None, device: str, task: Any, asked: ReadOptions, near_duplicates: bool | None
) -> dict[str, Any]:
    """Return the task's metrics on one split: by default the test split if there is one, and else all pictures."""
    if split not in (None, "all", *SPLITS):
        raise InputError(f"--split is {split!r}, but must be all, {', '.join(SPLITS)}.")
    runtime = resources.choose_runtime(device, False)
    model = open_model(run)
    own_task: Task = model.task
    if settings := model.settings:
        settings = replace(settings, request=replace(settings.request, objects=live_objects(task=task)))
        own_task = with_temperature(settings.exported_task, own_task.temperature)
    labelled = LabelledData(run, model, data, asked, runtime)
    split = split or ("test" if "test" in labelled.splits else "all")
    chosen = labelled.pictures(SPLITS if split == "all" else [split])

    with runtime.applied():
        pictures, is_seen, checked_for = labelled.seen(chosen, trained_splits(run), near_duplicates)
        answers, rules = decided(model, own_task, pictures, runtime.device)
        metrics = figures(answers, pictures, is_seen)
    warnings = labelled.warnings
    if labelled.is_own and split == "validation" and run.result.get("trained_on_validation"):
        warnings.append("The model has trained on these pictures. The run's validation accuracy is from before that.")
    elif labelled.is_own and split == "all" and "test" not in labelled.splits:
        warnings.append("The model has trained on these pictures, and the run has no test split. Give it other ones.")
    elif is_seen.any():
        warnings.append(
            f"The model has trained on {is_seen.sum():,} of these {len(pictures):,} pictures or on near-duplicates of "
            "them, which flatters the accuracy."
        )
    about = {"task": own_task.label_kind, "classes": run.classes, "samples": len(pictures), "split": split}
    return metrics | about | {"rules": rules, "checked_for": checked_for, "warnings": warnings}


def decided(model: StoredModel, task: Task, pictures: Split, device: str) -> tuple[Answers, dict[str, Any] | None]:
    """Return the answers that `predict` would give, and what the model's rules do to them, if it has any."""
    decider = model.decider()
    chosen = []

    def scores() -> Iterator[Tensor]:
        for outputs in model.outputs(model.load_to_decide(), prediction.input_batches(pictures), device):
            chosen.append(decider.classes(outputs.numpy()))
            yield outputs[:, : len(task.classes)]

    if isinstance(task, MultiLabel):
        task.thresholds = decider.tag_thresholds()
    answers = Answers(task, scores())
    if not (decider.thresholds or decider.unknown):
        return answers, None
    rules: dict[str, Any] = {"unknown": None, "recall": {}}
    if task.label_kind == CLASSES:
        rules["accuracy_without"] = float((answers.labels == pictures.labels).mean())
        answers.labels = np.concatenate(chosen)
        rules["unknown"] = float((answers.labels == UNKNOWN).mean()) if decider.unknown else None
    for index in decider.thresholds:
        is_given = task.answers(answers.outputs)[:, index] if isinstance(task, MultiLabel) else answers.labels == index
        rules["recall"][task.classes[index]] = outcome(is_given, is_positive(pictures, index))
    return answers, rules


def is_positive(pictures: Split, index: int) -> np.ndarray:
    """Mark the pictures that have a class or a tag."""
    return pictures.labels == index if pictures.values is None else pictures.values[:, index] > 0


def outcome(is_given: np.ndarray, is_true: np.ndarray) -> dict[str, int]:
    """Count the pictures with and without a class, and how many of each are given it."""
    return {
        "positives": int(is_true.sum()),
        "caught": int((is_given & is_true).sum()),
        "others": int((~is_true).sum()),
        "false_alarms": int((is_given & ~is_true).sum()),
    }
