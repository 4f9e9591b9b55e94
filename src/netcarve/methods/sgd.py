"""The DARTS papers' way to train: SGD with momentum and clipping, under a cosine that moves once an epoch."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.data.batches import Batch, Feed
from netcarve.engine import Accuracy, Loss, TopKCategoricalAccuracy, create_supervised_evaluator
from netcarve.kernels import accelerated
from netcarve.methods.context import Context
from netcarve.methods.training import Training, loss_for
from netcarve.models.space import Values
from netcarve.outputs import class_scores
from netcarve.schedules import cosine_decay

SGD = {"rate": 0.025, "final_rate": 0.0, "momentum": 0.9, "weight_decay": 3e-4, "clip": 5.0, "report_every": 0}


class SgdTraining(Training):
    """The schedule has `periods` steps, which are the papers' epochs stretched to the budget.

    With `report_every`, they are real epochs, and are reported as the papers' logs do.
    """

    def __init__(
        self,
        model: nn.Module,
        context: Context,
        feed: Feed,
        options: Values,
        loss_fn: Callable[..., Tensor] | None = None,
    ) -> None:
        self.feed, self.options, self.loss_fn = feed, options, loss_fn
        self.rate = cosine_decay(options["rate"], options["periods"], options["final_rate"])
        self.period, self.open, self.done = 0, False, False
        self._opened_at = time.monotonic()
        super().__init__(model, context)
        self.sums, self.seen = torch.zeros(3, device=self.device), 0  # of the loss, top-1 and top-5, in this period

    def _optimizer(self) -> torch.optim.Optimizer:
        rate, momentum, decay = (self.options[key] for key in ("rate", "momentum", "weight_decay"))
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.fused = self.device.type in ("cpu", "cuda")
        optimizer = torch.optim.SGD(self.weights, rate, momentum, weight_decay=decay, fused=self.fused)
        for weight in self.weights:  # the fused form needs a buffer for all or for none
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return optimizer

    def _trainer_options(self) -> dict[str, Any]:
        return {
            "loss_fn": self.loss_fn or loss_for(self.model),
            "schedule": lambda _: self.rate(self.period),
            "max_grad_norm": self.options["clip"] or None,
            "model_fn": self.forward,
            "output_transform": self._measure,
        }

    def forward(self, model: nn.Module, x: Tensor) -> Any:
        return model(x)

    @staticmethod
    def _measure(x: Tensor, y: Tensor, outputs: Any, loss: Tensor) -> Tensor:
        scores = class_scores(outputs)
        hits = scores.topk(min(5, scores.shape[1])).indices == y[:, None]
        return torch.stack([loss.float() * len(y), hits[:, 0].sum().float(), hits.sum().float()])

    @property
    def per_epoch(self) -> int:
        return self.feed.batches_per_epoch(self.context.recipe.batch_size)

    def batch(self, feed: Feed, stream: int) -> Batch:
        context, recipe = self.context, self.context.recipe
        return feed.of_epoch(
            recipe.batch_size, recipe.augmentation, (context.seed, stream), *divmod(self.step, self.per_epoch)
        )

    def _batches(self) -> Iterator[Batch]:
        return (self.batch(self.feed, 0) for _ in itertools.count())

    def _current_period(self) -> int:
        clock, periods = self.context.clock, self.options["periods"]
        period = int(clock.fraction(0) * periods) if clock.timed else self.step * periods // self.context.recipe.steps
        return min(max(period, self.period), periods - 1)

    def _over(self, until: float) -> bool:
        return self.done

    def fit(self) -> None:
        self.run(1, self._after_step, self.before_step)

    def before_step(self) -> None:
        if not self.open:
            self.period, self.open, self._opened_at = self._current_period(), True, time.monotonic()
            self._report("epoch", epoch=self.period, rate=self.rate(self.period))

    def may_end(self) -> bool:
        return True

    def after_period(self) -> None:
        """For scoring."""

    def _after_step(self) -> None:
        self.sums, self.seen = self.sums + self.trainer.state.output, self.seen + len(self.trainer.state.batch[1])
        every, index = self.options["report_every"], (self.step - 1) % self.per_epoch
        if every and index % every == 0:
            self._report("step", step=index, **self._means())
        self.done = self.context.clock.fraction(self.step) >= 1 and self.may_end()
        if self.done or self._current_period() != self.period:
            if every:
                self._report("trained", duration=time.monotonic() - self._opened_at, **self._means())
            self.sums, self.seen, self.open = torch.zeros_like(self.sums), 0, False
            self.after_period()
        self.context.supervisor.pause()

    def _means(self) -> dict[str, float]:
        return dict(zip(("loss", "top1", "top5"), (self.sums.cpu() / self.seen).tolist()))

    def _report(self, event: str, **fields: Any) -> None:
        if self.options["report_every"]:
            self.context.supervisor.emit(event, **fields)

    def score(self, feed: Feed) -> float:
        """Accuracy on pictures that are not augmented, with the batch norms' running statistics."""
        loss = Loss(lambda outputs, y: F.cross_entropy(class_scores(outputs).float(), y))
        metrics = {"loss": loss, "top1": Accuracy(), "top5": TopKCategoricalAccuracy()}
        context = self.context
        evaluator = create_supervised_evaluator(
            self.model, metrics, amp_mode=context.runtime.amp_mode, model_fn=self.forward
        )
        with accelerated(self.model):
            found = evaluator.run(feed.in_order(context.memory.micro_batch)).metrics
        self._report("scored", **found)
        context.supervisor.emit("accuracy", step=self.step, accuracy=found["top1"], loss=found["loss"])
        return found["top1"]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {key: getattr(self, key) for key in ("period", "open", "done", "sums", "seen")}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.period, self.open, self.done, self.seen = (saved[key] for key in ("period", "open", "done", "seen"))
        self.sums = saved["sums"].to(self.device)
