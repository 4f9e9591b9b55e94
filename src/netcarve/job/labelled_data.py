"""Reads labelled data for a finished model, and finds the pictures among it that are not new to that model."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from netcarve.data import copies, linking
from netcarve.data.dataset import SPLITS, Part, Source, Split, fingerprint, joined
from netcarve.data.names import listing
from netcarve.data.read_options import Progress, ReadOptions
from netcarve.data.splits import relabel
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job import resources, splitting
from netcarve.job.figures import seen_in
from netcarve.job.folder import RunFolder
from netcarve.job.reopening import own_data
from netcarve.job.run import Run
from netcarve.job.stored_model import StoredModel

_MOST_SEARCHED_THOROUGHLY = 3000  # pictures to evaluate on


class Seen(NamedTuple):
    """Which of some pictures a run has had, or has had near-duplicates of.

    Attributes:
        pictures: They have groups now.
        mask: Marks those that it has had.
        checked_for: What could be looked for: "near-duplicates", "some near-duplicates", "exact copies" or "nothing".
    """

    pictures: Split
    mask: np.ndarray
    checked_for: str


def trained_splits(run: Run) -> list[str]:
    return ["train", "validation"] if run.result.get("trained_on_validation") else ["train"]


class LabelledData:
    """Data at a model's input size, labelled by the model's classes.

    Attributes:
        splits: By name. The run's own data is split as the run split it.
        is_own: Whether it is that.
    """

    def __init__(self, run: Run, model: StoredModel, data: Any, asked: ReadOptions, runtime: Runtime) -> None:
        self.run, self.model, self.runtime = run, model, runtime
        self.progress = asked.progress
        self.origin = data if isinstance(data, str | os.PathLike) else "The data"
        self.source = source = _read(data, model, run.classes, asked, runtime)
        settings = model.settings
        self.is_own = False
        if settings and settings.data.fingerprint == fingerprint(source):
            own = splitting.split_again(source, settings.request, RunFolder(run.absolute_path), settings.data)
            self.is_own = True
            self.splits = {name: getattr(own, name) for name in SPLITS if len(getattr(own, name))}
            self.warnings = list(own.warnings)
        else:
            self.splits, self.warnings = _other_splits(source, run.classes)

    def pictures(self, names: Sequence[str] = SPLITS) -> Split:
        """Return the pictures of these splits."""
        if self.splits.keys().isdisjoint(names):
            raise InputError(f"{self.origin} has no {' or '.join(names)} split. Use --split all.")
        chosen = [part for name, part in self.splits.items() if name in names and len(part)]
        if not chosen:
            data_classes = [name for part in self.source.parts.values() for name in part.names]
            raise InputError(
                f"The data's classes ({listing(data_classes)}) are not the model's ({listing(self.run.classes)}). "
                "Rename them to match, or choose others with --label or --class-depth."
            )
        return joined(*chosen) if len(chosen) > 1 else chosen[0]

    def seen(self, pictures: Split, among: Sequence[str], near_duplicates: bool | None = None) -> Seen:
        """Look for some of this data's pictures `among` the run's splits of these names."""
        run, settings = self.run, self.model.settings
        if self.is_own:
            assert settings
            known = [self.splits[name] for name in among if name in self.splits]
            checked_for = "near-duplicates" if settings.data.has_copies else "exact copies"
            return Seen(pictures, seen_in(pictures, known), checked_for)
        if near_duplicates is None and settings:
            near_duplicates = settings.request.near_duplicates
        known = [] if near_duplicates is False else self._own_splits(among)
        side = copies.detail_side(self.source)
        groups, missed = _groups_with(known, pictures, side, near_duplicates, self.progress)
        pictures = replace(pictures, groups=groups)
        mask, checked_for = _seen_by_hash(run, pictures, among)
        if known:
            mask |= groups < sum(map(len, known))
            checked_for = "some near-duplicates" if missed > len(pictures) / 100 else "near-duplicates"
        return Seen(pictures, mask, checked_for)

    def _own_splits(self, names: Sequence[str]) -> list[Split]:
        """Read the run's data again. There is none if it has moved or changed, or was given from Python."""
        with suppress(InputError):
            if settings := self.model.settings:
                own = own_data(RunFolder(self.run.absolute_path), settings, None, self.runtime, self.progress)
                return [getattr(own, name) for name in names]
        return []


def _read(data: Any, model: StoredModel, classes: list[str], asked: ReadOptions, runtime: Runtime) -> Source:
    """Read the data as the run read its own. Its --label and --class-depth count only if they give its classes."""
    channels, height, width = model.input_shape
    as_run = splitting.read_options(model.settings.request, model.settings.data) if model.settings else asked
    options = replace(asked, size=(height, width), channels=channels, resize=model.resize, tones=model.tones)
    options = replace(options, group=as_run.group, label_kind=model.task.label_kind)
    inherited = replace(as_run, progress=asked.progress, keep_masks=asked.keep_masks or as_run.keep_masks)
    if model.settings and not (asked.label or asked.class_depth) and inherited != options:
        with suppress(InputError):
            source = resources.load(data, inherited, runtime, None)
            names = {name for part in source.parts.values() for name in part.names}
            is_own = fingerprint(source) == model.settings.data.fingerprint
            is_alike = source.outputs or len(names.intersection(classes)) > len(names) / 2
            if is_own or (model.settings.data.rules > 1 and is_alike):
                return source
    return resources.load(data, options, runtime, None)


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


def _seen_by_hash(run: Run, pictures: Split, among: Sequence[str]) -> tuple[np.ndarray, str]:
    """Return which pictures share a group with an exact copy of one of the run's, and what could be looked for."""
    path = RunFolder(run.absolute_path).groups
    if not path.exists():
        return np.zeros(len(pictures), bool), "nothing"
    stored = copies.read_arrays(path, *(f"{name}_digests" for name in among))
    is_copy = np.isin(pictures.digests(), np.concatenate(stored))
    groups = pictures.groups_or_singles()
    return np.isin(groups, groups[is_copy]), "exact copies"


def _other_splits(source: Source, classes: Sequence[str]) -> tuple[dict[str, Split], list[str]]:
    """Return the splits, labelled by the model's classes, and any warnings."""
    warnings = list(source.warnings)
    if not source.outputs:
        source = replace(
            source, parts={name: _with_class_names(part, classes, warnings) for name, part in source.parts.items()}
        )
    return {name: relabel(source, name, classes, warnings) for name in source.parts}, warnings


def _with_class_names(part: Part, classes: Sequence[str], warnings: list[str]) -> Part:
    """Take labels that are bare numbers as positions among the model's classes, if those have names."""
    numbers = {str(index) for index in range(len(classes))}
    if set(part.names) <= numbers and numbers.isdisjoint(classes):
        warnings.append(f"The labels are numbers, and are taken as places among the classes: 0 is {classes[0]!r}.")
        return Part(part.images, part.labels, [classes[int(name)] for name in part.names])
    return part
