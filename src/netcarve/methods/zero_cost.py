"""Methods that train no supernet: a searcher looks for the network with the best zero-cost score."""

import math
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from netcarve.engine.placement import to_training_layout
from netcarve.kernels.views import lenient_views
from netcarve.methods import proxies
from netcarve.methods.base import Method
from netcarve.models.space import Values
from netcarve.space import Architecture

_NASWOT_PICTURES = 64


class ZeroCost(Method):
    defaults: ClassVar[Values] = {"evaluations": 100}


class Naswot(ZeroCost):
    def score(self, candidate: Architecture) -> float:
        network = to_training_layout(self.space.network(self.space.resolve(candidate)), self.context.train.device)
        with lenient_views(network):
            return proxies.naswot(network, self._distinct_pictures())

    def _distinct_pictures(self) -> Tensor:
        """Return a batch in which no two pictures are alike, or NASWOT's matrix would be singular."""
        feed = self.context.train.some(4 * _NASWOT_PICTURES)
        _, positions = np.unique(feed.split.pixels().reshape(len(feed), -1), axis=0, return_index=True)
        count = min(_NASWOT_PICTURES, max(2, self.context.stage_memory[0].micro_batch))
        pictures, _ = feed.plain(np.sort(positions)[:count])
        return pictures


class SynFlow(ZeroCost):
    def score(self, candidate: Architecture) -> float:
        network = self.space.network(self.space.resolve(candidate))
        flow = proxies.synflow(network, torch.empty(1, *self.space.shapes.input_shape))
        return math.log(flow) if flow > 0 else -math.inf  # the flow itself spans dozens of powers of ten


class MostParams(ZeroCost):
    def score(self, candidate: Architecture) -> float:
        return self.space.cost(self.space.resolve(candidate)).params


class MostMacs(ZeroCost):
    def score(self, candidate: Architecture) -> float:
        return self.space.cost(self.space.resolve(candidate)).macs
