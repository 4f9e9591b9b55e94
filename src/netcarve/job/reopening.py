"""A finished run's data and search, for the commands that come back to them."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from netcarve.data.carrying import Earlier
from netcarve.data.dataset import Dataset, fingerprint
from netcarve.data.read_options import Progress
from netcarve.data.sources import locate
from netcarve.engine import host, single_process
from netcarve.engine.runtime import Runtime, seed_torch
from netcarve.errors import InputError
from netcarve.flags import require_not_empty
from netcarve.job import resources, splitting
from netcarve.job.components import Components, create_context
from netcarve.job.folder import RunFolder
from netcarve.job.request import Request, live_objects
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.job.supervisor import load_supernet
from netcarve.methods import Method
from netcarve.methods.catalogue import FINE_TUNE, TRAIN, TRANSFER
from netcarve.own_code import IN_PYTHON
from netcarve.space import Architecture
from netcarve.training.clock import Budget, Stopwatch
from netcarve.training.context import Context


class FinishedSearch(NamedTuple):
    settings: Settings
    data: Dataset
    context: Context
    method: Method

    def rate(self, candidate: Architecture) -> dict[str, float]:
        """Return the score that the search would have given a candidate, with the accuracy and loss behind it."""
        score = self.method.seeded_score(candidate)
        measured = {"supernet_accuracy": score.accuracy, "supernet_loss": score.loss}
        combined = self.method.scoreboard.combined_score(candidate, score)
        return {"score": combined} | {key: value for key, value in measured.items() if value is not None}


def place_of(folder: RunFolder, request: Request, data: Any) -> Any:
    """Return where a run's data is: `data` if that is given, and otherwise where it was."""
    require_not_empty(data, "--data")
    if data is not None:
        return data
    if request.data.startswith(IN_PYTHON):
        raise InputError(f"The data of {folder} was given from Python. Give it again, with --data or data=.")
    with suppress(InputError, OSError):
        place = locate(request.data)
        is_emptied = os.path.isabs(place) and os.path.isdir(place) and not os.listdir(place)  # as a mount point is
        if not is_emptied:
            return place
    raise InputError(f"The data of {folder} is not at {request.data}. Give it again, with --data or data=.")


def own_data(
    folder: RunFolder, settings: Settings, data: Any, runtime: Runtime, progress: Progress = lambda *_: None
) -> Dataset:
    """Read a run's data again, and split it as the run did."""
    request = settings.request
    options = replace(splitting.read_options(request, settings.data), progress=progress)
    source = resources.load(place_of(folder, request, data), options, runtime, None)
    if fingerprint(source) != settings.data.fingerprint:
        raise InputError(
            f"That is not the data that {folder} was made from. Give it as it was then, with --data."
            + splitting.changed_data_advice(settings.data)
        )
    return splitting.split_again(source, request, folder, settings.data)


def sides_of(folder: RunFolder, runtime: Runtime) -> Earlier:
    """Return which pictures a run has trained and tested on. An older run has no list, so its data is read."""
    settings = Settings.load(folder.settings)
    with suppress(InputError):
        return splitting.stored_sides(folder, settings.data)
    try:
        data = own_data(folder, settings, None, runtime)
    except InputError as error:
        raise InputError(
            f"{folder} has no list of its pictures in groups.npz, and its data is not at {settings.request.data} as it "
            "was. Put either back, or start anew with netcarve search."
        ) from error
    return Earlier(settings.data.classes, data.labelled.digests(), data.test.digests())


@contextmanager
def reopen_search(run: Run, data: Any, device: str, objects: dict[str, Any]) -> Iterator[FinishedSearch]:
    """Restore a finished run's method, in this process alone, so that it can score further candidates."""
    folder = RunFolder(run.path)
    settings = Settings.load(folder.settings)
    if settings.method == TRAIN or settings.request.arch is not None:
        raise InputError(f"{folder} trained one given network, so it has no search to check. Give a search's folder.")
    request = replace(settings.request, objects=live_objects(**objects))
    with single_process(), host.keeping_memory(True):
        runtime = resources.choose_runtime(device, True)
        planned_runtime = settings.runtime
        settings = replace(settings, request=request, runtime=runtime)
        if settings.method == FINE_TUNE:  # its rivals are other cuts of its backbone, which `transfer` can score
            settings = replace(settings, method=TRANSFER, options={"candidates": 2})
        with runtime.applied():
            components = Components(request).after_planning(settings)
            dataset = own_data(folder, settings, data, runtime)
            feeds = resources.feeds((dataset.train, dataset.validation), settings.data, runtime, None)
            context = create_context(settings, feeds, Budget(Stopwatch(), settings.recipe.steps))
            load = functools.partial(load_supernet, folder.path)
            context = replace(context, load_supernet=load, planned_runtime=planned_runtime)
            seed_torch(request.seed, context.train.device)
            method = components.create_method(settings, context)
            if not method.has_choice:
                raise InputError(f"{folder} had one network to choose from, so it has no search to check.")
            method.restore_search()
            yield FinishedSearch(settings, dataset, context, method)
