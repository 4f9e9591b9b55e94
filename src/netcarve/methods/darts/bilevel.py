"""One stage of a DARTS search: the logits learn on one part of the data, and the weights on another."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.data.batches import Batch, Feed
from netcarve.methods.darts.relaxation import Logits, learning
from netcarve.methods.darts.unrolled import Backward, first_order, second_order
from netcarve.models.space import Values
from netcarve.training.context import Context
from netcarve.training.epochs import EpochLoop
from netcarve.training.evaluation import CURVE_PICTURES, CurveTimer, evaluate_with_batch_stats, fixed_batches
from netcarve.training.optimizers import can_fuse, load_part, trainable
from netcarve.training.trainer import create_engine, loss_for

_LOGGED_PERIODS = 4  # the paper's log validates only a stage's last epochs


class Bilevel(EpochLoop):
    """Before a step of the weights on `feeds[0]`, takes a step of the logits on `feeds[1]`.

    `skip_dropout` gives each period's rate of dropout after skip connections.
    """

    def __init__(
        self,
        model: nn.Module,
        logits: Logits,
        context: Context,
        feeds: tuple[Feed, Feed],
        options: Values,
        skip_dropout: Callable[[int], float],
    ) -> None:
        super().__init__(model, context, feeds[0], options)
        self.held_out = feeds[1]
        self.skip_dropout = skip_dropout
        self.weights = trainable(model)
        self.logits = logits.to(self.feed.device).requires_grad_(False)
        self.rows = list(logits.parameters())
        self.adam = torch.optim.Adam(
            self.rows, options["arch_rate"], logits.betas, weight_decay=options["arch_decay"], fused=can_fuse(self.rows)
        )
        self.tuner = create_engine(
            model,
            self.adam,
            context,
            loss_fn=loss_for(model, context.task),
            model_fn=self.forward,
            max_grad_norm=options["arch_clip"] or None,
            differentiate=self._differentiate,
        )
        self.tuned_at = -1  # the last step whose logits have been updated
        self.accuracy: float | None = None
        self.before_period: Callable[[], None] = lambda: None

    def forward(self, model: nn.Module, x: Tensor) -> Any:
        self.logits.mix(self.skip_dropout(self.period))
        return model(x)

    def fit(self) -> None:
        self._curve = CurveTimer(self.context, self.step)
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
                self._tune(self.batch(self.held_out, 1))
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
            if self.options["periods"] - self.period <= _LOGGED_PERIODS:
                self.accuracy = self.validate(self.validation)
        elif self.done or self._curve.is_due(self.step):
            self.accuracy = self._validate_likeliest_path() if self.logits.one_path else self.validate(self.validation)

    @property
    def validation(self) -> Feed:
        """The pictures that `accuracy` is measured on."""
        return self.held_out if self.options["report_every"] else self.context.validation.some(CURVE_PICTURES)

    def _validate_likeliest_path(self) -> float:
        self.logits.mix()
        batches = list(fixed_batches(self.validation, CURVE_PICTURES, self.context.memory.micro_batch))
        (evaluation,) = evaluate_with_batch_stats(self.model, self.context, [None], batches)
        self.context.supervisor.emit("accuracy", step=self.step, **evaluation._asdict())
        return evaluation.accuracy

    def _differentiate(self, backward: Backward, held_out: Batch) -> Tensor:
        if self.options["order"] == 1:
            loss = first_order(backward, held_out, self.rows, self.weights)
        else:
            sgd = self.trainer.optimizer
            sgd.param_groups[0]["lr"] = self.rate
            loss = second_order(backward, held_out, self.rows, self.trainer.engine.state.batch, self.model, sgd)
        with learning(self.rows, True):
            penalty = self.logits.penalty()
            if penalty is not None:
                penalty.backward()
        return loss

    def _parts(self) -> dict[str, Any]:
        return {"logits": self.logits, "adam": self.adam, "tuner": self.tuner.process_function}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return super().state_dict() | parts | {"tuned_at": self.tuned_at, "accuracy": self.accuracy}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        for name, part in self._parts().items():
            load_part(part, saved[name])
        self.tuned_at = saved["tuned_at"]
        self.accuracy = saved["accuracy"]
