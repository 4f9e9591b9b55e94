"""The plan of a method that searches any space, and then trains its pick from scratch."""

from collections.abc import Callable, Iterable

from torch import nn

from netcarve.errors import InputError
from netcarve.limits import Limits
from netcarve.methods import sizing
from netcarve.methods.plan import Plan, Problem
from netcarve.models.hooks import lighter_options
from netcarve.models.space import Space, Values
from netcarve.training.profiler import Profiler
from netcarve.training.recipe import Recipe
from netcarve.units import format_count

_DEFAULT_SECONDS = 600
_FEWEST_STEPS = 3  # in a stage of a search
_ENOUGH_STEPS = 100
_BATCH_GROWTH = 4  # with many small layers a step has a high fixed cost, so batches may be this many times larger


def plan_training(problem: Problem, profiler: Profiler, runs_all_candidates: bool = False) -> Plan:
    """Choose the limits, the time and the batch size. A supernet that `runs_all_candidates` gets smaller batches."""
    plan = Plan(problem.limits, problem.time, Recipe(batch_size=1))  # which is chosen last
    if not problem.limits and problem.architecture is None and problem.space(problem.limits).info.scales:
        macs = sizing.default_macs(problem.shapes)
        plan.limits = Limits(macs)
        plan.notes.append(f"No limit given: using --max-macs {format_count(macs)}.")
    if not (problem.time or problem.epochs):
        plan.seconds = _DEFAULT_SECONDS
        plan.notes.append(sizing.default_budget_note(plan.seconds))

    samples = float((problem.epochs or 0) * problem.pictures)
    if plan.seconds:
        seconds = problem.training_share * (plan.seconds - problem.stopwatch.spent)
        affordable, speed = _affordable_limits(problem, profiler, plan.limits, seconds)
        if affordable != plan.limits:
            plan.limits = affordable
            plan.notes.append(sizing.lower_aim_note(affordable))
        samples = speed * (plan.seconds - problem.stopwatch.spent)

    runtime = problem.runtime
    if runs_all_candidates:
        most = 64 * max(1, runtime.threads // 4) if runtime.device == "cpu" else 256
        size = min(sizing.batch_size(problem.pictures, samples, problem.shapes, runtime), most * runtime.processes)
    else:
        size = sizing.batch_size(problem.pictures, _BATCH_GROWTH * samples, problem.shapes, runtime)
    plan.recipe = Recipe(size)
    return plan


def _affordable_limits(problem: Problem, profiler: Profiler, asked: Limits, seconds: float) -> tuple[Limits, float]:
    """Return limits whose network can learn in this time, and roughly how many pictures it trains in a second."""
    limits = asked
    floor = sizing.default_macs(problem.shapes) / 4
    while True:
        space = problem.space(limits)
        architecture = problem.typical_architecture(limits)
        speed = problem.runtime.processes / _seconds_per_picture(space.network(architecture), problem, profiler)
        sufficiency = speed * seconds / sizing.enough_samples(problem.pictures)
        macs = space.cost(architecture).macs
        if sufficiency >= 0.5 or macs <= floor or problem.architecture is not None or not space.info.scales:
            return limits, speed
        lower = asked.but(macs=sizing.two_digits(max(macs * sufficiency, floor)))
        if lower == limits or not _is_reachable(problem, lower):
            return limits, speed
        limits = lower


def _is_reachable(problem: Problem, limits: Limits) -> bool:
    try:
        problem.typical_architecture(limits)
    except InputError:
        return False
    return True


def _seconds_per_picture(network: nn.Module, problem: Problem, profiler: Profiler) -> float:
    """Time a training pass over few pictures, since no memory plan has been made yet."""
    size = 32
    if problem.runtime.device == "cpu":
        size = round(16 * 32**2 / problem.shapes.side**2)
        if problem.memory:
            size //= 2
        size = max(2, min(16, size))
    return profiler.seconds_per_picture(network, size, backward=True)


def fit_search_to_time(
    plan: Plan,
    problem: Problem,
    profiler: Profiler,
    supernets: Callable[[Space, Values], Iterable[nn.Module]],
    passes: float,
) -> None:
    """Narrow the plan's supernet if its search would take too few steps, and note the least time that it needs.

    `supernets` gives each stage's supernet, and `passes` is the number of forward and backward passes in a step.
    """
    share = problem.options["share"]
    seconds = share * ((plan.seconds or 0) - problem.stopwatch.spent)
    space = problem.space(plan.limits)
    times = [_seconds_per_picture(supernet, problem, profiler) for supernet in supernets(space, problem.options)]
    step_of_every_stage = len(times) * max(times) * problem.runtime.share(plan.recipe.batch_size) * passes
    lighter = lighter_options(space)
    if lighter and step_of_every_stage * _ENOUGH_STEPS > seconds:
        plan.space_options = lighter
        step_of_every_stage /= 2
        changes = ", ".join(f"{key}={value}" for key, value in lighter.items())
        plan.notes.append(f"Searching with {changes}: the published supernet would take too few steps in this time.")
    if step_of_every_stage * _ENOUGH_STEPS > 4 * seconds:
        plan.warnings.append(
            f"The search has time for only about {max(1, round(seconds / step_of_every_stage))} steps to a stage, "
            "so its pick is little better than chance. Give more --time, or use the default method."
        )
    plan.min_seconds = _FEWEST_STEPS * step_of_every_stage / share
