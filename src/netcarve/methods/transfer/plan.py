"""Plans a run that starts from pretrained weights, and says when a run should do so unasked."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import cast

from netcarve.data.augmentation import are_photographs
from netcarve.data.dataset import Shape
from netcarve.data.read_options import DataPreview
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.limits import Limits
from netcarve.methods import fronts, sizing
from netcarve.methods.plan import Plan, Problem
from netcarve.methods.transfer.probe import probe_pictures
from netcarve.models.resnet.space import ResNetSpace
from netcarve.models.space import Shapes
from netcarve.space import Architecture
from netcarve.training.recipe import Recipe
from netcarve.units import format_count

SEARCH_SHARE = 0.12  # of the budget
_FEW_PICTURES = 10_000
_LEAST_MACS = 50_000_000  # below this, too little of a ResNet is left to take it unasked
_LEAST_PARAMS = 1_500_000
_LEAST_SECONDS = 20
_OVERHEAD_SECONDS = 8
_CORE_MACS_A_SECOND = 20e9  # of fine-tuning, counted as forward MACs
_CARD_MACS_A_SECOND = 2e12
_MOST_CANDIDATES = 12
_PROBES_PER_TRAINED_PICTURE = 2.5  # pictures that a probe gets through in the time of training on one


def is_small_set_of_photographs(preview: DataPreview) -> bool:
    could_be = preview.count <= _FEW_PICTURES and preview.channels == 3 and min(preview.sizes["median"]) >= 32
    return could_be and are_photographs(preview.sample(32))


def require_suitable(problem: Problem) -> None:
    """Refuse pretrained weights where a search from scratch does better, or they cannot be had. The error says why."""
    limits = problem.limits
    if limits.fraction_used({"macs": _LEAST_MACS, "params": _LEAST_PARAMS}) > 1:
        raise InputError(f"They need a limit of at least {Limits(_LEAST_MACS, _LEAST_PARAMS)}.")
    if problem.time and problem.time < _LEAST_SECONDS:
        raise InputError(f"They need --time {_LEAST_SECONDS}s or more.")
    space = replace(problem, shapes=Shapes((3, 32, 32), problem.shapes.classes)).space(limits)
    macs = space.cost(space.baseline()).macs
    if limits.latency_ms and macs < _LEAST_MACS:
        raise InputError(f"Within {limits}, too little of their network would be left.")


def _space(problem: Problem, limits: Limits) -> ResNetSpace:
    return cast(ResNetSpace, problem.space(limits))


def _macs_a_second(runtime: Runtime) -> float:
    per_process = _CORE_MACS_A_SECOND * runtime.threads**0.85 if runtime.device == "cpu" else _CARD_MACS_A_SECOND
    return per_process * runtime.processes


def _limits_and_time(problem: Problem) -> tuple[Limits, float | None]:
    """Return the limits to aim at, and the seconds of the whole run."""
    asked = problem.limits
    space = _space(problem, asked)
    if problem.architecture is not None:
        macs = space.cost(space.adopt(problem.architecture)).macs
    elif asked.latency_ms:
        largest = space.cost(space.baseline()).macs
        macs = min(asked.macs or largest, largest)
    else:
        whole = space.cost(space.whole).macs
        macs = min(asked.macs or whole // 2, whole)

    enough_samples = 400 * math.sqrt(problem.pictures)  # about 13 epochs of 1,000 pictures, or 23 of 300
    seconds_per_mac = enough_samples / _macs_a_second(problem.runtime)
    seconds = problem.time
    if not (problem.time or problem.epochs):
        seconds = 60.0 * min(max(math.ceil(macs * seconds_per_mac / 60), 1), 10)
    if problem.architecture is not None:
        return asked, seconds

    if seconds:
        affordable = max(sizing.two_digits(max(seconds - _OVERHEAD_SECONDS, 0) / seconds_per_mac), _LEAST_MACS)
        if affordable < macs:
            return asked.but(macs=affordable), seconds
    if asked.macs or asked.latency_ms:
        return asked, seconds
    return asked.but(macs=macs), seconds


def input_shape(problem: Problem, preview: DataPreview) -> Shape:
    """Return the shape that was asked for, or else shrink large pictures to the best network's resolution."""
    height, width = problem.image_size or preview.shrunk(math.inf)
    problem = replace(problem, shapes=Shapes((preview.channels, height, width), preview.classes))
    limits, _ = _limits_and_time(problem)
    side = (problem.architecture or _space(problem, limits).baseline())["resolution"]
    return problem.shapes.input_shape if problem.image_size else (preview.channels, *preview.shrunk(side**2))


def plan(problem: Problem) -> Plan:
    limits, seconds = _limits_and_time(problem)
    space = _space(problem, limits)
    weights = space.weights
    assert weights
    notes = [f"Starting from {weights.source} (licence: {weights.licence}), which was trained on ImageNet."]
    if seconds and not problem.time:
        seconds += problem.seconds_for_loading()
        notes.append(sizing.default_budget_note(seconds))
    if limits.macs != problem.limits.macs:
        if problem.limits.macs or problem.limits.latency_ms:
            notes.append(sizing.lower_aim_note(limits))
        else:
            notes.append(f"No limit on MACs given: using --max-macs {format_count(limits.macs or 0, up=True)}.")

    runtime = problem.runtime
    batch_size = min(problem.pictures, (32 if runtime.device == "cpu" else 64) * max(1, runtime.processes // 2))
    # The rate comes to 0.0015 in a run of 400 steps.
    recipe = Recipe(batch_size, label_smoothing=0.1, optimizer="adam", rate=0.03, calibration=512)
    probe_cost = probe_pictures(problem.shapes.classes, problem.pictures) / _PROBES_PER_TRAINED_PICTURE
    if problem.searches:
        shortlist = _shortlist(problem, space, seconds, probe_cost)
    else:
        shortlist = [problem.typical_architecture(limits)]
    return Plan(
        limits,
        seconds,
        recipe,
        shortlist,
        step_cost=2,  # its steps are too slow to spend any on measuring, and its first layers are frozen
        shift=min(problem.shapes.input_shape[1:])
        // 8,  # a short run too gains from wide shifts: it has little to learn
        min_pictures=probe_cost,
        notes=notes,
    )


def _shortlist(problem: Problem, space: ResNetSpace, seconds: float | None, probe_cost: float) -> list[Architecture]:
    """Return the best cuts that the search has the time to probe, and two cheaper ones for the front."""
    cuts = space.shortlist()
    best_macs = space.cost(cuts[0]).macs
    if seconds:
        samples = seconds * _macs_a_second(problem.runtime) / best_macs
    else:
        samples = (problem.epochs or 0) * problem.pictures
    count = min(_MOST_CANDIDATES, max(2, round(SEARCH_SHARE * samples / probe_cost)))
    cheaper = []
    for times in fronts.CHEAPER_BY[:2]:
        with suppress(InputError):
            cheaper.append(problem.space(space.limits.but(macs=best_macs // times)).baseline())
    return list(dict.fromkeys([*cuts[:2], *cheaper, *cuts[:count]]))
