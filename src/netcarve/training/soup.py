"""Trains a pretrained network several times from the same start, and averages the resulting weights.

This is a uniform model soup (Wortsman et al., 2022, arXiv:2203.05482). A fine-tune soon fits a small set, and
further epochs then gain little. Averaging cancels what each round has learned by chance, at no cost in latency.
"""

from dataclasses import replace
from typing import Any

from torch import nn

from netcarve.training.averaging import WeightAverage
from netcarve.training.context import Context
from netcarve.training.joining import JoiningTraining


class SoupTraining(JoiningTraining):
    """Trains for each of the recipe's `rounds`, of which there must be two or more.

    A round resets the weights and the schedule, but not the optimizer's state. After half of the rounds, rounded down,
    their mean is scored on the validation pictures. The remaining rounds train on those pictures too.
    """

    def __init__(self, network: nn.Module, context: Context, layers: nn.Module, reports: int) -> None:
        super().__init__(network, context, layers=layers, reports=reports, schedule=lambda _: self._rate())
        self._rounds = context.recipe.rounds
        self._finished_rounds = 0
        self._first_step = 0  # of the current round
        self._start = WeightAverage(self.trainer.model)  # a mean of one, which serves as a copy
        self._start.add()

    def run(self) -> nn.Module:
        while self._finished_rounds < self._rounds:
            if self._finished_rounds == self._rounds // 2 and not self._has_joined:
                self._join()
            end = (self._finished_rounds + 1) / self._rounds
            self.trainer.train(end, after_step=self._report_until_joined, batches=self._batches())
            self._finish_round()
        self._average.apply()
        self._conclude()
        return self.network.eval()

    def _finish_round(self) -> None:
        if self.trainer.step > self._first_step:  # a stall may have taken all of the round's time
            self._average.add()
        self._start.apply()
        self._first_step = self.trainer.step
        self._finished_rounds += 1

    def _rate(self) -> float:
        """Return the rate within the current round. It is zero for a step during which the round's time ran out."""
        recipe = self.trainer.context.recipe
        one_round = replace(recipe, steps=max(1, recipe.steps // self._rounds))
        return one_round.rate_at(self.trainer.fraction * self._rounds - self._finished_rounds)

    def _report_until_joined(self) -> None:
        if not self._has_joined:
            self._reporter()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "finished_rounds": self._finished_rounds,
            "first_step": self._first_step,
            "start": self._start.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._finished_rounds = saved["finished_rounds"]
        self._first_step = saved["first_step"]
        self._start.load_state_dict(saved["start"])
