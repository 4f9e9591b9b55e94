"""Plans the search by `carve` that the method auto goes on with, when no pretrained network wins."""

from dataclasses import replace
from typing import Any

import torch

from netcarve.data import augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset
from netcarve.errors import InputError
from netcarve.job import latency_checks
from netcarve.job.components import Components
from netcarve.job.planner import Planner
from netcarve.job.settings import DataFacts, Settings
from netcarve.methods.auto.checks import LEAST_INT8_SPEEDUP
from netcarve.methods.auto.record import about_speedup
from netcarve.methods.carve.plan import is_held_back_by_latency
from netcarve.methods.catalogue import AUTO, CARVE


def plan_from_scratch(
    auto: Planner, data: Dataset, facts: DataFacts, train: Feed, selection: dict[str, Any], seconds: float | None
) -> Settings:
    """Return the settings of `carve`, in int8 if that buys a larger network.

    Args:
        auto: The planner of the selection.
        data: The run's splits.
        facts: What is known of them.
        train: The feed of the training split.
        selection: Its record. A reason for the precision is added to it.
        seconds: The length of the whole command, if the selection has settled that.
    """
    request = replace(auto.request, time=seconds or auto.request.time)
    planner = _ScratchPlanner(Components(request), auto.limits, auto.runtime, auto.stopwatch)
    planner.symmetries = selection.get("symmetries")
    if speedup := planner.int8_speedup(facts):
        selection["reasons"].append(about_speedup("a typical network", speedup))
        planner.request = replace(request, int8=speedup >= LEAST_INT8_SPEEDUP)
    settings = planner.settings(data, facts, train)
    return replace(settings, request=auto.request, method=CARVE if settings.method == AUTO else settings.method)


class _ScratchPlanner(Planner):
    symmetries: list[str] | None  # the flips that a backbone's survey allowed, if there was one

    def int8_speedup(self, facts: DataFacts) -> float | None:
        """Time a typical network in both precisions, if that choice is open and only its latency keeps it small."""
        if not latency_checks.may_choose_int8(self.request):
            return None
        timers = latency_checks.timers(self.request, facts.input_shape)
        problem = self._problem(self.components, facts.shapes, facts.samples["train"])
        try:
            if not is_held_back_by_latency(problem):
                return None
            with torch.random.fork_rng(devices=[]):
                network = problem.space(self.limits).network(problem.typical_architecture(self.limits))
            return timers["fp32"](network) / timers["int8"](network)
        except InputError:  # the planning proper explains a limit that nothing meets
            return None

    def _augmentation(self, data: Dataset, epochs: float, shift: int | None) -> augmentation.Augmentation:
        if self.symmetries is None or self.request.augment is not None:
            return super()._augmentation(data, epochs, shift)
        chosen = augmentation.choose(data, epochs, None)
        return replace(chosen, mirror="mirror" in self.symmetries, vflip="vflip" in self.symmetries)
