"""Beta-DARTS (Ye et al., 2022): DARTS, with a growing penalty that keeps the logits of a choice close together."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from netcarve.methods.darts.method import Darts
from netcarve.methods.darts.relaxation import Logits
from netcarve.models.space import Space, Values


class Decayed(Logits):
    weight = 0.0  # of the penalty, at the end of the search

    def penalty(self) -> Tensor:
        return self.weight * self.fraction * torch.stack([row.logsumexp(0) for row in self.rows]).mean()


class BetaDarts(Darts):
    defaults: ClassVar[Values] = {"beta_weight": 50.0}

    @classmethod
    def create_logits(cls, model: nn.Module, space: Space, options: Values) -> Logits:
        logits = Decayed(model)
        logits.weight = options["beta_weight"]
        return logits
