"""Turns a run's budget into what a selection reckons with: the seconds of some work, and the epochs of a candidate."""

import math
from dataclasses import replace

from netcarve.methods.auto import recipes
from netcarve.methods.auto.candidate import Candidate, UserChoices
from netcarve.methods.transfer.budget import macs_a_second
from netcarve.training.context import Context

_TRAINING_SHARE = 0.9  # of the budget: about what is left for the winner, but for the overhead
_OVERHEAD_SECONDS = 10  # of tracing, timing and exporting
_LEAST_TRAINING_SHARE = 0.2
TESTING_SLOWNESS = 2.5  # of the exported network in PyTorch, over that of its frozen form
_LONGEST_EPOCH = 2000  # pictures. In a larger set, so many count as an epoch when stages are frozen.
_WORK_PER_VALUE = 250  # of augmenting a picture
_USUAL_TRAINING_COST = recipes.training_cost(1)


class Allowance:
    """*Work* is counted in multiply-accumulates of a ResNet's inference, as `Backbone.work` does.

    Under --epochs no choice may depend on a timing. Its seconds are then those of a typical machine.

    Args:
        asked: They have the budget.
        context: It must have a pool.
        work_a_second: This machine's speed, as measured.
        usual_work: That of one picture, in a likely winner.
        tested_pictures: How many the finished model will be measured on, within the budget.

    Attributes:
        seconds: The budget of one process.
        winner_seconds: The part of it that the winner is expected to train for.
    """

    def __init__(
        self, asked: UserChoices, context: Context, work_a_second: float, usual_work: float, tested_pictures: int
    ) -> None:
        assert context.pool
        self.is_timed = asked.seconds is not None
        self._epochs = asked.epochs
        self._pictures = len(context.pool.labelled)
        self._tested_pictures = tested_pictures
        self._processes = context.runtime.processes
        self._augmenting = _WORK_PER_VALUE * math.prod(context.pool.feed.split.store.shape[1:])
        typical = _USUAL_TRAINING_COST * macs_a_second(replace(context.runtime, processes=1))
        self._work_a_second = work_a_second if self.is_timed else typical
        epoch = self._pictures * _USUAL_TRAINING_COST * self.seconds_for(usual_work) / self._processes
        self.seconds = asked.seconds or (asked.epochs or 0) * epoch
        left = _TRAINING_SHARE * self.seconds - _OVERHEAD_SECONDS
        self.winner_seconds = max(left, _LEAST_TRAINING_SHARE * self.seconds)

    def seconds_for(self, work: float) -> float:
        return work / self._work_a_second

    def training_seconds(self, inference_seconds: float, frozen_stages: int) -> float:
        """Return what a picture takes to train on, given what it takes to classify."""
        return inference_seconds * recipes.training_cost(frozen_stages) + self.seconds_for(self._augmenting)

    def epochs(self, training_seconds: float, inference_seconds: float = 0.0) -> float:
        """Return the epochs that the winner will have, if a picture takes it so long to train on and to classify."""
        if self._epochs:
            return self._epochs
        testing = TESTING_SLOWNESS * inference_seconds * self._tested_pictures
        seconds = max(self.winner_seconds - testing, _LEAST_TRAINING_SHARE * self.winner_seconds)
        return seconds * self._processes / (training_seconds * self._pictures)

    def pace(self, candidate: Candidate, inference_seconds: float) -> recipes.Pace:
        """Return how a candidate would train. The more steps it can afford, the fewer of its stages are frozen."""
        for frozen_stages, least_epochs in recipes.frozen_options(candidate):
            seconds = self.training_seconds(inference_seconds, frozen_stages)
            epochs = self.epochs(seconds, inference_seconds)
            if epochs * self._pictures >= least_epochs * min(self._pictures, _LONGEST_EPOCH):
                break
        return recipes.Pace(frozen_stages, seconds, epochs)
