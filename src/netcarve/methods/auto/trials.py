"""Short trainings of the best candidates, each scored on pictures that it has not seen."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from netcarve.data.batches import Feed
from netcarve.data.dataset import sample_positions
from netcarve.engine import single_process
from netcarve.engine.runtime import seed_torch
from netcarve.engine.snapshots import scratch_random
from netcarve.methods import sizing
from netcarve.methods.auto import portfolio, recipes, symmetry
from netcarve.methods.auto.candidate import SCRATCH, Candidate
from netcarve.methods.auto.probes import Probes
from netcarve.methods.carve.prior import step_seconds
from netcarve.methods.scoreboard import Score, Scoreboard
from netcarve.models.elastic.space import ElasticSpace
from netcarve.training.clock import Budget, Stopwatch
from netcarve.training.context import Context, Supervisor
from netcarve.training.evaluation import outputs_for, recalibrate
from netcarve.training.profiler import Profiler
from netcarve.training.recipe import Recipe
from netcarve.training.trainer import Trainer

_SHARE = 0.03  # of the budget, for each trial
_FEWEST_STEPS = 30  # a shorter trial says less than a probe
_LEAST_SECONDS = 4  # in less, setting a trial up and scoring it would take most of its time
_MOST_STEPS = 300
_HELD_OUT_SHARE = 0.3
_MOST_HELD_OUT = 300
_CALIBRATION_PICTURES = 96
_PROBE_WORTH = 50  # a probe counts as much as a trial that is scored on so many pictures
_RATE_MARGIN = 0.1  # how much lower the logarithm of the error must be, for an unusual rate to be believed
_SHARPNESSES = (0.5, 0.7, 1, 1.4, 2, 2.8, 4)


def _first_groups(groups: np.ndarray, most: int) -> np.ndarray:
    """Mark the pictures of whole groups, in the order in which those appear, up to `most` pictures."""
    numbers, first, sizes = np.unique(groups, return_index=True, return_counts=True)
    order = np.argsort(first)
    return np.isin(groups, numbers[order][np.cumsum(sizes[order]) <= most])


class ShortTraining:
    """Trains a network in one process, and scores it on pictures of the context's pool that it has not seen.

    Attributes:
        positions: Those of the pictures to train on.
        held_out: Those of the pictures to score on.
    """

    def __init__(self, context: Context, memory: int | None) -> None:
        assert context.pool
        self.context = replace(context, runtime=replace(context.runtime, processes=1))
        self._pool = pool = context.pool
        self._memory = memory
        # A trial is too short to need every picture, so it is scored on more than the validation split has.
        wanted = min(round(_HELD_OUT_SHARE * len(pool.labelled)), _MOST_HELD_OUT)
        borrowed = max(0, wanted - len(pool.validation))
        shuffled = np.random.default_rng(self.context.seed).permutation(pool.train)
        is_borrowed = _first_groups(pool.feed.split.groups_or_singles()[shuffled], borrowed)
        self.positions = np.sort(shuffled[~is_borrowed])
        drawn = np.sort(sample_positions(len(pool.validation), _MOST_HELD_OUT))  # they may lie class by class
        self.held_out = np.concatenate([pool.validation[drawn], shuffled[is_borrowed]])

    def train_and_test(self, network: nn.Module, feed: Feed, recipe: Recipe, like: Context) -> tuple[float, float]:
        """Return the accuracy, and the loss at its best sharpness: how sure a network is so early says nothing."""
        train, held_out = (feed.take(self._pool.weighted(positions)) for positions in (self.positions, self.held_out))
        task = like.task
        plan = Profiler(train, task, like.runtime).plan_memory(network, recipe.batch_size, self._memory)
        clock = Budget(Stopwatch(), recipe.steps)
        context = Context(train, held_out, task, like.runtime, recipe, plan, like.seed, clock, Supervisor())
        with like.runtime.products():
            with single_process():
                Trainer(network, context).train()
            recalibrate(network, context, _CALIBRATION_PICTURES)
            outputs = outputs_for(network, held_out, plan.micro_batch).float()
        labels = torch.from_numpy(held_out.split.targets)
        loss = min(float(task.search_loss(sharpness * outputs, labels)) for sharpness in _SHARPNESSES)
        return max(0.0, float(task.correct(outputs, labels).float().mean())), loss


class Trials:
    """Trains candidates for equal times, each in one process.

    Args:
        probes: Those of the pretrained candidates.
        scratch: The space of networks with random weights, if one may win.
        evidence: What the survey found.

    Attributes:
        board: A score's value is minus the logarithm of the error that the whole run would end with.
    """

    def __init__(self, probes: Probes, scratch: ElasticSpace | None, evidence: symmetry.Evidence) -> None:
        self.probes = probes
        self.scratch = scratch
        self.evidence = evidence
        self.training = ShortTraining(probes.context, probes.asked.memory)
        self.context = self.training.context
        self.pool = probes.pool
        self.board = Scoreboard(parallel=True)

    def can_afford(self, candidate: Candidate) -> bool:
        """Return whether a pretrained candidate's trial would be long enough to add to its probe."""
        has_time = _SHARE * self.probes.allowance.seconds >= _LEAST_SECONDS
        return has_time and self._pictures(candidate) >= _FEWEST_STEPS * recipes.batch_size(self.context)

    def winner(self, candidates: list[Candidate]) -> Candidate:
        """Return the best of the candidates, of which the first has the best probe.

        If a network from scratch beats that one, no other is tried: it gains far more from the time that this saves.
        """
        scratch = next((candidate for candidate in candidates if candidate.start == SCRATCH), None)
        if scratch and self._best_of([candidates[0], scratch]) == scratch:
            return scratch
        return self._best_of(candidates)

    def _best_of(self, candidates: list[Candidate]) -> Candidate:
        """Try the candidates that have had no trial yet. Return the best by its trial and its probe together."""
        self.probes.memo.score(self.board, candidates, "trial of {}".format, self._trial, by="trial")
        trust = len(self.training.held_out) / (len(self.training.held_out) + _PROBE_WORTH)

        def value(candidate: Candidate) -> float:
            probe = self.probes.score(candidates[0] if candidate.start == SCRATCH else candidate)
            blended = trust * self.board.scores[candidate.key].value + (1 - trust) * probe.value
            margin = 0.0 if candidate.rate == 1 else _RATE_MARGIN
            return -math.inf if math.isnan(blended) else blended - margin

        return max(candidates, key=value)

    def recipe(self, candidate: Candidate, epochs: float) -> Recipe:
        """Return how a pretrained candidate trains for so many epochs."""
        side = min(self.pool.feed.split.store.shape[1:3])
        changes = recipes.augmentation(self.probes.asked.augment, self.evidence, epochs, side)
        return recipes.fine_tuning_recipe(candidate, recipes.batch_size(self.context), changes)

    def _training_seconds(self, candidate: Candidate) -> float:
        if candidate.start != SCRATCH:
            return self.probes.pace(candidate).seconds
        assert self.scratch
        return step_seconds(self.scratch.layout(self.scratch.baseline()), 64, self.context.runtime) / 64

    def _pictures(self, candidate: Candidate) -> float:
        """Return how many pictures a trial may train on."""
        return _SHARE * self.probes.allowance.epochs(self._training_seconds(candidate)) * len(self.pool.labelled)

    def _trial(self, candidate: Candidate) -> Score:
        context = self.context
        pictures = self._pictures(candidate)
        with scratch_random(context.train.device):
            seed_torch(context.seed, context.train.device)
            if candidate.start == SCRATCH:
                assert self.scratch
                network = self.scratch.network(self.scratch.baseline())
                feed = self.pool.feed
                recipe = Recipe(
                    sizing.batch_size(len(self.training.positions), pictures, self.scratch.shapes, context.runtime)
                )
            else:
                backbone = self.probes.backbones[candidate.start]
                features = self.probes.features(candidate, self.probes.head_pictures(candidate))
                _, network = self.probes.with_head(candidate, features, self.training.positions)
                feed = backbone.feed
                recipe = self.recipe(candidate, pictures / len(self.training.positions))
                context = replace(context, runtime=replace(backbone.runtime, processes=1))
            steps = min(max(round(pictures / recipe.batch_size), 2), _MOST_STEPS)
            accuracy, loss = self.training.train_and_test(network, feed, replace(recipe, steps=steps), context)
        return Score(-portfolio.log_error_after_trial(candidate, loss), accuracy, loss)
