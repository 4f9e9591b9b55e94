"""One stage of a DARTS search: the logits learn on one part of the data, and the weights on another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.data.batches import Batch, Feed
from netcarve.engine import create_supervised_trainer
from netcarve.engine.snapshots import Snapshot, scratch_buffers, scratch_random
from netcarve.methods.context import Context
from netcarve.methods.relaxation import Logits, learning
from netcarve.methods.scoring import SCORED
from netcarve.methods.sgd import SgdTraining
from netcarve.methods.training import loss_for
from netcarve.models.space import Values

_RADIUS = 0.01  # of the finite difference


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
            differentiate=self._second_order if options["order"] == 2 else self._first_order,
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

    def _first_order(self, backward: Callable[[Batch], Tensor], held: Batch) -> Tensor:
        with learning(self.rows, True), learning(self.weights, False):
            return backward(held)

    def _second_order(self, backward: Callable[[Batch], Tensor], held: Batch) -> Tensor:
        """The gradient after one virtual step of the weights (Liu et al., 2019, equations 7 and 8)."""
        batch, rate, weights = self.trainer.state.batch, self.rate(self.period), [w.detach() for w in self.weights]
        original = Snapshot(weights)

        def gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
            taken = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            for parameter in parameters:
                parameter.grad = None
            return taken

        def logits_gradient_at(sign: int) -> list[Tensor]:
            original.restore()
            torch._foreach_add_(weights, nudge, alpha=sign)
            with scratch_random(self.device):  # both sides drop the same units
                self._first_order(backward, batch)
            return gradients(self.rows)

        self.optimizer.zero_grad()
        try:
            with scratch_buffers(self.model):
                backward(batch)
                update = gradients(self.weights)
                momenta = [self.optimizer.state[weight]["momentum_buffer"] for weight in self.weights]
                torch._foreach_add_(update, momenta, alpha=self.options["momentum"])
                torch._foreach_add_(update, weights, alpha=self.options["weight_decay"])
                torch._foreach_add_(weights, update, alpha=-rate)
                with learning(self.rows, True):
                    loss = backward(held)
                direct, nudge = gradients(self.rows), gradients(self.weights)
                epsilon = _RADIUS / torch.nn.utils.get_total_norm(nudge).clamp(min=1e-12)
                torch._foreach_mul_(nudge, epsilon)
                for row, straight, ahead, behind in zip(
                    self.rows, direct, logits_gradient_at(1), logits_gradient_at(-1)
                ):
                    row.grad = straight - rate * (ahead - behind) / (2 * epsilon)
        finally:
            original.restore()
            self.optimizer.zero_grad()
        return loss

    def _parts(self) -> dict[str, Any]:
        return super()._parts() | {"logits": self.logits, "adam": self.adam, "tuner": self.tuner.process_function}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"tuned_at": self.tuned_at, "accuracy": self.accuracy}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.tuned_at, self.accuracy = saved["tuned_at"], saved["accuracy"]
