"""netcarve export --pick: finishes another point of a run's front, as a run of its own."""

import dataclasses
import math
from typing import Any

from netcarve.data.sources import locate
from netcarve.engine import processes
from netcarve.errors import InputError
from netcarve.job.commands.report import write_report
from netcarve.job.folder import RunFolder
from netcarve.job.reopening import place_of
from netcarve.job.request import Request, live_objects, make_budget
from netcarve.job.run import Run
from netcarve.job.runner import Job
from netcarve.job.settings import Settings
from netcarve.methods.catalogue import AUTO, FINE_TUNE, TRAIN
from netcarve.models.catalogue import space_called
from netcarve.models.cuts.labels import NETWORK

_DEFAULT_SEARCH_SHARE = 0.1
_LEAST_SECONDS = 10


def finish_point(
    job: Job,
    run: Run,
    pick: Any,
    overwrite: bool,
    *,
    data: Any,
    objects: dict[str, Any],
    device: Any,
    budget: dict[str, Any],
) -> Run:
    """Train the point `pick` into the folder picks/ID, or carry on with it, and return its run."""
    folder = RunFolder(run.path)
    point = _find_point(run, pick)
    new_budget = any(amount is not None for amount in budget.values())
    if point["picked"] and run.result["trained"] and not new_budget:
        return run
    team = processes.team()
    point_folder = RunFolder(folder.picks / str(point["id"]))
    if team.first(lambda: point_folder.started) and not (overwrite or new_budget):
        finished = job.resume(point_folder, device, None, data, objects)
    else:
        request = _request_for(point, folder, data, objects, device, budget)
        finished = job.start(request, point_folder.path, None if overwrite else "auto", overwrite)
    team.first(lambda: write_report(folder))
    return finished


def _find_point(run: Run, pick: Any) -> dict[str, Any]:
    points = {str(point["id"]): point for point in run.front}
    if not points:
        raise InputError(
            f"{run.path} has no front: its method ({run.result['method']}) scores no candidates. Leave --pick out, or "
            "search with the default method."
        )
    if str(pick) not in points:
        raise InputError(f"The front of {run.path} has no point {pick}. Give one of {', '.join(points)}.")
    return points[str(pick)]


def _winners_budget(settings: Settings) -> dict[str, Any]:
    """Return what the winner had after the search. If the search took the whole budget, return all of it."""
    search_share = settings.options.get("share", _DEFAULT_SEARCH_SHARE)
    share = 1 - search_share if search_share < 1 else 1
    if settings.seconds:
        return make_budget(max(_LEAST_SECONDS, round(share * settings.seconds)), None)
    return make_budget(None, math.ceil(share * (settings.request.epochs or 1)))


def _request_for(
    point: dict[str, Any], folder: RunFolder, data: Any, objects: dict[str, Any], device: Any, budget: dict[str, Any]
) -> Request:
    settings = Settings.load(folder.settings)
    request = settings.request
    if not any(budget.values()):
        budget = _winners_budget(settings)
    info = space_called(settings.space).info
    options = {}
    start: dict[str, Any]
    if settings.pretrained or not info.scales:
        options = {key: value for key, value in settings.space_options.items() if key not in info.for_search}
    if settings.method == FINE_TUNE:  # the point has its own backbone and precision, and needs a recipe chosen for it
        start = {"method": AUTO, "pretrained": point["architecture"][NETWORK], "int8": point["precision"] == "int8"}
    else:
        pretrained = settings.pretrained["source"] if settings.pretrained and not request.model else None
        start = {"method": TRAIN, "space": settings.space, "pretrained": pretrained, "int8": settings.int8}
        start |= {"teacher": None, "unlabelled": None}
    return dataclasses.replace(
        request,
        **start,
        **budget,
        data=locate(place_of(folder, request, data)),
        objects=objects | live_objects(data=data),
        device=str(device or request.device),
        devices=None if device else request.devices,
        arch=point["architecture"],
        searcher=None,
        options=options,
        image_size=settings.data.input_shape[1:],
        parent=str(folder.path.absolute()),
        pick=point["id"],
    )
