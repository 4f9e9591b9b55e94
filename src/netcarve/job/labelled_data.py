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
from netcarve.job.settings import Settings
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

    Its labels are chosen as the run's own were or, with `like`, as that other run's were.

    Attributes:
        splits: By name. The run's own data is split as the run split it.
        is_own: Whether it is that.
        place_of_own: Where the run's own data is, if it has moved. A caller may set this.
    """

    place_of_own: Any = None

    def __init__(
        self,
        run: Run,
        model: StoredModel,
        data: Any,
        asked: ReadOptions,
        runtime: Runtime,
        like: Settings | None = None,
    ) -> None:
        self.run, self.model, self.runtime = run, model, runtime
        self.progress = asked.progress
        self.origin = data if isinstance(data, str | os.PathLike) else "The data"
        self.source = source = _read(data, model, like or model.settings, asked, runtime)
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
            is_copy = np.isin(pictures.digests(), [digest for split in known for digest in split.digests()])
            return Seen(pictures, seen_in(pictures, known) | is_copy, checked_for)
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
                own = own_data(
                    RunFolder(self.run.absolute_path), settings, self.place_of_own, self.runtime, self.progress
                )
                return [getattr(own, name) for name in names]
        return []


def _read(data: Any, model: StoredModel, like: Settings | None, asked: ReadOptions, runtime: Runtime) -> Source:
    """Read the data as a run read its own. Its --label and --class-depth count only if they give its classes."""
    channels, height, width = model.input_shape
    for_model: dict[str, Any] = {"size": (height, width), "channels": channels, "resize": model.resize}
    for_model |= {"tones": model.tones, "label_kind": model.task.label_kind}
    as_run = splitting.read_options(like.request, like.data) if like else asked
    options = replace(asked, group=as_run.group, **for_model)
    inherited = replace(as_run, progress=asked.progress, keep_masks=asked.keep_masks or as_run.keep_masks, **for_model)
    if like and not (asked.label or asked.class_depth) and inherited != options:
        with suppress(InputError):
            source = resources.load(data, inherited, runtime, None)
            names = {name for part in source.parts.values() for name in part.names}
            is_alike = source.outputs or len(names.intersection(like.data.classes)) > len(names) / 2
            is_own = any(run and fingerprint(source) == run.data.fingerprint for run in (like, model.settings))
            if is_own or (like.data.rules > 1 and is_alike):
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
    try:
        stored = copies.read_arrays(path, *(f"{name}_digests" for name in among))
    except InputError:  # an older run has no such list
        return np.zeros(len(pictures), bool), "nothing"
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
