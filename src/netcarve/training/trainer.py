"""Trains a network, or a supernet's active path, by a recipe."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from netcarve.data.batches import Batch
from netcarve.engine import Engine, Events, create_supervised_trainer, processes
from netcarve.engine.placement import to_training_layout
from netcarve.engine.snapshots import random_state, set_random_state
from netcarve.kernels import accelerated
from netcarve.tasks.base import LossFunction, Task
from netcarve.training.context import Context
from netcarve.training.optimizers import OPTIMIZERS, load_part


def has_own_loss(model: nn.Module) -> bool:
    return inspect.ismethod(getattr(model, "loss", None))


def loss_for(model: nn.Module, task: Task, label_smoothing: float = 0.0) -> LossFunction | None:
    """Return the task's loss, or None for a model with a `loss` method, which the engine then calls."""
    return None if has_own_loss(model) else task.loss(label_smoothing)


def create_engine(model: nn.Module, optimizer: Any, context: Context, **options: Any) -> Engine:
    """Return a training engine that keeps to the context's device, precision and memory plan."""
    plan = context.memory
    return create_supervised_trainer(
        model,
        optimizer,
        device=context.train.device,
        amp_mode=context.runtime.amp_mode,
        micro_batch=plan.micro_batch if plan.micro_batch < context.recipe.batch_size else None,
        recompute=plan.recompute,
        **options,
    )


class Trainer:
    """Trains one model by the context's recipe. It can be saved after any step, and resumes exactly.

    Args:
        model: The network or supernet. It moves to the context's device.
        context: The data, the recipe and the clock.
        step: The step to begin at, for a model that takes over another's schedule.
        **engine_options: Further arguments of `create_supervised_trainer`. They replace the recipe's.
    """

    def __init__(self, model: nn.Module, context: Context, step: int = 0, **engine_options: Any) -> None:
        recipe = context.recipe
        self.context = context
        self.step = step
        self.model = to_training_layout(model, context.train.device)
        self.optimizer = OPTIMIZERS[recipe.optimizer](model, recipe)
        from_recipe = {
            "loss_fn": loss_for(model, context.task, recipe.label_smoothing),
            "schedule": lambda _: recipe.rate_at(self.fraction),
            "max_grad_norm": recipe.max_grad_norm,
        }
        self.engine = create_engine(model, self.optimizer, context, **from_recipe | engine_options)

    @property
    def fraction(self) -> float:
        """The share of the budget that is spent."""
        return self.context.clock.fraction(self.step)

    def batches(self) -> Iterator[Batch]:
        """Return the endless augmented batches from the current step on, or this process's part of each."""
        recipe = self.context.recipe
        feed, seed = self.context.train, self.context.seed
        return feed.training(recipe.batch_size, recipe.augmentation, seed, self.step, processes.team().part)

    def train(
        self,
        until: float | Callable[[], bool] = 1.0,
        before_step: Callable[[], None] = lambda: None,
        after_step: Callable[[], None] = lambda: None,
        batches: Iterator[Batch] | None = None,
    ) -> None:
        """Train, and let the run pause after each step. A fresh trainer takes at least one step.

        Args:
            until: The fraction of the budget to stop at, or a function that says when to stop.
            before_step: Called once a step's batch is ready, for instance to choose a supernet's path.
            after_step: Called after the update, when `step` has grown by one.
            batches: What to train on, in place of the usual batches.
        """
        is_over = until if callable(until) else lambda: self.fraction >= until

        def advance() -> None:
            self.step += 1
            after_step()
            self.context.supervisor.pause()
            if is_over():
                self.engine.terminate()

        if self.step and is_over():
            return
        self.context.supervisor.watch(self.engine)
        with (
            accelerated(self.model),
            self.engine.add_event_handler(Events.ITERATION_STARTED, before_step),
            self.engine.add_event_handler(Events.ITERATION_COMPLETED, advance),
        ):
            self.engine.run(batches or self.batches(), max_iters=sys.maxsize)
        self.model.zero_grad()

    def _parts(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "trainer": self.engine.process_function}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return parts | {"step": self.step, "random": random_state(self.context.train.device)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            load_part(part, saved[name])
        self.step = saved["step"]
        set_random_state(saved["random"], self.context.train.device)
