"""GDAS (Dong and Yang, 2019): one candidate runs, drawn by the Gumbel trick, and its gate learns straight through."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.methods.darts.gates import Gates
from netcarve.methods.darts.method import Darts
from netcarve.methods.darts.relaxation import Logits
from netcarve.models.space import Space, Values

_FIRST_TEMPERATURE = 10.0
_LAST_TEMPERATURE = 0.1


class GumbelGates(Gates):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.noise = {label: np.zeros(len(row)) for label, row in zip(self.labels, self.rows)}

    def draw(self, label: str, logits: np.ndarray, rng: np.random.Generator) -> list[int]:
        self.noise[label] = rng.gumbel(size=len(logits))
        return [int((logits + self.noise[label]).argmax())]

    def soft(self, label: str, row: Tensor) -> Tensor:
        temperature = _FIRST_TEMPERATURE + (_LAST_TEMPERATURE - _FIRST_TEMPERATURE) * self.fraction
        (index,) = self.drawn[label]
        noise = torch.from_numpy(self.noise[label]).float().to(row.device)
        return ((row.log_softmax(0) + noise) / temperature).softmax(0)[index : index + 1]


class Gdas(Darts):
    defaults: ClassVar[Values] = {"periods": 250, "weight_decay": 5e-4}

    @classmethod
    def create_logits(cls, model: nn.Module, space: Space, options: Values) -> Logits:
        return GumbelGates(model)
