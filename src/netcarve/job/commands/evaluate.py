"""netcarve evaluate: measures a finished run's model on labelled data."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from netcarve.data import copies, linking
from netcarve.data.dataset import SPLITS, Dataset, Part, Source, Split, fingerprint, joined
from netcarve.data.names import listing
from netcarve.data.read_options import Progress, ReadOptions
from netcarve.data.splits import relabel
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job import resources, splitting
from netcarve.job.commands.predict import StoredModel, open_model
from netcarve.job.figures import Answers, figures, seen_in
from netcarve.job.folder import RunFolder
from netcarve.job.reopening import own_data
from netcarve.job.request import live_objects
from netcarve.job.run import Run
from netcarve.tasks import Classification, Task
from netcarve.tasks.catalogue import TASKS
from netcarve.training import prediction

_MOST_SEARCHED_THOROUGHLY = 3000  # pictures to evaluate on


def evaluate(
    run: Run, data: Any, split: str | None, device: str, task: Any, asked: ReadOptions, near_duplicates: bool | None
) -> dict[str, Any]:
    """Return the task's metrics on one split: by default the test split if there is one, and else all pictures."""
    if split not in (None, "all", *SPLITS):
        raise InputError(f"--split is {split!r}, but must be all, {', '.join(SPLITS)}.")
    runtime = resources.choose_runtime(device, False)
    model = open_model(run)
    settings = model.settings
    task_class = Classification
    if settings:
        task_class = replace(settings.request, objects=live_objects(task=task)).part("task", TASKS, Task)
    source = _read(data, model, run.classes, asked, runtime)
    own = None
    if settings and settings.data.fingerprint == fingerprint(source):
        # Split as it was then, so that pictures that the run trained on do not pass for new ones.
        found = splitting.stored_copies(source, RunFolder(run.absolute_path), settings.data)
        own = splitting.split(source, settings.request, found)
        splits, warnings = {name: getattr(own, name) for name in SPLITS if len(getattr(own, name))}, list(own.warnings)
    else:
        splits, warnings = _other_splits(source, run.classes)
    split = split or ("test" if "test" in splits else "all")
    pictures = _chosen(splits, split, data, source, run)

    with runtime.applied():
        if own:
            is_seen = seen_in(pictures, _trained(own, run))
            compared = "near-duplicates" if own.copies else "exact copies"
        else:
            if near_duplicates is None and settings:
                near_duplicates = settings.request.near_duplicates
            trained = [] if near_duplicates is False else _trained_pictures(run, model, runtime, asked.progress)
            side = copies.detail_side(source)
            groups, missed = _groups_with(trained, pictures, side, near_duplicates, asked.progress)
            pictures = replace(pictures, groups=groups)
            if trained:
                is_seen = groups < sum(map(len, trained))
                compared = "some near-duplicates" if missed > len(pictures) / 100 else "near-duplicates"
            else:
                is_seen, compared = _seen_by_hash(run, pictures)
        outputs = model.outputs(model.load(), prediction.input_batches(pictures), runtime.device)
        metrics = figures(Answers(task_class(run.classes, model.scores), outputs), pictures, is_seen)
    if own and split == "validation" and run.result.get("trained_on_validation"):
        warnings.append("The model has trained on these pictures. The run's validation accuracy is from before that.")
    elif own and split == "all" and "test" not in splits:
        warnings.append("The model has trained on these pictures, and the run has no test split. Give it other ones.")
    elif is_seen.any():
        warnings.append(
            f"The model has trained on {is_seen.sum():,} of these {len(pictures):,} pictures or on near-duplicates of "
            "them, which flatters the accuracy."
        )
    about = {"classes": run.classes, "samples": len(pictures), "split": split, "checked_for": compared}
    return metrics | about | {"warnings": warnings}


