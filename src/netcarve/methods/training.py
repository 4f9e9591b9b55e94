"""Trains a network, or the paths of a supernet, by the recipe."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from netcarve.engine import Events, create_supervised_trainer
from netcarve.engine.snapshots import random_state, set_random_state
from netcarve.kernels import accelerated
from netcarve.methods.context import Context
from netcarve.methods.muon import Muon


class Training:
    """One model's share of a run. `step` counts from the start of the run, not of this share."""

    def __init__(self, model: nn.Module, context: Context, step: int = 0) -> None:
        self.context, self.step, self.device = context, step, context.train.device
        self.model = model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = Muon(model)
        recipe, plan = context.recipe, context.memory
        self.trainer = create_supervised_trainer(
            model,
            self.optimizer,
            nn.CrossEntropyLoss(label_smoothing=recipe.label_smoothing),
            self.device,
            amp_mode=context.runtime.amp_mode,
            schedule=lambda _: recipe.rate(context.clock.fraction(self.step)),
            micro_batch=plan.micro_batch if plan.micro_batch < recipe.batch_size else None,
            recompute=plan.recompute,
        )

    def run(self, until: float, after_step: Callable[[], None], before_step: Callable[[], None] | None = None) -> None:
        """Train until that fraction of the budget is spent."""
        context, recipe, trainer = self.context, self.context.recipe, self.trainer

        def advance() -> None:
            self.step += 1
            after_step()
            if context.clock.fraction(self.step) >= until:
                trainer.terminate()

        if self.step and context.clock.fraction(self.step) >= until:
            return
        batches = context.train.training(recipe.batch_size, recipe.augmentation, context.seed, self.step)
        context.supervisor.watch(trainer)
        with (
            accelerated(self.model),
            trainer.add_event_handler(Events.ITERATION_STARTED, before_step or (lambda: None)),
            trainer.add_event_handler(Events.ITERATION_COMPLETED, advance),
        ):
            trainer.run(batches, max_iters=sys.maxsize)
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
