"""Trains one given network for the whole budget. It is also the last phase of a search."""

from typing import Any

from torch import nn

from netcarve.errors import InputError
from netcarve.methods.context import Context, Judge
from netcarve.methods.scoring import recalibrate, score
from netcarve.methods.training import Training
from netcarve.models.space import Space
from netcarve.space import Architecture

FINAL_CALIBRATION = 1024
NO_SEARCH = "This run trained one given network, so it has no search to check. Give the folder of a search."


class TrainOne:
    trainer: type[Training] = Training
    reports = 10  # of validation accuracy, over a run
    calibration = FINAL_CALIBRATION

    def __init__(self, context: Context, space: Space, architecture: Architecture) -> None:
        self.context, self.space, self.architecture = context, space, architecture
        self.phase = "train"
        self.training = self.trainer(self._first_model(), context)
        self._reported = -1

    def _first_model(self) -> nn.Module:
        return self._network()

    def _network(self) -> nn.Module:
        return self.space.network(self.architecture)

    @property
    def step(self) -> int:
        return self.training.step

    def run(self) -> nn.Module:
        """The trained network of `self.architecture`."""
        self.context.supervisor.emit("phase", phase=self.phase)
        self.training.run(1, self._after_step)
        self.context.supervisor.save()
        recalibrate(self.training.model, self.context, self.calibration)
        return self.training.model.eval()

    def _after_step(self, path: Architecture | None = None) -> None:
        context, step = self.context, self.training.step
        fraction = context.clock.fraction(step)
        if (part := int(fraction * self.reports)) > self._reported:
            if self._reported >= 0 and fraction < 1:
                found, loss = score(self.training.model, context, path), self.training.trainer.state.output
                context.supervisor.emit(
                    "accuracy", step=step, fraction=fraction, **found._asdict(), train_loss=loss.item()
                )
            self._reported = part
        context.supervisor.pause()

    def findings(self) -> dict[str, Any]:
        return {}

    def judge(self, kept: Any) -> Judge:
        raise InputError(NO_SEARCH)

    def state_dict(self) -> dict[str, Any]:
        return {"phase": self.phase, "architecture": dict(self.architecture), "training": self.training.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.training.load_state_dict(saved["training"])
