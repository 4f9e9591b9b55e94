"""What a run needs of a search space, beyond the supernet itself."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from netcarve.errors import InputError
from netcarve.models import elastic, scaling
from netcarve.models.scaling import Limits, Task
from netcarve.space import Architecture, Cost
from netcarve.space.checking import heaviest_path

Values = Mapping[str, Any]


class Space:
    """A space for one task and limit.

    A *pick* gives a value to each of the supernet's choices. An *architecture* is what a run stores: it defines
    a network to train from scratch, which need not be of the supernet's size.
    """

    name: str
    defaults: Values = {}  # the options that it takes
    for_search: tuple[str, ...] = ()  # those of them that mean nothing to a given network
    scales = True  # whether it sizes its networks to the limits
    published_for: Values = {}  # the input_shape and classes of its published networks
    standardised = True  # whether its networks take pictures of mean 0 and deviation 1, or else in 0..1
    scores = "logits"  # or "lengths", which are probabilities as they stand
    method = "spos"  # the one that suits it
    progressive_start: Values = {}  # the options of a first stage that later ones deepen
    regular_steps = False  # whether the kernels ask for the same few blocks of memory at every step

    def __init__(self, task: Task, limits: Limits, options: Values | None = None) -> None:
        self.task, self.limits, self.options = task, limits, dict(options or {})

    def supernet(self, **changes: Any) -> nn.Module:
        """`changes` are options."""
        raise NotImplementedError

    def path_supernet(self) -> nn.Module:
        """For a method that runs one path at a time."""
        return self.supernet()

    def require_mixable(self, supernet: nn.Module) -> None:
        """May refuse a supernet whose candidates cannot be added up."""

    def keeps_labels(self, changes: Values) -> bool:
        """Whether a supernet with these options has the same choices."""
        return True

    def network(self, architecture: Values) -> nn.Module:
        """Freshly initialised, with none of the settings that only a search needs."""
        raise NotImplementedError

    def cost(self, architecture: Values) -> Cost:
        raise NotImplementedError

    def typical(self) -> Architecture:
        """One within the limits, by which to judge a run's speed. It refuses limits that none can meet."""
        raise NotImplementedError

    def heaviest(self) -> Architecture:
        """One that needs as much memory as any that a search may end with."""
        return self.settle(self.heaviest_pick())

    def heaviest_pick(self) -> Architecture:
        return self._heaviest_path

    @functools.cached_property
    def _heaviest_path(self) -> Architecture:
        return heaviest_path(self.supernet(), self.task.input_shape)

    def canonical(self, pick: Values) -> Architecture:
        """One spelling for the picks that are the same network."""
        return Architecture(pick)

    def start_alike(self, supernet: nn.Module) -> float:
        """May make all paths begin as nearly one function. Gives the factor on the filters' rate that suits that."""
        return 1.0

    def lighter(self) -> dict[str, Any]:
        """Options for a supernet that trains about twice as fast, if there are such."""
        return {}

    def settle(self, pick: Values) -> Architecture:
        return self.canonical(pick)

    def feasible(self, pick: Values) -> bool:
        return self.limits.use(self.cost(self.settle(pick))) <= 1

    def adopt(self, architecture: Values) -> Architecture:
        """A given architecture, as this run would train it."""
        if self.limits.use(cost := self.cost(architecture)) > 1:
            raise InputError(
                f"The architecture has {cost.macs:,} MACs and {cost.params:,} parameters on this data, over "
                f"the limit of {self.limits}. Raise the limit, or leave it out."
            )
        return Architecture(architecture)

    @staticmethod
    def checked(architecture: Values) -> Architecture:
        """As far as that can be done without the data."""
        return Architecture(architecture)

    @staticmethod
    def spelling(architecture: Values) -> dict[str, str]:
        """How the space's papers write an architecture."""
        return {}

    @staticmethod
    def describe(architecture: Values) -> list[tuple[str, str]]:
        """A line for each part of the network."""
        return [(label, str(value)) for label, value in architecture.items()]


class ElasticSpace(Space):
    name, method = "elastic", "carve"

    def supernet(self, **changes: Any) -> nn.Module:
        return elastic.build(self.task.input_shape, self.task.classes, scaling.options_around(self.typical()))

    def network(self, architecture: Values) -> nn.Module:
        return elastic.network(architecture, self.task.input_shape, self.task.classes)

    def cost(self, architecture: Values) -> Cost:
        return self.task.cost(architecture)

    def typical(self) -> Architecture:
        scaling.require_reachable(self.task, self.limits)
        return scaling.reference(self.task, self.limits)

    def canonical(self, pick: Values) -> Architecture:
        return elastic.canonical(pick)

    @staticmethod
    def checked(architecture: Values) -> Architecture:
        elastic.validate(checked := Architecture(architecture))
        return checked

    describe = staticmethod(elastic.describe)
