"""`netcarve train`, as a method whose search has one candidate."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from netcarve.methods import default_plan
from netcarve.methods.base import Method
from netcarve.methods.plan import Plan, Problem
from netcarve.models.space import Space, Values
from netcarve.space import Architecture
from netcarve.training.profiler import Profiler


class GivenNetwork(Method):
    """Trains one architecture of any space for the whole budget, from the context's start weights if it has any."""

    search_share = 0
    searcher = None
    phase = "train"

    @classmethod
    def plan(cls, problem: Problem, profiler: Profiler) -> Plan:
        plan = default_plan.plan_training(problem, profiler)
        plan.shortlist = [problem.typical_architecture(plan.limits)]
        return plan

    @classmethod
    def search_networks(cls, space: Space, options: Values) -> Iterator[nn.Module]:
        return iter(())

    @property
    def has_choice(self) -> bool:
        return False

    def search(self) -> Sequence[Architecture]:
        return self.context.shortlist

    def initial_weights(self, winner: Architecture) -> Mapping[str, Tensor]:
        return self.context.start_weights or {}
