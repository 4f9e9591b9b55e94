"""The training of a pretrained network that the method auto has chosen."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, cast

from torch import nn

from netcarve.methods.auto.recipes import ALL_STAGES
from netcarve.methods.base import Method
from netcarve.methods.plan import Workload
from netcarve.models.cuts.building import Builder
from netcarve.models.cuts.space import CutSpace
from netcarve.models.cuts.stages import Frozen, stages_of
from netcarve.models.space import Space, Values
from netcarve.space import Architecture
from netcarve.training.context import Context
from netcarve.training.joining import JoiningTraining
from netcarve.training.profiler import weight_bytes
from netcarve.training.soup import SoupTraining


def training_layers(
    network: nn.Sequential, builder: Builder, frozen_stages: int, dropout: float = 0.0
) -> nn.Sequential:
    """Return a cut in the form that trains: its first stages frozen, and each later one a layer of its own.

    Each later stage, and the pooling, loses the share `dropout` of the channels that it is given, unless those
    are the picture's own.
    """
    stages, pooling = stages_of(builder)
    resizing = list(network)[:-2]
    if frozen_stages == ALL_STAGES:
        return nn.Sequential(OrderedDict(frozen=Frozen(*resizing, *stages, pooling), head=network[-1]))
    frozen_stages = min(frozen_stages, len(stages) - 1)
    for parameter in pooling.parameters():
        # A MobileNet has a wide layer after its pooling, on which Muon would spend more time than on all the rest.
        parameter.requires_grad_(parameter.ndim == 1)
    layers = OrderedDict[str, nn.Module](frozen=Frozen(*resizing, *stages[:frozen_stages]))
    for number, stage in enumerate(stages[frozen_stages:], frozen_stages + 1):
        is_given_the_picture = number == 1
        layers[f"stage{number}"] = stage if is_given_the_picture else nn.Sequential(nn.Dropout2d(dropout), stage)
    return nn.Sequential(layers | {"pooling": nn.Sequential(nn.Dropout2d(dropout), pooling), "head": network[-1]})


class FineTune(Method):
    """Trains the one architecture of the context's shortlist, from the context's start weights.

    The options "frozen_stages" and "dropout" are those of `training_layers`, and "findings" is what the selection
    has to add to result.json.
    """

    space: CutSpace
    default_space = "cuts"
    search_share = 0
    searcher = None
    keeps_weights = True
    phase = "finish"
    _builder: Builder

    @classmethod
    def check_usable(cls, space_class: type[Space]) -> None:
        """The selection has planned the run, so this method needs no plan of its own."""

    @classmethod
    def workloads(cls, space: Space, options: Values, shortlist: Sequence[Architecture]) -> Iterator[Workload]:
        space = cast(CutSpace, space)
        builder = space.builder(shortlist[0])
        network = space.assemble(builder)
        layers = training_layers(network, builder, options["frozen_stages"], options["dropout"])
        # Beside it lie the weights that each round starts from, their mean, and a checkpoint's copy.
        yield Workload(layers, 3 * weight_bytes(network))

    @property
    def has_choice(self) -> bool:
        return False

    def search(self) -> Sequence[Architecture]:
        return self.context.shortlist

    def findings(self, winner: Architecture) -> dict[str, Any]:
        return self.options["findings"]

    def build_network(self, architecture: Architecture) -> nn.Module:
        assert self.context.start_weights
        self._builder = self.space.builder(architecture)
        network = self.space.assemble(self._builder)
        network.load_state_dict(self.context.start_weights)
        return network

    def finish(self, network: nn.Module, context: Context) -> JoiningTraining:
        options = self.options
        network = cast(nn.Sequential, network)
        layers = training_layers(network, self._builder, options["frozen_stages"], options["dropout"])
        training = SoupTraining if context.recipe.rounds > 1 else JoiningTraining
        return training(network, context, layers=layers, reports=options["reports"])
