"""Logits under which only drawn candidates run. Drawing needs them on the host, so each step waits for a GPU once."""

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.methods.darts.relaxation import Logits, bulkiest
from netcarve.space import LayerChoice
from netcarve.space.choice import Mixable


class Gates(Logits):
    """Each layer choice outputs what its first drawn candidate does. Other kinds of choice are mixed."""

    one_path = True
    paths = 1  # candidates that run when the logits learn

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        # The indices of each layer choice's drawn candidates. Until the first draw, those that need most memory.
        self.drawn = {
            label: [choice.values.index(value) for value in bulkiest(choice, self.paths)]
            for label, choice in self.choices
            if isinstance(choice, LayerChoice)
        }
        self.tuning = True

    def draw(self, label: str, logits: np.ndarray, rng: np.random.Generator) -> list[int]:
        """Return the indices of the candidates that run in this step."""
        raise NotImplementedError

    def soft(self, label: str, row: Tensor) -> Tensor:
        """Return, for each drawn candidate, the differentiable value whose gradient its gate takes."""
        raise NotImplementedError

    def begin(self, seed: int | None, fraction: float, tuning: bool) -> None:
        super().begin(seed, fraction, tuning)
        rng = np.random.default_rng(seed or 0)
        rows = list(self.rows)
        host_rows = torch.cat(rows).detach().cpu().split([len(row) for row in rows])
        for label, row in zip(self.labels, host_rows):
            if label in self.drawn:
                logits = np.nan_to_num(row.double().numpy())
                self.drawn[label] = [int(logits.argmax())] if seed is None else self.draw(label, logits, rng)

    def mixtures(self) -> dict[str, Tensor]:
        weights = {}
        for label, row in zip(self.labels, self.rows):
            if label not in self.drawn:
                weights[label] = row.softmax(0)
            elif self.tuning:  # one for the first candidate and zero for any other, with the gradient of `soft`
                soft = self.soft(label, row)
                weights[label] = nn.functional.pad(self.ones[:1], (0, len(soft) - 1)) + (soft - soft.detach())
        return weights

    def set(self, label: str, choice: Mixable, weights: Tensor | None, skip_dropout: float) -> None:
        if not isinstance(choice, LayerChoice):
            super().set(label, choice, weights, skip_dropout)
        elif weights is None:
            choice.select(choice.values[self.drawn[label][0]])
        else:
            choice.mix(weights, among=self.drawn[label])
