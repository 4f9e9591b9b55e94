"""The last phase of a run: training one network to the end of the budget."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import nn

from netcarve.training.evaluation import evaluate, recalibrate
from netcarve.training.trainer import Trainer


class AccuracyReporter:
    """Emits a model's validation accuracy at equal intervals of its trainer's budget. Call it after each step."""

    def __init__(self, trainer: Trainer, intervals: int = 10, path: Mapping[str, Any] | None = None) -> None:
        self.trainer = trainer
        self.intervals = intervals
        self.path = path  # of a supernet
        self._interval = int(trainer.fraction * intervals) if trainer.step else None

    def __call__(self) -> None:
        trainer = self.trainer
        fraction = trainer.fraction
        interval = int(fraction * self.intervals)
        is_due = self._interval is not None and interval > self._interval and fraction < 1
        if is_due and len(trainer.context.validation):
            evaluation = evaluate(trainer.model, trainer.context, self.path)
            train_loss = trainer.engine.state.output.item()
            trainer.context.supervisor.emit(
                "accuracy", step=trainer.step, fraction=fraction, **evaluation._asdict(), train_loss=train_loss
            )
        self._interval = interval


class Finisher(Protocol):
    """The resumable training of a search's winner."""

    trainer: Trainer

    def run(self) -> nn.Module:
        """Train to the end, and return the network in eval mode."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


class FinalTraining:
    """Runs a trainer to the end of its budget, and then sets its network's batch norms for evaluation."""

    original: nn.Module | None = None  # the network that this one was cut from, which the result is compared with

    def __init__(self, trainer: Trainer, reports: int = 10) -> None:
        self.trainer = trainer
        self._reporter = AccuracyReporter(trainer, reports)

    def run(self) -> nn.Module:
        self.trainer.train(after_step=self._reporter)
        self._conclude()
        return self.trainer.model.eval()

    def _conclude(self) -> None:
        context = self.trainer.context
        context.supervisor.save()
        recalibrate(self.trainer.model, context, context.recipe.calibration)

    def state_dict(self) -> dict[str, Any]:
        return self.trainer.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.trainer.load_state_dict(saved)
