"""`netcarve pdarts search` and `train`: the methods that follow the P-DARTS paper's protocol, not netcarve's."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, cast

from torch import Tensor, nn

from netcarve.data.augmentation import Augmentation
from netcarve.limits import Limits
from netcarve.methods.darts.pdarts import PDarts
from netcarve.methods.given import GivenNetwork
from netcarve.methods.plan import Plan, Problem, Workload
from netcarve.models.darts.networks import CellNetwork
from netcarve.models.darts.space import DartsSpace
from netcarve.models.space import Space, Values
from netcarve.space import Architecture
from netcarve.training.context import Context
from netcarve.training.epochs import SGD_DEFAULTS, EpochLoop
from netcarve.training.final import Finisher
from netcarve.training.profiler import Profiler
from netcarve.training.recipe import Recipe

_PROTOCOL = {
    "batch_size": 96,
    "cutout": 0,
    "precision": "fp32",
    "classes": 10,
    "train_portion": 1.0,
    "departures": ("",),  # from the authors' settings, as sentences for the log
}


def _plan(options: Values, profiler: Profiler, stages: int) -> Plan:
    steps = stages * options["periods"] * profiler.train.batches_per_epoch(options["batch_size"])
    augmentation = Augmentation(mirror=True, shift=4, cutout=options["cutout"], classic=True)
    return Plan(Limits(), None, Recipe(options["batch_size"], steps, augmentation, 0.0), recipe_is_final=True)


class PaperSearch(PDarts):
    defaults: ClassVar[Values] = _PROTOCOL

    @classmethod
    def plan(cls, problem: Problem, profiler: Profiler) -> Plan:
        return _plan(problem.options, profiler, stages=len(problem.options["skip_dropout"]))

    @classmethod
    def workloads(cls, space: Space, options: Values, shortlist: Sequence[Architecture]) -> Iterator[Workload]:
        for supernet in cls.search_networks(space, options):
            yield cls._workload(supernet, options)
        yield cls._workload(supernet, options)  # the run ends at its pick, so the last stage stands in for the winner


class PaperTraining(GivenNetwork):
    defaults: ClassVar[Values] = {
        **SGD_DEFAULTS,
        "periods": 600,
        "auxiliary": False,
        "auxiliary_weight": 0.4,
        "drop_path": 0.3,
        **_PROTOCOL,
    }

    @classmethod
    def plan(cls, problem: Problem, profiler: Profiler) -> Plan:
        plan = _plan(problem.options, profiler, stages=1)
        plan.shortlist = [problem.typical_architecture(plan.limits)]
        return plan

    @classmethod
    def workloads(cls, space: Space, options: Values, shortlist: Sequence[Architecture]) -> Iterator[Workload]:
        yield cls._workload(cast(DartsSpace, space).network(shortlist[0], options["auxiliary"]), options)

    def build_network(self, architecture: Architecture) -> nn.Module:
        return cast(DartsSpace, self.space).network(architecture, self.options["auxiliary"])

    def finish(self, network: nn.Module, context: Context) -> Finisher:
        return CellTraining(cast(CellNetwork, network), context, self.options)


class CellTraining(EpochLoop):
    """Trains a genotype's network with drop-path and an auxiliary head. The last epoch's weights are kept."""

    def __init__(self, network: CellNetwork, context: Context, options: Values) -> None:
        self.network = network
        self._task_loss = context.task.loss()
        super().__init__(network, context, context.train, options, loss_fn=self._loss)

    def _loss(self, outputs: Any, labels: Tensor) -> Tensor:
        if isinstance(outputs, Tensor):
            return self._task_loss(outputs, labels)
        main, auxiliary = outputs
        return self._task_loss(main, labels) + self.options["auxiliary_weight"] * self._task_loss(auxiliary, labels)

    def before_step(self) -> None:
        super().before_step()
        self.network.set_drop_path(self.options["drop_path"] * self.period / self.options["periods"])

    def after_period(self) -> None:
        if self.context.monitor:
            self.validate(self.context.monitor)

    def run(self) -> nn.Module:
        network = self.network
        auxiliary = sum(p.numel() for p in network.auxiliary.parameters()) if network.auxiliary else 0
        weights = sum(p.numel() for p in network.parameters()) - auxiliary
        self.context.supervisor.emit("network", weights=weights, auxiliary=auxiliary)
        self.fit()
        self.context.supervisor.save()
        return network.eval()
