"""One stage of a DARTS search: the logits learn on one part of the data, and the weights on another."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.data.batches import Batch, Feed
from netcarve.engine import create_supervised_trainer
from netcarve.methods.context import Context
from netcarve.methods.darts.relaxation import Logits, learning
from netcarve.methods.darts.unrolled import Backward, first_order, second_order
from netcarve.methods.scoring import SCORED, Curve, batches, glanced
from netcarve.methods.sgd import SgdTraining
from netcarve.methods.training import loss_for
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
            self.rows, options["arch_rate"], logits.betas, weight_decay=options["arch_decay"], fused=self.fused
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
        self.before_period: Callable[[], None] = lambda: None

    def forward(self, model: nn.Module, x: Tensor) -> Any:
        self.logits.mix(self.skip_dropout(self.period))
        return model(x)

    def fit(self) -> None:
        self._curve = Curve(self.context, self.step)
        with self.tuner.stepping() as self._tune:
            super().fit()

    def before_step(self) -> None:
        if not self.open:
            self.before_period()
        super().before_step()
        is_due = self.tuned_at < 0 or self.step - self.tuned_at >= max(self.options["arch_every"], 1)
        if self.period >= self.options["warmup"] and is_due:
            self._begin(tuning=True)
            with self.logits.updating():
                self._tune(self.batch(self.held, 1))
            self.tuned_at = self.step
        self._begin(tuning=False)

    def _begin(self, tuning: bool) -> None:
        seed = random.Random(f"{self.context.seed} {self.step} {tuning}").getrandbits(62)
        self.logits.begin(seed, self.period / max(self.options["periods"] - 1, 1), tuning)

    def may_end(self) -> bool:
        return self.tuned_at >= 0

    def after_period(self) -> None:
        self.logits.begin(None, self.logits.fraction, False)
        if self.options["report_every"]:
            self.accuracy = self.score(self.held) if self.options["periods"] - self.period < 5 else self.accuracy
        elif self.done or self._curve.is_due(self.step):
            self.accuracy = self._glance() if self.logits.one_path else self.score(self.scored_on)

    @property
    def scored_on(self) -> Feed:
        return self.held if self.options["report_every"] else self.context.validation.some(SCORED // 4)

    def _glance(self) -> float:
        """At the most probable path."""
        self.logits.mix()
        parts = list(batches(self.scored_on, SCORED, self.context.memory.micro_batch))
        (found,) = glanced(self.model, self.context, [None], parts)
        self.context.supervisor.emit("accuracy", step=self.step, **found._asdict())
        return found.accuracy

    def _differentiate(self, backward: Backward, held: Batch) -> Tensor:
        if self.options["order"] == 1:
            loss = first_order(backward, held, self.rows, self.weights)
        else:
            self.optimizer.param_groups[0]["lr"] = self.rate(self.period)
            loss = second_order(backward, held, self.rows, self.trainer.state.batch, self.model, self.optimizer)
        with learning(self.rows, True):
            if (penalty := self.logits.penalty()) is not None:
                penalty.backward()
        return loss

    def _parts(self) -> dict[str, Any]:
        return super()._parts() | {"logits": self.logits, "adam": self.adam, "tuner": self.tuner.process_function}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"tuned_at": self.tuned_at, "accuracy": self.accuracy}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.tuned_at, self.accuracy = saved["tuned_at"], saved["accuracy"]
