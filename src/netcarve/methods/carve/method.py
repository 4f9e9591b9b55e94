"""Searches from scratch: one run under one learning-rate schedule, which narrows from a supernet to its winner.

1. Of thousands of candidates within the limit, keep those with the best prior score, and a few cheaper ones.
2. Train the supernet, on one of those paths at each step.
3. Search on from them. A candidate's validation loss is combined with its prior, since a young supernet cannot
   show what size and speed will bring later.
4. Give the winner its weights from the supernet, and train it for the rest of the budget.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.methods import fronts
from netcarve.methods.base import Method
from netcarve.methods.carve import plan as planning
from netcarve.methods.carve.plan import FEWEST_SCORED
from netcarve.methods.carve.prior import PriorScore
from netcarve.methods.given import GivenNetwork
from netcarve.methods.plan import Plan, Problem, Workload
from netcarve.methods.scoreboard import Score
from netcarve.models import elastic
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.space import Space, Values
from netcarve.space import Architecture, extract
from netcarve.space.paths import labelled, select
from netcarve.training.context import Context
from netcarve.training.evaluation import VALIDATION_PICTURES, cost_in_pictures, evaluate
from netcarve.training.final import AccuracyReporter, FinalTraining
from netcarve.training.joining import final_training
from netcarve.training.profiler import Profiler
from netcarve.training.trainer import Trainer

LOSS_WEIGHT = 0.5  # how much of a lead in the supernet's loss lasts to the end
_SUPERNET_SHARE = 0.1  # of the budget
_SCORING_SHARE = 0.03
_MOST_SCORED = 200
_ERROR_SLOPE = 0.6  # how much of a difference in score showed in the logarithm of the error, over 19 networks


class Carve(Method):
    """The context's shortlist holds the paths to train. The first is the centre of the space."""

    space: ElasticSpace
    search_share = 0
    keeps_weights = True
    phase = "supernet"

    @classmethod
    def check_usable(cls, space_class: type[Space]) -> None:
        if not issubclass(space_class, ElasticSpace):
            raise InputError(
                "The method carve predicts speed and capacity from the layers of the elastic space, so it searches no "
                "other. Leave --method out, or give another, such as spos."
            )

    @classmethod
    def plan(cls, problem: Problem, profiler: Profiler) -> Plan:
        return planning.plan(problem)

    @classmethod
    def workloads(cls, space: Space, options: Values, shortlist: Sequence[Architecture]) -> Iterator[Workload]:
        yield planning.workload(cast(ElasticSpace, space), shortlist)

    def __init__(self, space: Space, context: Context, options: Values) -> None:
        super().__init__(space, context, options)
        self.paths = context.shortlist
        self.choices = elastic.options_around(self.paths[0])
        runtime = context.planned_runtime or context.runtime
        self._prior = PriorScore(self.space, runtime, context.recipe.batch_size, options["expected_epochs"])
        self.supernet = elastic.build(space.shapes.input_shape, space.shapes.classes, self.choices)
        self.trainer = Trainer(self.supernet, context)

    @property
    def step(self) -> int:
        return self.trainer.step

    def search(self) -> Sequence[Architecture]:
        context = self.context
        if self.phase == "supernet":
            self._train_supernet()
        self._score_paths()
        state = {"options": self.choices, "model": self.supernet.state_dict(), "board": self.scoreboard.state_dict()}
        context.supervisor.save_supernet(state)
        fronts.warn_if_uninformative(self.scoreboard, context.task, context.validation.some(VALIDATION_PICTURES))
        return self.scoreboard.ranking()

    def _train_supernet(self) -> None:
        choices = labelled(self.supernet)

        def draw_path() -> None:
            select(choices, random.Random(f"{self.context.seed} {self.step}").choice(self.paths))

        self.context.supervisor.emit("phase", phase=self.phase)
        self.trainer.train(_SUPERNET_SHARE, draw_path, AccuracyReporter(self.trainer, path=self.paths[0]))

    def _score_paths(self) -> None:
        context = self.context
        samples = _SCORING_SHARE * context.recipe.steps * context.recipe.batch_size
        affordable = round(samples / cost_in_pictures(len(context.train), len(context.validation)))
        affordable = min(_MOST_SCORED, max(FEWEST_SCORED, affordable))
        cost = self.space.meter.limited_cost
        cheap = [path for path in self.paths[:6] if cost(path) < 0.8 * cost(self.paths[0])]
        least_prior = min(self._prior(path) for path in self.paths if path not in cheap)
        most_activations = max(map(self._activations, self.paths))

        def is_feasible(candidate: Architecture) -> bool:
            is_sound = candidate in cheap or self._prior(candidate) >= least_prior
            # The memory plan was made for the shortlist, so nothing heavier may win.
            return is_sound and self._activations(candidate) <= most_activations

        searcher = self.create_searcher(affordable, is_feasible)
        searcher.generation = context.runtime.processes
        searcher.first = self.paths[: max(FEWEST_SCORED - 1, affordable // 2 + len(cheap))]
        self.score_candidates(searcher.propose, stop=lambda: self._has_scored_enough(affordable))

    def _activations(self, architecture: Architecture) -> int:
        return elastic.activations(self.space.layout(architecture))

    def _has_scored_enough(self, affordable: int) -> bool:
        clock = self.context.clock
        if not clock.timed:
            return len(self.scoreboard) >= affordable
        is_late = clock.fraction() >= _SUPERNET_SHARE + _SCORING_SHARE
        return len(self.scoreboard) >= (FEWEST_SCORED if is_late else _MOST_SCORED)

    def score(self, candidate: Architecture) -> Score:
        accuracy, loss = evaluate(self.supernet, self.context, candidate)
        return Score(-LOSS_WEIGHT * math.log(loss + 0.01), accuracy, loss)

    def prior_score(self, candidate: Architecture) -> float:
        return self._prior.ignoring_limits(candidate)

    def expected_error(self, combined_score: float) -> float:
        return math.exp(-_ERROR_SLOPE * combined_score)

    def restore_search(self) -> None:
        self.supernet.load_state_dict(self.context.load_supernet()["model"])

    def initial_weights(self, winner: Architecture) -> Mapping[str, Tensor]:
        return extract(self.supernet, winner).state_dict()

    def finish(self, network: nn.Module, context: Context) -> FinalTraining:
        # The winner takes over the supernet's step and schedule, in place of starting one of its own.
        return final_training(network, self.context, self.step)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"trainer": self.trainer.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.trainer.load_state_dict(saved["trainer"])


class GivenElasticNetwork(GivenNetwork):
    """Trains one network of the elastic space, as `Carve` would its winner.

    With the option "inherits" the network is a point of a search's front, and starts from that search's supernet.
    """

    @classmethod
    def plan(cls, problem: Problem, profiler: Profiler) -> Plan:
        return planning.plan(problem)

    @classmethod
    def workloads(cls, space: Space, options: Values, shortlist: Sequence[Architecture]) -> Iterator[Workload]:
        return Carve.workloads(space, options, shortlist)

    def __init__(self, space: Space, context: Context, options: Values) -> None:
        super().__init__(space, context, options)
        self.keeps_weights = options.get("inherits", False)

    def initial_weights(self, winner: Architecture) -> Mapping[str, Tensor]:
        if not self.keeps_weights:
            return {}
        saved = self.context.load_supernet()
        supernet = elastic.build(self.space.shapes.input_shape, self.space.shapes.classes, saved["options"])
        supernet.load_state_dict(saved["model"])
        return extract(supernet, winner).state_dict()
