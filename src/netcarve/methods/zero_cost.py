"""Searches that train no supernet: a searcher looks for the network with the best zero-cost score."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.engine.placement import to_channels_last
from netcarve.engine.runtime import seed_torch
from netcarve.engine.snapshots import scratch_random
from netcarve.kernels.views import lenient_views
from netcarve.methods import fronts, proxies
from netcarve.methods.base import Method
from netcarve.methods.context import Context, Judge
from netcarve.methods.scoring import divided
from netcarve.methods.searchers import DEFAULT_SEARCHER, ranked
from netcarve.models import hooks
from netcarve.models.space import Space, Values
from netcarve.space import Architecture, choices

_PICTURES, _FEWEST = 64, 4


class ZeroCost(Method):
    default_space, searcher, phase = "elastic", DEFAULT_SEARCHER, "search"
    defaults: ClassVar[Values] = {"share": 0.1, "evaluations": 100}

    def __init__(self, space: Space, context: Context, options: Values) -> None:
        super().__init__(space, context, options)
        self.choices = choices(hooks.path_supernet(space))
        self.scores: dict[Architecture, float] = {}

    def measure(self, architecture: Architecture) -> float:
        raise NotImplementedError

    @classmethod
    def heaviest(cls, space: Space, options: Values) -> Iterator[nn.Module]:
        yield space.network(hooks.heaviest_architecture(space))

    @classmethod
    def passes(cls, options: Values) -> float:
        return 0

    @property
    def step(self) -> int:
        return 0

    def _score(self, pick: Values) -> float:
        """Every candidate starts from the same seed."""
        with scratch_random(self.context.train.device):
            seed_torch(self.context.seed, self.context.train.device)
            return self.measure(self.space.resolve(pick))

    def _pictures(self) -> Tensor:
        """No two alike, or NASWOT's matrix would be singular."""
        some = self.context.train.some(4 * _PICTURES)
        places = np.unique(some.split.pixels().reshape(len(some), -1), axis=0, return_index=True)[1]
        count = min(_PICTURES, max(2, self.context.stage_memory[0].micro_batch))
        return some.plain(np.sort(places)[:count])[0]

    def run(self) -> Values:
        context, most = self.context, max(self.options["evaluations"], 1)
        searcher = self.new_searcher(self.choices, most)
        searcher.generation = context.runtime.processes  # so that a run can resume after any of them
        context.supervisor.emit("phase", phase=self.phase)
        while len(self.scores) < most and (proposed := searcher.propose(self.scores)):
            for pick, score in divided(self._score, proposed).items():
                self.scores[pick] = score
                context.supervisor.emit("candidate", **self._entry(pick))
            context.supervisor.pause()
            if context.clock.timed and context.clock.fraction(0) >= 1 and len(self.scores) >= _FEWEST:
                break
        if not self.scores:
            self.scores[pick := self.typical_pick(self.choices)] = -math.inf
        if len(self.scores) > 1 == len(set(self.scores.values())):
            fronts.warn_of_flat_scores()
        context.supervisor.emit("scored_all", candidates=len(self.scores))
        return ranked(self.scores)[0]

    def runners_up(self) -> list[Architecture]:
        return ranked(self.scores)[1:]

    def _entry(self, pick: Architecture) -> dict[str, Any]:
        return fronts.entry(
            list(self.scores).index(pick), self.space, self.space.resolve(pick), None, self.scores[pick]
        )

    def findings(self, winner: Architecture) -> dict[str, Any]:
        front = fronts.front(map(self._entry, self.scores), self.space, winner, None)
        return {"front": front, "candidates": len(self.scores)}

    def judge(self, kept: Any) -> Judge:
        return Judge(self.choices, lambda pick: {"score": self._score(pick)})

    def state_dict(self) -> dict[str, Any]:
        return {"scores": [(dict(pick), score) for pick, score in self.scores.items()]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.scores = {Architecture(values): score for values, score in saved["scores"]}


class Naswot(ZeroCost):
    def measure(self, architecture: Architecture) -> float:
        network = to_channels_last(self.space.network(architecture), self.context.train.device)
        with lenient_views(network):
            return proxies.naswot(network, self._pictures())


class SynFlow(ZeroCost):
    def measure(self, architecture: Architecture) -> float:
        """Its logarithm, since it spans dozens of powers of ten."""
        flow = proxies.synflow(self.space.network(architecture), torch.empty(1, *self.space.shapes.input_shape))
        return math.log(flow) if flow > 0 else -math.inf


class MostParams(ZeroCost):
    def measure(self, architecture: Architecture) -> float:
        return self.space.cost(architecture).params


class MostMacs(ZeroCost):
    def measure(self, architecture: Architecture) -> float:
        return self.space.cost(architecture).macs
