"""Plans a run that fine-tunes a network of the `resnet` space."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import cast

from netcarve.data.dataset import Shape
from netcarve.data.read_options import DataPreview
from netcarve.errors import InputError
from netcarve.limits import Limits
from netcarve.methods import fronts
from netcarve.methods.plan import Plan, Problem
from netcarve.methods.transfer import budget
from netcarve.models.resnet.space import ResNetSpace
from netcarve.models.space import Shapes
from netcarve.space import Architecture

SEARCH_SHARE = 0.12  # of the budget
_MOST_CANDIDATES = 12


def _space(problem: Problem, limits: Limits) -> ResNetSpace:
    return cast(ResNetSpace, problem.space(limits))


def input_shape(problem: Problem, preview: DataPreview) -> Shape:
    """Return the shape that was asked for, or else shrink large pictures to the best network's resolution."""
    height, width = problem.image_size or preview.shrunk(math.inf)
    problem = replace(problem, shapes=Shapes((preview.channels, height, width), preview.classes))
    limits, _ = budget.limits_and_time(problem)
    side = (problem.architecture or _space(problem, limits).baseline())["resolution"]
    return problem.shapes.input_shape if problem.image_size else (preview.channels, *preview.shrunk(side**2))


def plan(problem: Problem) -> Plan:
    plan = budget.fine_tuning_plan(problem, *budget.limits_and_time(problem))
    space = _space(problem, plan.limits)
    weights = space.weights
    assert weights
    plan.notes.insert(0, f"Starting from {weights.source} (licence: {weights.licence}), which was trained on ImageNet.")
    if problem.searches:
        plan.shortlist = _shortlist(problem, space, plan.seconds, plan.min_pictures)
    else:
        plan.shortlist = [problem.typical_architecture(plan.limits)]
    return plan


def _shortlist(problem: Problem, space: ResNetSpace, seconds: float | None, probe_cost: float) -> list[Architecture]:
    """Return the best cuts that the search has the time to probe, and two cheaper ones for the front."""
    cuts = space.shortlist()
    best_macs = space.cost(cuts[0]).macs
    if seconds:
        samples = seconds * budget.macs_a_second(problem.runtime) / best_macs
    else:
        samples = (problem.epochs or 0) * problem.pictures
    count = min(_MOST_CANDIDATES, max(2, round(SEARCH_SHARE * samples / probe_cost)))
    cheaper = []
    for times in fronts.CHEAPER_BY[:2]:
        with suppress(InputError):
            cheaper.append(problem.space(space.limits.but(macs=best_macs // times)).baseline())
    return list(dict.fromkeys([*cuts[:2], *cheaper, *cuts[:count]]))
