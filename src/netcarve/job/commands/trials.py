"""Short trainings that measure how good networks really are, for `netcarve verify`."""

import math
from dataclasses import replace

from netcarve.engine.runtime import seed_torch
from netcarve.job import resources
from netcarve.job.reopening import FinishedSearch
from netcarve.methods import sizing
from netcarve.space import Architecture
from netcarve.training.clock import Budget, Stopwatch
from netcarve.training.evaluation import CALIBRATION_PICTURES, evaluate
from netcarve.training.profiler import Profiler
from netcarve.training.recipe import Recipe
from netcarve.training.trainer import Trainer

_MOST_TESTED = 5000  # pictures
_FEWEST_STEPS = 10


class Trials:
    """Trains networks by one recipe, each for the same `epochs` or else `seconds`, and tests them."""

    def __init__(self, search: FinishedSearch, winner: Architecture, epochs: int | None, seconds: float | None) -> None:
        settings = search.settings
        context = search.context
        self.search = search
        self.split = "test" if len(search.data.test) else "validation"
        (feed,) = resources.feeds([getattr(search.data, self.split)], settings.data, context.runtime, None)
        self.tested = settings.data.weighted(feed).some(_MOST_TESTED)
        self._profiler = Profiler(context.train, context.task, context.runtime)
        self._testing_seconds = 0.0

        pictures = len(search.data.train)
        samples = float((epochs or 0) * pictures)
        if seconds:
            network = search.method.space.network(winner)
            speed = self._profiler.training_speed(network, min(settings.recipe.batch_size, 64), settings.memory, 0.3)
            # Inference is about 2.5 times as fast as training.
            self._testing_seconds = 0.15 + (len(self.tested) + 2 * CALIBRATION_PICTURES + 1000) / speed / 2.5
            samples = max(0, seconds - self._testing_seconds) * speed
        suited = sizing.batch_size(pictures, samples, settings.data.shapes, context.runtime)
        batch_size = min(settings.recipe.batch_size, suited)
        # In less time than this, a trial is of no use.
        self.min_seconds = self._testing_seconds + _FEWEST_STEPS * batch_size / speed if seconds else 0.0
        self.recipe = Recipe(
            batch_size,
            steps=max(1, math.ceil(samples / batch_size)),
            augmentation=replace(settings.recipe.augmentation, erase=0.0),
            optimizer=settings.recipe.optimizer,
            rate=settings.recipe.rate,
            filter_rate=settings.recipe.filter_rate,
        )

    def accuracy(self, architecture: Architecture, seed: int, seconds: float | None) -> float:
        method = self.search.method
        stopwatch = Stopwatch()
        most_memory = self.search.settings.request.memory
        memory = self._profiler.plan_memory(method.space.network(architecture), self.recipe.batch_size, most_memory)
        clock = Budget(stopwatch, self.recipe.steps, seconds, self._testing_seconds)
        context = replace(self.search.context, recipe=self.recipe, memory=memory, seed=seed, clock=clock)
        seed_torch(seed, context.train.device)
        trainer = Trainer(method.build_network(architecture), context)
        trainer.train()
        return evaluate(trainer.model, replace(context, validation=self.tested), count=_MOST_TESTED).accuracy
