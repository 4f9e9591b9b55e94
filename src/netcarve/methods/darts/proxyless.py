"""ProxylessNAS (Cai et al., 2019): binary gates that learn two candidates at a time, and a term for latency."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.methods.darts.gates import Gates
from netcarve.methods.darts.method import Darts
from netcarve.methods.darts.relaxation import Logits
from netcarve.models.hooks import heaviest_choices
from netcarve.models.space import Space, Values


class BinaryGates(Gates):
    paths = 2
    betas = (0.0, 0.999)
    prices: Tensor | None = None  # of every candidate, row after row

    def draw(self, label: str, logits: np.ndarray, rng: np.random.Generator) -> list[int]:
        order = np.argsort(-(logits + rng.gumbel(size=len(logits))))  # a draw without replacement
        if not self.tuning:
            return [int(order[0])]
        pair = order[:2]
        return pair[np.argsort(-(logits[pair] + rng.gumbel(size=len(pair))))].tolist()

    def _pair(self, label: str, row: Tensor) -> Tensor:
        return torch.stack([row[index] for index in self.drawn[label]])

    def soft(self, label: str, row: Tensor) -> Tensor:
        return self._pair(label, row).softmax(0)

    def penalty(self) -> Tensor | None:
        if self.prices is None:
            return None
        self.prices = self.prices.to(self.ones.device)
        return torch.cat([row.softmax(0) for row in self.rows]) @ self.prices

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Each pair keeps its total weight, since it has learnt nothing about the other candidates."""
        rows = {label: row.detach() for label, row in zip(self.labels, self.rows) if label in self.drawn}
        before = {label: self._pair(label, row).logsumexp(0) for label, row in rows.items()}
        yield
        for label, row in rows.items():
            gain = self._pair(label, row).logsumexp(0) - before[label]
            for index in self.drawn[label]:
                row[index] -= gain


class Proxyless(Darts):
    """The loss gains `cost_weight` times the expected share of the limit: of latency, or else of MACs or parameters."""

    default_space = "shufflenet"
    defaults: ClassVar[Values] = {
        "rate": 0.05,
        "weight_decay": 4e-5,
        "periods": 160,
        "warmup": 40,
        "portion": 0.9,
        "arch_every": 5,
        "arch_rate": 1e-3,
        "arch_decay": 0.0,
        "cost_weight": 0.1,
    }

    @classmethod
    def create_logits(cls, model: nn.Module, space: Space, options: Values) -> Logits:
        gates = BinaryGates(model)
        if not space.limits or space.info.sizes_picks:
            return gates
        heaviest = heaviest_choices(space)  # a price is what a candidate adds there, whatever the others are
        shares = []
        for label, row in zip(gates.labels, gates.rows):
            decision = gates.decisions[label]
            if decision.inputs:
                shares += [0.0] * len(row)
            else:
                shares += [space.meter.fraction_used(space.resolve(heaviest | {label: v})) for v in decision.values]
        gates.prices = options["cost_weight"] * torch.tensor(shares)
        return gates
