"""netcarve evaluate: measures a finished run's model on labelled data."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from netcarve.data.dataset import SPLITS, Part, Source, Split, fingerprint
from netcarve.data.names import listing
from netcarve.data.read_options import Progress, ReadOptions
from netcarve.data.splits import relabel
from netcarve.errors import InputError
from netcarve.job import resources, splitting
from netcarve.job.commands.predict import open_model
from netcarve.job.request import live_objects
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.tasks import Classification, Task
from netcarve.tasks.catalogue import TASKS
from netcarve.training import prediction


def evaluate(run: Run, data: Any, split: str | None, device: str, task: Any, progress: Progress) -> dict[str, Any]:
    """Return the task's metrics on one split: by default the test split if there is one, and else all pictures."""
    if split not in (None, "all", *SPLITS):
        raise InputError(f"--split is {split!r}, but must be all, {', '.join(SPLITS)}.")
    runtime = resources.choose_runtime(device, False)
    model = open_model(run)
    settings = model.settings
    task_class, group = Classification, None
    if settings:
        task_class = replace(settings.request, objects=live_objects(task=task)).part("task", TASKS, Task)
        group = settings.request.group
    options = ReadOptions(model.input_shape[1:], model.input_shape[0], model.resize, group, progress=progress)
    source = resources.load(data, options, runtime, None)
    is_own_data = settings is not None and settings.data.fingerprint == fingerprint(source)
    splits, warnings = _own_splits(source, settings) if settings and is_own_data else _other_splits(source, run.classes)
    split = split or ("test" if "test" in splits else "all")
    if split != "all" and split not in splits:
        origin = data if isinstance(data, str | os.PathLike) else "The data"
        raise InputError(f"{origin} has no {split} split. Use --split all.")
    chosen = [part for name, part in splits.items() if split in ("all", name) and len(part)]
    if not chosen:
        data_classes = [name for part in source.parts.values() for name in part.names]
        raise InputError(
            f"The data's classes ({listing(data_classes)}) are not the model's ({listing(run.classes)}). "
            "Rename them to match."
        )
    if is_own_data and split == "validation" and run.result.get("trained_on_validation"):
        warnings.append("The model has trained on these pictures. The run's validation accuracy is from before that.")
    if is_own_data and split == "all" and "test" not in splits:
        warnings.append("The model has trained on these pictures, and the run has no test split. Give it other ones.")
    with runtime.applied():
        batches = itertools.chain.from_iterable(map(prediction.input_batches, chosen))
        outputs = model.outputs(model.load(), batches, runtime.device)
    labels = np.concatenate([part.labels for part in chosen])
    metrics = task_class(run.classes, model.scores).metrics(outputs, labels)
    return {**metrics, "classes": run.classes, "samples": len(labels), "split": split, "warnings": warnings}


def _own_splits(source: Source, settings: Settings) -> tuple[dict[str, Split], list[str]]:
    """Split the run's own data as it was then, so that pictures it trained on do not pass for new ones."""
    data = splitting.split(source, settings.request)
    return {name: getattr(data, name) for name in SPLITS if len(getattr(data, name))}, list(data.warnings)


def _other_splits(source: Source, classes: Sequence[str]) -> tuple[dict[str, Split], list[str]]:
    """Return the splits, labelled by the model's classes, and any warnings."""
    warnings = list(source.warnings)
    splits = {
        name: relabel(_with_class_names(part, classes, warnings), classes, name, warnings)
        for name, part in source.parts.items()
    }
    return splits, warnings


def _with_class_names(part: Part, classes: Sequence[str], warnings: list[str]) -> Part:
    """Take labels that are bare numbers as positions among the model's classes, if those have names."""
    numbers = {str(index) for index in range(len(classes))}
    if set(part.names) <= numbers and numbers.isdisjoint(classes):
        warnings.append(f"The labels are numbers, and are taken as places among the classes: 0 is {classes[0]!r}.")
        return Part(part.images, part.labels, [classes[int(name)] for name in part.names])
    return part
