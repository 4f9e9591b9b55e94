"""Loads the data of a run that starts or resumes, in each of its processes."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from netcarve.data import copies
from netcarve.data.carrying import Earlier
from netcarve.data.dataset import Dataset, Shape, Source, fingerprint
from netcarve.data.read_options import DataPreview, Progress, ReadOptions
from netcarve.data.unlabelled import read_unlabelled, with_unlabelled
from netcarve.engine import host, processes
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job import resources, splitting
from netcarve.job.folder import RunFolder
from netcarve.job.request import Request
from netcarve.job.settings import DataFacts, Settings


class EarlierReading(NamedTuple):
    """A run that has read the same data before, and whose splits must hold."""

    folder: RunFolder
    facts: DataFacts


class Loaded(NamedTuple):
    data: Dataset
    layout: str
    fingerprint: str


def load(
    request: Request,
    runtime: Runtime,
    choose: Callable[[DataPreview], Shape],
    earlier: EarlierReading | None,
    progress: Progress,
    expect: Callable[[float, int], None] | None = None,
    updated: Earlier | None = None,
) -> Loaded:
    """Read and split the data. `choose` and `expect` are those of `ReadOptions`.

    `updated` is what the run has settled that a new one updates.
    """
    team = processes.team()
    facts = earlier.facts if earlier else None
    if updated:  # its pictures are known by their hashes, so they must be read in the same way
        facts = team.first(lambda: Settings.load(RunFolder(str(request.updates)).settings).data)
    options = splitting.read_options(request, facts)
    options = replace(options, choose=choose, progress=progress, expect=expect)
    data = request.objects.get("data", request.data)
    with host.keeping_memory(False):
        source = team.own(lambda: resources.load(data, options, runtime, request.memory))
    digest = fingerprint(source)
    require_agreement(digest)
    if earlier:
        team.own(lambda: _require_same_data(digest, request, earlier))
        copies = team.first(lambda: splitting.stored_copies(source, *earlier))
        updated = team.first(lambda: splitting.stored_sides(*earlier)) if request.updates else None
    else:
        copies = team.first(lambda: splitting.find_copies(source, request, progress))
    with host.keeping_memory(False):
        dataset = team.own(lambda: splitting.split(source, request, copies, updated))
        dataset = team.own(lambda: _with_unlabelled(dataset, source, request, runtime, options))
    return Loaded(dataset, source.layout, digest)


def at_shape(data: Dataset, settings: Settings, shape: Shape, progress: Progress) -> tuple[Dataset, DataFacts]:
    """Decode a run's data again at another shape. Each picture stays in its split."""
    team = processes.team()
    request, runtime = settings.request, settings.runtime
    facts = replace(settings.data, input_shape=list(shape), has_copies=True)
    options = replace(splitting.read_options(request, facts), progress=progress)
    assert data.source
    with host.keeping_memory(False):
        place = request.objects.get("data", request.data)
        source = team.own(lambda: resources.load(place, options, runtime, request.memory))
        if source.picture_names() != data.source.picture_names():
            team.raise_together(InputError(f"{request.data} has changed during the run. Put it back, and resume."))
        groups = copies.pinned(data.copies, data.source, request.group)
        again = team.own(lambda: splitting.split(source, request, groups))
        again = team.own(lambda: _with_unlabelled(again, source, request, runtime, options))
    mean, std = again.statistics()
    facts = replace(facts, fingerprint=fingerprint(source), unlabelled=again.unlabelled_fingerprint)
    return again, replace(facts, mean=mean, std=std)


def _with_unlabelled(
    dataset: Dataset, source: Source, request: Request, runtime: Runtime, options: ReadOptions
) -> Dataset:
    if not request.unlabelled:
        return dataset
    channels, height, width = dataset.shape
    like_labelled = replace(
        options,
        size=(height, width),
        channels=channels,
        choose=None,
        tones=source.tones,
        max_bytes=resources.room_for_data(runtime, request.memory),
        threads=runtime.threads,
    )
    return with_unlabelled(dataset, source, read_unlabelled(request.unlabelled, like_labelled))


def _require_same_data(digest: str, request: Request, earlier: EarlierReading) -> None:
    if digest != earlier.facts.fingerprint:
        raise InputError(
            f"{request.data} is not the data that the run in {earlier.folder} began with, or has changed. Put it back "
            "as it was, give its new place with --data, or start a new run."
            + splitting.changed_data_advice(earlier.facts)
        )


def require_agreement(*facts: object) -> None:
    """Refuse to go on unless every process has the same facts."""
    team = processes.team()
    if len(set(team.gather(facts))) > 1:
        team.raise_together(InputError("The processes have different data, seeds or weights. Give them all the same."))
