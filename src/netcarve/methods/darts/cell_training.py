"""Trains the network of a genotype as the DARTS papers do, with drop-path and an auxiliary head."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.data.batches import Feed
from netcarve.errors import InputError
from netcarve.methods.context import Context, Judge
from netcarve.methods.fixed import NO_SEARCH
from netcarve.methods.sgd import SgdTraining
from netcarve.models.darts.space import DartsSpace
from netcarve.models.space import Values
from netcarve.space import Architecture


def with_auxiliary(weight: float) -> Any:
    def loss(outputs: Any, labels: Tensor) -> Tensor:
        if isinstance(outputs, Tensor):
            return F.cross_entropy(outputs, labels)
        return F.cross_entropy(outputs[0], labels) + weight * F.cross_entropy(outputs[1], labels)

    return loss


class CellTraining(SgdTraining):
    """`watched` is scored after each epoch, for the log alone: the last weights are the ones kept."""

    def __init__(
        self, context: Context, space: DartsSpace, architecture: Architecture, options: Values, watched: Feed
    ) -> None:
        self.space, self.architecture, self.watched = space, architecture, watched
        self.network = space.network(architecture, options["auxiliary"])
        super().__init__(self.network, context, context.train, options, with_auxiliary(options["auxiliary_weight"]))

    def before_step(self) -> None:
        super().before_step()
        self.network.set_drop_path(self.options["drop_path"] * self.period / self.options["periods"])

    def after_period(self) -> None:
        if len(self.watched):
            self.score(self.watched)


class TrainCells:
    """The whole work of a run that does so."""

    phase = "train"

    def __init__(self, training: CellTraining) -> None:
        self.training, self.space, self.architecture = training, training.space, training.architecture

    @property
    def step(self) -> int:
        return self.training.step

    def run(self) -> nn.Module:
        network, supervisor = self.training.network, self.training.context.supervisor
        supervisor.emit("phase", phase=self.phase)
        head = sum(p.numel() for p in network.auxiliary.parameters()) if network.auxiliary else 0
        supervisor.emit("network", weights=sum(p.numel() for p in network.parameters()) - head, auxiliary=head)
        self.training.fit()
        supervisor.save()
        return network.eval()

    def findings(self) -> dict[str, Any]:
        return {}

    def judge(self, kept: Any) -> Judge:
        raise InputError(NO_SEARCH)

    def state_dict(self) -> dict[str, Any]:
        return self.training.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.training.load_state_dict(saved)
