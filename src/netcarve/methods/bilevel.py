"""One stage of a DARTS search: the logits learn on one part of the data, and the weights on another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.data.batches import Batch, Feed
from netcarve.engine import create_supervised_trainer
from netcarve.methods.context import Context
from netcarve.methods.relaxation import Logits
from netcarve.methods.scoring import SCORED
from netcarve.methods.sgd import SgdTraining
from netcarve.methods.training import loss_for
from netcarve.methods.unrolled import Backward, first_order, second_order
from netcarve.models.space import Values


class Bilevel(SgdTraining):
    def __init__(
        self,
        model: nn.Module,
        logits: Logits,
        context: Context,
        feeds: tuple[Feed, Feed],
        options: Values,
        skip_dropout: Callable[[int], float],
    ) -> None:
        """`skip_dropout` is a function of the period."""
        super().__init__(model, context, feeds[0], options)
        self.logits, self.held, self.skip_dropout = logits.to(self.device), feeds[1], skip_dropout
        self.rows = list(logits.requires_grad_(False).parameters())
        self.adam = torch.optim.Adam(
            self.rows, options["arch_rate"], (0.5, 0.999), weight_decay=options["arch_decay"], fused=self.fused
        )
        self.tuner = create_supervised_trainer(
            model,
            self.adam,
            loss_for(model),
            model_fn=self.forward,
            max_grad_norm=options["arch_clip"] or None,
            differentiate=self._differentiate,
            **self._fitting(),
        )
        self.tuned_at = -1  # the last step whose logits have been updated
        self.accuracy: float | None = None

    def forward(self, model: nn.Module, x: Tensor) -> Any:
        self.logits.mix(self.skip_dropout(self.period))
        return model(x)

    def fit(self) -> None:
        with self.tuner.stepping() as self._tune:
            super().fit()

    def before_step(self) -> None:
        super().before_step()
        if self.period >= self.options["warmup"] and self.tuned_at < self.step:
            self._tune(self.batch(self.held, 1))
            self.tuned_at = self.step

    def may_end(self) -> bool:
        return self.tuned_at >= 0

    def after_period(self) -> None:
        if not self.options["report_every"]:
            self.accuracy = self.score(self.context.validation.some(SCORED // 4)) if self.done else None
        elif self.options["periods"] - self.period < 5:
            self.accuracy = self.score(self.held)

    def _differentiate(self, backward: Backward, held: Batch) -> Tensor:
        if self.options["order"] == 1:
            return first_order(backward, held, self.rows, self.weights)
        self.optimizer.param_groups[0]["lr"] = self.rate(self.period)
        return second_order(backward, held, self.rows, self.trainer.state.batch, self.model, self.optimizer)

    def _parts(self) -> dict[str, Any]:
        return super()._parts() | {"logits": self.logits, "adam": self.adam, "tuner": self.tuner.process_function}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"tuned_at": self.tuned_at, "accuracy": self.accuracy}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.tuned_at, self.accuracy = saved["tuned_at"], saved["accuracy"]
