"""Plans a run in the elastic space, whose speed is known by formula: a search by `carve`, or one given network."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import nn

from netcarve.limits import Limits
from netcarve.methods import sizing
from netcarve.methods.carve.prior import PriorScore, step_seconds
from netcarve.methods.carve.shortlist import shortlist
from netcarve.methods.plan import Plan, Problem, Workload
from netcarve.models import elastic
from netcarve.models.elastic.space import ElasticSpace
from netcarve.space import Architecture
from netcarve.space.layers import Elastic
from netcarve.space.paths import activate, live_modules
from netcarve.training.evaluation import cost_in_pictures
from netcarve.training.profiler import weight_bytes
from netcarve.training.recipe import Recipe
from netcarve.units import format_count

FEWEST_SCORED = 7
_FEWEST_STEPS_TO_SEARCH = 10
_ROOM_TO_GROW = 0.8  # of the limits on MACs and parameters
_DEFAULT_EPOCHS = 40  # that a run without a budget gets the time for
_PICTURES_TO_GROW = 10_000  # with fewer, the default limit does not grow with the time
_AMPLE_TIME = 2.5  # times what is enough to learn
_MOST_GROWTH = 5


def _space(problem: Problem, limits: Limits) -> ElasticSpace:
    return cast(ElasticSpace, problem.space(limits))


def plan(problem: Problem) -> Plan:
    notes: list[str] = []
    limits, seconds = _limits_and_time(problem, notes)
    space = _space(problem, limits)
    centre = problem.typical_architecture(limits)

    if seconds:
        samples = _pictures_per_second(problem, centre) * (seconds - problem.stopwatch.spent)
    else:
        samples = float((problem.epochs or 0) * problem.pictures)
    batch_size = sizing.batch_size(problem.pictures, samples, problem.shapes, problem.runtime)
    expected_epochs = max(0, samples / problem.pictures) if seconds else None
    result = Plan(limits, seconds, Recipe(batch_size), [centre], notes=notes)
    if problem.searches:
        result.shortlist = shortlist(
            centre, PriorScore(space, problem.runtime, batch_size, expected_epochs), problem.seed
        )
        result.options = {"expected_epochs": expected_epochs}
        result.min_steps_to_search = _FEWEST_STEPS_TO_SEARCH
        if seconds:  # the least scoring must not take more than a twelfth of the time
            least_scoring = FEWEST_SCORED * cost_in_pictures(problem.pictures, problem.validation_pictures)
            result.min_steps_to_search = max(_FEWEST_STEPS_TO_SEARCH, 12 * least_scoring / batch_size)
    return result


def _pictures_per_second(problem: Problem, architecture: Architecture) -> float:
    batch_size = sizing.batch_size(problem.pictures, math.inf, problem.shapes, problem.runtime)
    layers = _space(problem, problem.limits).layout(architecture)
    return batch_size / step_seconds(layers, batch_size, problem.runtime)


def _limits_and_time(problem: Problem, notes: list[str]) -> tuple[Limits, float | None]:
    """Return the limits to aim at and the seconds of the whole run, and explain them in `notes`."""
    asked = limits = problem.limits
    is_free = problem.architecture is None  # to take any size
    if is_free and not (asked.macs or asked.latency_ms):
        problem.typical_architecture(asked)  # refuses in the user's own terms
        usual = sizing.default_macs(problem.shapes) * (4 if asked.params or asked.is_micro else 1)
        limits = asked.but(macs=max(usual, _least_macs(problem)))
        if problem.time and problem.pictures >= _PICTURES_TO_GROW:
            limits = _grown_limits(problem, limits, problem.time)

    seconds = problem.time
    if not (problem.time or problem.epochs):
        needed = (
            _DEFAULT_EPOCHS * problem.pictures / _pictures_per_second(problem, problem.typical_architecture(limits))
        )
        minutes = min(max(round(needed / 60), 1), 10)
        seconds = 60 * minutes + problem.seconds_for_loading()
        notes.append(sizing.default_budget_note(seconds))

    if is_free:
        if seconds:
            limits = _affordable_limits(problem, limits, seconds - problem.stopwatch.spent)
        if not (asked.macs or asked.latency_ms):
            missing = "limit on MACs" if asked else "limit"
            notes.append(f"No {missing} given: using --max-macs {format_count(limits.macs or 0)}.")
        elif limits != asked:
            notes.append(sizing.lower_aim_note(limits))
    return limits, seconds


def is_held_back_by_latency(problem: Problem) -> bool:
    """Return whether a faster runtime would let the run take a larger network, for which it has the time."""
    limits, _ = _limits_and_time(problem, [])
    cost = problem.space(limits).cost(problem.typical_architecture(limits))
    return limits.fraction_used(cost._asdict()) < _ROOM_TO_GROW


def _least_macs(problem: Problem) -> int:
    """Return the MACs that allow the smallest network of every kind of stem."""
    space = _space(problem, problem.limits)
    return max(space.cost(architecture).macs for architecture in space.smallest())


def _grown_limits(problem: Problem, limits: Limits, seconds: float) -> Limits:
    """Raise the default limit while its network would still have ample time, since more epochs then gain little."""
    most = _MOST_GROWTH * sizing.default_macs(problem.shapes)
    ample_samples = _AMPLE_TIME * sizing.enough_samples(problem.pictures)
    while True:
        higher = limits.but(macs=sizing.two_digits(1.25 * (limits.macs or 0)))
        samples = _pictures_per_second(problem, problem.typical_architecture(higher)) * seconds
        if samples < ample_samples or (higher.macs or 0) > most:
            return limits
        limits = higher


def _affordable_limits(problem: Problem, limits: Limits, seconds: float) -> Limits:
    """Lower the limits until their network can learn in this time, since a small one that has learnt does better."""
    floor = max(sizing.default_macs(problem.shapes) / 8, _least_macs(problem))
    while True:
        centre = problem.typical_architecture(limits)
        can_learn = _pictures_per_second(problem, centre) * seconds >= sizing.enough_samples(problem.pictures)
        lower = sizing.two_digits(0.8 * problem.space(limits).cost(centre).macs)
        if can_learn or lower < floor:
            return limits
        limits = limits.but(macs=lower)


def workload(space: ElasticSpace, paths: Sequence[Architecture]) -> Workload:
    """Return the heaviest of the paths, with the bytes of the supernet that holds them all."""
    heaviest = max(paths, key=lambda path: elastic.activations(space.layout(path)))
    if len(paths) == 1:
        return Workload(space.network(heaviest), 0)
    with torch.device("meta"):
        supernet = elastic.build(space.shapes.input_shape, space.shapes.classes, elastic.options_around(paths[0]))
    trained: set[nn.Parameter] = set()  # only these get a gradient and a momentum
    for path in paths:
        activate(supernet, path)
        for module in live_modules(supernet):
            trained.update(module.parameters(recurse=isinstance(module, Elastic)))
    return Workload(space.network(heaviest), weight_bytes(supernet) + 2 * sum(p.nbytes for p in trained))
