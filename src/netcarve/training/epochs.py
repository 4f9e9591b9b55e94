"""The DARTS papers' training loop: SGD under a cosine that moves once an epoch, with their log."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.batch_parts import all_labels
from netcarve.data.batches import Batch, Feed
from netcarve.engine import Accuracy, Loss, TopKCategoricalAccuracy, create_supervised_evaluator, processes
from netcarve.kernels import accelerated
from netcarve.outputs import class_scores
from netcarve.training.context import Context
from netcarve.training.trainer import Trainer

SGD_DEFAULTS = {"rate": 0.025, "final_rate": 0.0, "momentum": 0.9, "weight_decay": 3e-4, "clip": 5.0, "report_every": 0}


def _batch_totals(x: Tensor, y: Tensor, outputs: Any, loss: Tensor) -> Tensor:
    """Return a batch's summed loss, and its numbers of top-1 and top-5 hits."""
    scores = class_scores(outputs)
    hits = scores.topk(min(5, scores.shape[1])).indices == y[:, None]
    return torch.stack([loss.float() * len(y), hits[:, 0].sum().float(), hits.sum().float()])


class EpochLoop:
    """Drives a `Trainer` through `options["periods"]` periods: the papers' epochs, stretched to fill the budget.

    With `options["report_every"]` the periods are real epochs, and are reported as the papers' logs have them.

    Args:
        model: The network or supernet.
        context: Its recipe gives the batch size and the augmentation.
        feed: The pictures that train the weights.
        options: Those of `SGD_DEFAULTS`, and "periods".
        **engine_options: Passed to the `Trainer`.
    """

    def __init__(
        self, model: nn.Module, context: Context, feed: Feed, options: Mapping[str, Any], **engine_options: Any
    ) -> None:
        self.model = model
        self.feed = feed
        self.options = options
        self.context = context.with_recipe(
            optimizer="sgd",
            schedule="cosine",
            label_smoothing=0.0,
            max_grad_norm=options["clip"] or None,
            **{key: options[key] for key in ("rate", "final_rate", "momentum", "weight_decay")},
        )
        self.trainer = Trainer(
            model,
            self.context,
            schedule=lambda _: self.rate,
            model_fn=self.forward,
            output_transform=_batch_totals,
            **engine_options,
        )
        self.period = 0
        self.open = False  # whether that period has begun and not ended
        self.done = False
        self.sums = torch.zeros(3, device=feed.device)  # of `_batch_totals`, in this period
        self.seen = 0  # pictures in this period
        self._opened_at = time.monotonic()

    @property
    def step(self) -> int:
        return self.trainer.step

    @property
    def rate(self) -> float:
        return self.context.recipe.rate_at(self.period / self.options["periods"])

    def forward(self, model: nn.Module, x: Tensor) -> Any:
        return model(x)

    def batch(self, feed: Feed, stream: int) -> Batch:
        """Return this step's batch of a feed. Feeds of different `stream` numbers are shuffled independently."""
        recipe = self.context.recipe
        epoch, index = divmod(self.step, self._steps_per_epoch)
        seed = (self.context.seed, stream)
        return feed.of_epoch(recipe.batch_size, recipe.augmentation, seed, epoch, index, processes.team().part)

    @property
    def _steps_per_epoch(self) -> int:
        return self.feed.batches_per_epoch(self.context.recipe.batch_size)

    def _current_period(self) -> int:
        periods = self.options["periods"]
        if self.context.clock.timed:
            period = int(self.context.clock.fraction() * periods)
        else:
            period = self.step * periods // self.context.recipe.steps
        return min(max(period, self.period), periods - 1)

    def fit(self) -> None:
        batches = (self.batch(self.feed, 0) for _ in itertools.count())
        self.trainer.train(lambda: self.done, self.before_step, self._after_step, batches)

    def before_step(self) -> None:
        if not self.open:
            self.period = self._current_period()
            self.open = True
            self._opened_at = time.monotonic()
            self._log("epoch", epoch=self.period, rate=self.rate)

    def may_end(self) -> bool:
        """Return whether the loop may stop once its budget is spent."""
        return True

    def after_period(self) -> None:
        """Called at the end of each period, for instance to validate."""

    def _after_step(self) -> None:
        state = self.trainer.engine.state
        self.sums = self.sums + state.output
        self.seen += len(all_labels(state.batch))
        report_every = self.options["report_every"]
        index = (self.step - 1) % self._steps_per_epoch
        if report_every and index % report_every == 0:
            self._log("step", step=index, **self._means())
        self.done = self.trainer.fraction >= 1 and self.may_end()
        if self.done or self._current_period() != self.period:
            if report_every:  # reading the means makes the host wait for the device
                self._log("trained", duration=time.monotonic() - self._opened_at, **self._means())
            self.sums = torch.zeros_like(self.sums)
            self.seen = 0
            self.open = False
            self.after_period()

    def _means(self) -> dict[str, float]:
        return dict(zip(("loss", "top1", "top5"), (self.sums.cpu() / self.seen).tolist()))

    def _log(self, event: str, **fields: Any) -> None:
        if self.options["report_every"]:
            self.context.supervisor.emit(event, **fields)

    def validate(self, feed: Feed) -> float:
        """Report and return the accuracy on unaugmented pictures, with the batch norms' running statistics."""
        context = self.context
        task_loss = context.task.loss()
        metrics = {
            "loss": Loss(lambda outputs, y: task_loss(class_scores(outputs).float(), y)),
            "top1": Accuracy(),
            "top5": TopKCategoricalAccuracy(),
        }
        evaluator = create_supervised_evaluator(
            self.model, metrics, amp_mode=context.runtime.amp_mode, model_fn=self.forward
        )
        with accelerated(self.model):
            results = evaluator.run(feed.in_order(context.memory.micro_batch)).metrics
        self._log("scored", **results)
        context.supervisor.emit("accuracy", step=self.step, accuracy=results["top1"], loss=results["loss"])
        return results["top1"]

    def state_dict(self) -> dict[str, Any]:
        loop = {key: getattr(self, key) for key in ("period", "open", "done", "sums", "seen")}
        return self.trainer.state_dict() | loop

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.trainer.load_state_dict(saved)
        for key in ("period", "open", "done", "seen"):
            setattr(self, key, saved[key])
        self.sums = saved["sums"].to(self.feed.device)
