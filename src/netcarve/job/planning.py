"""Turns a request and its data into settings: every automatic choice is made here, once."""

import dataclasses
import math

from netcarve.data import augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset, Shape, Wanted
from netcarve.engine import devices, host
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.job import resources, sizing
from netcarve.job.budget import Stopwatch
from netcarve.job.request import Request
from netcarve.job.settings import DataFacts, Settings
from netcarve.methods import carve
from netcarve.methods.context import Recipe
from netcarve.methods.fixed import FINAL_CALIBRATION
from netcarve.methods.promise import Promise
from netcarve.models import scaling
from netcarve.models.scaling import Limits, Task
from netcarve.space import Architecture
from netcarve.units import format_count, format_seconds

FEWEST_STEPS_TO_SEARCH = 10
BF16_FROM_MACS = 100e6  # on a CPU, an estimate of where PyTorch's bfloat16 overtakes the float32 kernels


def wanted_by(request: Request) -> Wanted:
    def vet(shape: Shape, classes: int) -> None:
        scaling.require_reachable(Task(shape, classes), Limits(request.max_macs, request.max_params))

    size = (request.image_size[0], request.image_size[1]) if request.image_size else None
    return Wanted(size, vet=None if isinstance(request.arch, dict) else vet)


def make_settings(
    request: Request, data: Dataset, facts: DataFacts, train: Feed, runtime: Runtime, stopwatch: Stopwatch
) -> Settings:
    task, pictures, warnings = facts.task, len(data.train), list(data.warnings)
    notes: list[str] = []
    limits, seconds = _limits_and_time(request, task, pictures, runtime, stopwatch, notes)
    centre = Architecture(request.arch) if isinstance(request.arch, dict) else scaling.reference(task, limits)
    searching = request.arch is None

    if request.epochs:
        samples = float(request.epochs * pictures)
    else:
        samples = sizing.pictures_per_second(task, centre, pictures, runtime) * (seconds - stopwatch.spent)
    batch = sizing.batch_size(pictures, samples, task, runtime)
    if runtime.device == "cpu" and devices.has_bfloat16(train.device):
        pays = runtime.kernels == "plain" or task.cost(centre).macs >= BF16_FROM_MACS
        runtime = dataclasses.replace(runtime, precision="bf16" if pays else "fp32")
    promise = Promise(task, limits, runtime, batch, max(0, samples / pictures) if seconds else None)
    paths = carve.shortlist(centre, promise, request.seed) if searching else [centre]
    memory = resources.plan(task, paths, train, batch, runtime, request.memory)

    reserve = 0.0
    if seconds:
        with host.keeping_memory(resources.spare_memory(memory, runtime)):
            speed = resources.measure_speed(task, centre, train, batch, runtime, memory, min(0.5, seconds / 100))
        # Evaluation runs the exported network, on plain PyTorch, as its user will.
        evaluated = min(FINAL_CALIBRATION, pictures) + len(data.validation) + len(data.test)
        reserve = 1.2 + 0.6 * evaluated / speed
        least = stopwatch.spent + reserve + max(1, 5 * batch / speed)
        if seconds < least:
            raise InputError(
                f"--time {seconds:g}s is too short: starting, loading, evaluating and exporting take "
                f"{stopwatch.spent + reserve:.0f}s here. Give at least {math.ceil(1.2 * least + 1)}s."
            )
        samples = speed * (seconds - stopwatch.spent - reserve)
    steps = max(1, math.ceil(samples / batch))

    least_scoring = carve.FEWEST * carve.scoring_cost(pictures, len(data.validation))
    if searching and (steps < FEWEST_STEPS_TO_SEARCH or (seconds and samples < 12 * least_scoring)):
        searching = False
        warnings.append(
            "The budget is too short to search, so one network that fits the limit is trained instead. "
            f"Give more {'--time' if seconds else '--epochs'} to search."
        )
    kinds = None if request.augment is None else tuple(request.augment)
    recipe = Recipe(batch, steps, augmentation.choose(data, samples / pictures, kinds))
    return Settings(
        request=request,
        data=facts,
        method="carve" if searching else "train",
        limits=limits,
        promise_epochs=promise.epochs,
        seconds=seconds or None,
        reserve=reserve,
        recipe=recipe,
        runtime=runtime,
        memory=memory,
        notes=notes,
        warnings=warnings,
        architectures=[dict(path) for path in (paths if searching else paths[:1])],
    )


def _limits_and_time(
    request: Request, task: Task, pictures: int, runtime: Runtime, stopwatch: Stopwatch, notes: list[str]
) -> tuple[Limits, float]:
    """The limits to aim at, and the seconds of the whole run (0 under --epochs)."""
    asked = Limits(request.max_macs, request.max_params)
    if isinstance(request.arch, dict):
        limits, centre, cost = asked, Architecture(request.arch), task.cost(request.arch)
        if asked.use(cost) > 1:
            raise InputError(
                f"The architecture has {cost.macs:,} MACs and {cost.params:,} parameters on this data, over "
                f"the limit of {asked}. Raise the limit, or leave it out."
            )
    else:
        scaling.require_reachable(task, asked)
        least = max(task.cost(net).macs for net in task.smallest())
        limits = Limits(asked.macs or max(sizing.default_macs(task) * (4 if asked.params else 1), least), asked.params)
        centre = scaling.reference(task, limits)

    seconds = request.time or 0.0
    if not (request.time or request.epochs):
        seconds = sizing.default_seconds(task, centre, pictures, runtime) + 60 * (stopwatch.spent // 30)
        notes.append(f"No budget given: using --time {format_seconds(seconds)}.")
    if not isinstance(request.arch, dict):
        if seconds:
            limits = sizing.affordable(task, limits, pictures, seconds - stopwatch.spent, runtime)
        aim = format_count(limits.macs or 0)
        if not asked.macs:
            notes.append(f"No {'limit on MACs' if asked.params else 'limit'} given: using --max-macs {aim}.")
        elif limits != asked:
            notes.append(f"Aiming at {aim} MACs: a larger network would not finish learning in this time.")
    return limits, seconds