def _read(data: Any, model: StoredModel, classes: list[str], asked: ReadOptions, runtime: Runtime) -> Source:
    """Read the data as the run read its own. Its --label and --class-depth count only if they give its classes."""
    channels, height, width = model.input_shape
    as_run = splitting.read_options(model.settings.request, model.settings.data) if model.settings else asked
    options = replace(asked, size=(height, width), channels=channels, resize=model.resize, tones=model.tones)
    options = replace(options, group=as_run.group)
    inherited = replace(as_run, progress=asked.progress, keep_masks=asked.keep_masks or as_run.keep_masks)
    if model.settings and not (asked.label or asked.class_depth) and inherited != options:
        with suppress(InputError):
            source = resources.load(data, inherited, runtime, None)
            names = {name for part in source.parts.values() for name in part.names}
            is_own = fingerprint(source) == model.settings.data.fingerprint
            if is_own or (model.settings.data.rules > 1 and len(names.intersection(classes)) > len(names) / 2):
                return source
    return resources.load(data, options, runtime, None)


def _chosen(splits: dict[str, Split], split: str, data: Any, source: Source, run: Run) -> Split:
    if split != "all" and split not in splits:
        origin = data if isinstance(data, str | os.PathLike) else "The data"
        raise InputError(f"{origin} has no {split} split. Use --split all.")
    chosen = [part for name, part in splits.items() if split in ("all", name) and len(part)]
    if not chosen:
        data_classes = [name for part in source.parts.values() for name in part.names]
        raise InputError(
            f"The data's classes ({listing(data_classes)}) are not the model's ({listing(run.classes)}). "
            "Rename them to match, or choose others with --label or --class-depth."
        )
    return joined(*chosen) if len(chosen) > 1 else chosen[0]


def _trained(data: Dataset, run: Run) -> list[Split]:
    return [getattr(data, name) for name in _trained_names(run)]


def _trained_names(run: Run) -> list[str]:
    return ["train", "validation"] if run.result.get("trained_on_validation") else ["train"]


def _trained_pictures(run: Run, model: StoredModel, runtime: Runtime, progress: Progress) -> list[Split]:
    """Read the run's data again. There is none if it has moved or changed, or was given from Python."""
    with suppress(InputError):
        if model.settings:
            return _trained(own_data(RunFolder(run.absolute_path), model.settings, None, runtime, progress), run)
    return []


def _groups_with(
    trained: list[Split], pictures: Split, side: float, near_duplicates: bool | None, progress: Progress
) -> tuple[np.ndarray, float]:
    """Compare new pictures with each other, and with those that a run trained on.

    Returns:
        The new pictures' groups, as in `linking`, counting the trained pictures first; and about how many more of
        them a thorough search would have linked.
    """
    count = sum(map(len, trained))
    everything = joined(*trained, pictures)
    groups = linking.by_value(everything.digests())
    if trained:  # if the run has found many copies, fainter ones are believed
        groups = linking.combined(groups, linking.by_value(joined(*trained).groups_or_singles()))
    if near_duplicates is False:
        return groups[count:], 0
    is_thorough = bool(near_duplicates) or len(pictures) <= _MOST_SEARCHED_THOROUGHLY
    groups, missed = copies.search_pictures(everything, groups, count, side, is_thorough, progress)
    return groups[count:], missed


def _seen_by_hash(run: Run, pictures: Split) -> tuple[np.ndarray, str]:
    """Return which pictures share a group with an exact copy of a trained one, and what could be looked for."""
    path = RunFolder(run.absolute_path).groups
    if not path.exists():
        return np.zeros(len(pictures), bool), "nothing"
    stored = copies.read_arrays(path, *(f"{name}_digests" for name in _trained_names(run)))
    is_copy = np.isin(pictures.digests(), np.concatenate(stored))
    groups = pictures.groups_or_singles()
    return np.isin(groups, groups[is_copy]), "exact copies"


def _other_splits(source: Source, classes: Sequence[str]) -> tuple[dict[str, Split], list[str]]:
    """Return the splits, labelled by the model's classes, and any warnings."""
    warnings = list(source.warnings)
    splits = {
        name: relabel(
            _with_class_names(part, classes, warnings), classes, name if len(source.parts) > 1 else "new", warnings
        )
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
