"""Trains a network, or the paths of a supernet, by the recipe."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.data.batches import Batch
from netcarve.engine import Events, create_supervised_trainer
from netcarve.engine.placement import to_channels_last
from netcarve.engine.snapshots import random_state, set_random_state
from netcarve.kernels import accelerated
from netcarve.methods.context import Context
from netcarve.outputs import class_scores
from netcarve.training.muon import Muon


class _CrossEntropy(nn.CrossEntropyLoss):
    def forward(self, outputs: Any, labels: Tensor) -> Tensor:
        if labels.is_floating_point():  # a teacher's answers, which need no smoothing
            return nn.functional.cross_entropy(class_scores(outputs), labels)
        return super().forward(class_scores(outputs), labels)


def loss_for(model: nn.Module, label_smoothing: float = 0.0) -> nn.Module | None:
    """None for a model that owns its loss."""
    return None if inspect.ismethod(getattr(model, "loss", None)) else _CrossEntropy(label_smoothing=label_smoothing)


class Training:
    """One model's share of a run. `step` counts from the start of the run, not of this share."""

    def __init__(self, model: nn.Module, context: Context, step: int = 0, **more: Any) -> None:
        """`more` are options of the trainer."""
        self.context, self.step, self.device = context, step, context.train.device
        self.model = to_channels_last(model, self.device)
        self.optimizer = self._optimizer()
        self.trainer = create_supervised_trainer(
            model, self.optimizer, **self._trainer_options() | self._fitting() | more
        )

    def _optimizer(self) -> torch.optim.Optimizer:
        return Muon(self.model)

    def _trainer_options(self) -> dict[str, Any]:
        recipe, clock = self.context.recipe, self.context.clock
        loss = loss_for(self.model, recipe.label_smoothing)
        return {"loss_fn": loss, "schedule": lambda _: recipe.rate(clock.fraction(self.step))}

    def _fitting(self) -> dict[str, Any]:
        plan = self.context.memory
        return {
            "device": self.device,
            "amp_mode": self.context.runtime.amp_mode,
            "micro_batch": plan.micro_batch if plan.micro_batch < self.context.recipe.batch_size else None,
            "recompute": plan.recompute,
        }

    def _batches(self) -> Iterator[Batch]:
        context, recipe = self.context, self.context.recipe
        return context.train.training(recipe.batch_size, recipe.augmentation, context.seed, self.step)

    def _over(self, until: float) -> bool:
        return self.context.clock.fraction(self.step) >= until

    def run(self, until: float, after_step: Callable[[], None], before_step: Callable[[], None] | None = None) -> None:
        """Train until that fraction of the budget is spent."""
        context, trainer = self.context, self.trainer

        def advance() -> None:
            self.step += 1
            after_step()
            if self._over(until):
                trainer.terminate()

        if self.step and self._over(until):
            return
        context.supervisor.watch(trainer)
        with (
            accelerated(self.model),
            trainer.add_event_handler(Events.ITERATION_STARTED, before_step or (lambda: None)),
            trainer.add_event_handler(Events.ITERATION_COMPLETED, advance),
        ):
            trainer.run(self._batches(), max_iters=sys.maxsize)
        self.model.zero_grad()

    def _parts(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "trainer": self.trainer.process_function}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return parts | {"step": self.step, "random": random_state(self.device)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(saved[name])
        self.step = saved["step"]
        set_random_state(saved["random"], self.device)
