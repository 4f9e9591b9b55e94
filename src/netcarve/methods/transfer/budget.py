"""Sizes a run that starts from trained weights to its time."""

import math
from typing import Any, cast

from netcarve.engine import host
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.limits import Limits
from netcarve.methods import sizing
from netcarve.methods.plan import Plan, Problem
from netcarve.methods.transfer.probe import fitting_bytes, probe_pictures
from netcarve.training.recipe import Recipe
from netcarve.units import format_bytes, format_count

PROBES_PER_TRAINED_PICTURE = 2.5  # pictures that a probe gets through in the time of training on one
_LEAST_MACS = 50_000_000  # below this, too little of a backbone is left
_OVERHEAD_SECONDS = 8
_CORE_MACS_A_SECOND = 20e9  # of fine-tuning a ResNet, counted as forward MACs
_CARD_MACS_A_SECOND = 2e12


def macs_a_second(runtime: Runtime) -> float:
    per_process = _CORE_MACS_A_SECOND * runtime.threads**0.85 if runtime.device == "cpu" else _CARD_MACS_A_SECOND
    return per_process * runtime.processes


def limits_and_time(problem: Problem, slowness: float = 1.0, may_aim_lower: bool = True) -> tuple[Limits, float | None]:
    """Return the limits to aim at, and the seconds of the whole run.

    Args:
        problem: Its space has the uncut network as `whole`.
        slowness: How many times as long as in a ResNet a multiply-accumulate takes to train.
        may_aim_lower: Whether a short time lowers the limits, as suits a network that has much to learn.
    """
    asked = problem.limits
    space = cast(Any, problem.space(asked))
    if problem.architecture is not None:
        macs = space.cost(space.adopt(problem.architecture)).macs
    elif asked.latency_ms:
        largest = space.cost(space.baseline()).macs
        macs = min(asked.macs or largest, largest)
    else:
        whole = space.cost(space.whole).macs
        macs = min(asked.macs or whole // 2, whole)

    enough_samples = 400 * math.sqrt(problem.pictures)  # about 13 epochs of 1,000 pictures, or 23 of 300
    seconds_per_mac = slowness * enough_samples / macs_a_second(problem.runtime)
    seconds = problem.time
    if not (problem.time or problem.epochs):
        seconds = 60.0 * min(max(math.ceil(macs * seconds_per_mac / 60), 1), 10)
    if problem.architecture is not None:
        return asked, seconds

    if seconds and may_aim_lower:
        affordable = max(sizing.two_digits(max(seconds - _OVERHEAD_SECONDS, 0) / seconds_per_mac), _LEAST_MACS)
        if affordable < macs:
            return asked.but(macs=affordable), seconds
    if asked.macs or asked.latency_ms or ((asked.params or asked.is_micro) and not may_aim_lower):
        return asked, seconds
    return asked.but(macs=macs), seconds


def fine_tuning_plan(problem: Problem, limits: Limits, seconds: float | None) -> Plan:
    """Return a plan for what `limits_and_time` chose. It has no shortlist yet."""
    _require_memory_for_probes(problem)
    notes = []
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
    return Plan(
        limits,
        seconds,
        recipe,
        step_cost=2,  # its steps are too slow to spend any on measuring, and its first layers are frozen
        shift=min(problem.shapes.input_shape[1:]) // 8,  # a short run too gains from wide shifts
        min_pictures=probe_pictures(problem.shapes.classes, problem.pictures) / PROBES_PER_TRAINED_PICTURE,
        notes=notes,
    )


def _require_memory_for_probes(problem: Problem) -> None:
    """With thousands of classes, a probe takes more memory than the training that the memory plan is for."""
    needed = host.resident_memory() + fitting_bytes(problem.shapes.classes, problem.pictures)
    if problem.memory and problem.runtime.device == "cpu" and needed > problem.memory:
        raise InputError(
            f"Probing {problem.shapes.classes:,} classes needs about {format_bytes(needed)} of memory. Raise --memory, "
            "or train from scratch with --method carve."
        )
