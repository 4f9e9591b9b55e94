"""A finished run's data and search, for the commands that come back to them."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from netcarve.data.dataset import Dataset, fingerprint
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import locate
from netcarve.engine import host, single_process
from netcarve.engine.runtime import Runtime, seed_torch
from netcarve.errors import InputError
from netcarve.job import resources
from netcarve.job.budget import Budget, Stopwatch
from netcarve.job.folder import RunFolder
from netcarve.job.plans import planner_class, planner_for
from netcarve.job.request import Request, live_objects
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.job.supervisor import kept_supernet
from netcarve.methods.context import Context, Judge
from netcarve.models.space import Space


class Search(NamedTuple):
    settings: Settings
    data: Dataset
    context: Context
    space: Space
    judge: Judge


def place_of(folder: RunFolder, request: Request, data: Any) -> Any:
    """`data` is the new place of a run's data, if it has moved."""
    try:
        return locate(request.data) if data is None else data
    except InputError as error:
        raise InputError(
            f"The data of {folder} is not at {request.data}. Give it again, with --data or data=."
        ) from error


def own_data(folder: RunFolder, settings: Settings, data: Any, runtime: Runtime) -> Dataset:
    """Split as it was."""
    request, (channels, *size) = settings.request, settings.data.input_shape
    place = place_of(folder, request, data)
    wanted = ReadOptions((size[0], size[1]), channels, request.resize, request.group)
    if fingerprint(source := resources.load(place, wanted, runtime, None)) != settings.data.fingerprint:
        raise InputError(f"That is not the data that {folder} was made from. Give it as it was then, with --data.")
    return planner_class(request).split_for(source, request)


@contextmanager
def reopened(run: Run, data: Any, device: str, objects: dict[str, Any]) -> Iterator[Search]:
    """This process works on it alone."""
    settings = Settings.load((folder := RunFolder(run.path)).settings)
    request = dataclasses.replace(settings.request, objects=live_objects(**objects))
    with single_process(), host.keeping_memory(True), (runtime := resources.choose_runtime(device, True)).applied():
        if settings.method == "train":
            raise InputError(
                f"{folder} trained one given network, so it has no search to check. Give a search's folder."
            )
        planner, pictures = planner_for(request, settings), own_data(folder, settings, data, runtime)
        feeds = resources.feeds((pictures.train, pictures.validation), settings.data, runtime, None)
        train, validation = (feed.balanced() if settings.data.metric == "balanced" else feed for feed in feeds)
        clock, recipe = Budget(Stopwatch(), settings.recipe.steps, None, 0), settings.recipe
        context = Context(
            train, validation, runtime, recipe, settings.memory, request.seed, clock, stage_memory=settings.stage_memory
        )
        seed_torch(request.seed, train.device)
        work = planner.work(settings, context, pictures)
        yield Search(settings, pictures, context, work.space, work.judge(lambda: kept_supernet(folder.path)))
