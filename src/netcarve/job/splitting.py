"""Reads and splits a run's data, the same way whenever the run comes back to it."""

from dataclasses import replace

import numpy as np

from netcarve.data import copies
from netcarve.data.carrying import Earlier, carried_splits
from netcarve.data.dataset import SPLITS, Copies, Dataset, Source
from netcarve.data.description import describe
from netcarve.data.read_options import Progress, ReadOptions
from netcarve.data.splits import make_splits
from netcarve.data.tones import asked_tones
from netcarve.job import paper_protocol
from netcarve.job.folder import RunFolder
from netcarve.job.request import Request
from netcarve.job.settings import DataFacts
from netcarve.tasks.catalogue import DEFAULT_TASK


def read_options(request: Request, facts: DataFacts | None = None) -> ReadOptions:
    """Return how a run reads its data. With the `facts` of an earlier reading, it is read just as it was then."""
    options = ReadOptions(
        resize=request.resize,
        group=request.group,
        label=request.label,
        class_depth=request.class_depth,
        keep_masks=request.keep_masks,
        tones=asked_tones(request.pixel_range),
    )
    if facts is None:
        return replace(options, label_kind=None if request.task == DEFAULT_TASK else request.task_class.label_kind)
    channels, height, width = facts.input_shape
    options = replace(options, size=(height, width), channels=channels, tones=facts.tones, label_kind=facts.label_kind)
    if facts.rules > 1:
        return options
    class_depth = "1" if facts.layout == "class folders" else None  # every folder was a class, whatever lay beside it
    return replace(options, keep_masks=True, skips_avif=True, class_depth=class_depth)


def find_copies(source: Source, request: Request, progress: Progress) -> Copies | None:
    """Return the near-duplicates of a new run's data, or None if it is not to look for any."""
    if request.paper or request.near_duplicates is False or "train" not in source.parts:
        return None
    return copies.find_copies(source, bool(request.near_duplicates), progress)


def stored_copies(source: Source, folder: RunFolder, facts: DataFacts) -> Copies | None:
    """Return the near-duplicates that a run found. Another machine's search could differ, and with it the splits."""
    pictures = sum(len(part.labels) for part in source.parts.values())
    return copies.read_copies(folder.groups, pictures) if facts.has_copies else None


def split(source: Source, request: Request, found: Copies | None, earlier: Earlier | None = None) -> Dataset:
    """Split the data. An update needs what the `earlier` run settled or, once it has begun, what it did itself."""
    seed = request.seed if request.split_seed is None else request.split_seed
    if request.paper:
        return replace(paper_protocol.split(source, request), tones=source.tones)
    if earlier:
        data = carried_splits(source, earlier, seed, request.group, request.no_test, found)
    else:
        data = make_splits(source, seed, request.group, request.no_test, found)
    return replace(data, tones=source.tones, description=describe(source, data, seed))


def split_again(source: Source, request: Request, folder: RunFolder, facts: DataFacts) -> Dataset:
    """Split a run's own data as the run did."""
    earlier = stored_sides(folder, facts) if request.updates else None
    return split(source, request, stored_copies(source, folder, facts), earlier)


def stored_sides(folder: RunFolder, facts: DataFacts) -> Earlier:
    """Return a run's classes and the hashes of its pictures. Validation pictures count as trained on."""
    train, validation, test = copies.read_arrays(folder.groups, *(f"{name}_digests" for name in SPLITS))
    return Earlier(facts.classes, np.concatenate([train, validation]), test)


def save_groups(folder: RunFolder, data: Dataset, earlier: Earlier | None) -> None:
    """Store the near-duplicates, and a hash of each picture. What an `earlier` run had on each side stays there."""
    nothing = np.zeros(0, np.int64)
    digests = {name: getattr(data, name).digests() for name in SPLITS}
    if earlier:
        digests["train"] = np.union1d(digests["train"], earlier.trained)
        digests["test"] = np.union1d(digests["test"], earlier.tested)
    copies.write_copies(folder.groups, data.copies or Copies(nothing, nothing, 0), digests)


def changed_data_advice(facts: DataFacts) -> str:
    """Return what to add to a refusal of changed data, if the change may be in how netcarve reads it."""
    if facts.rules > 1:
        return ""
    return " If it is unchanged, the earlier netcarve that made the run read its labels in another way."
