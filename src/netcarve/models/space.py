"""What a run needs of a search space, beyond the supernet itself."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from netcarve.errors import InputError
from netcarve.models import elastic, scaling
from netcarve.models.predictor import Predictor
from netcarve.models.scaling import Limits, Task
from netcarve.space import Architecture, Cost
from netcarve.space.blocks import Block, traced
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
    sizes_picks = False  # whether it does so for each pick, so that any pick fits
    published_for: Values = {}  # the input_shape and classes of its published networks
    standardised = True  # whether its networks take pictures of mean 0 and deviation 1, or else in 0..1
    scores = "logits"  # or "lengths", which are probabilities as they stand
    method = "spos"  # the one that suits it
    progressive_start: Values = {}  # the options of a first stage that later ones deepen
    regular_steps = False  # whether the kernels ask for the same few blocks of memory at every step

    def __init__(self, task: Task, limits: Limits, options: Values | None = None) -> None:
        self.task, self.limits, self.options = task, limits, dict(options or {})
        self._latencies: dict[Architecture, float] = {}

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

    def blocks(self, architecture: Values) -> list[Block]:
        with torch.random.fork_rng(devices=[]):
            return traced(self.network(architecture), self.task.input_shape)

    def latency(self, architecture: Values) -> float:
        """As predicted, in milliseconds. Zero without a limit on it."""
        if self.limits.predictor and (key := Architecture(architecture)) not in self._latencies:
            self._latencies[key] = self._predicted(self.limits.predictor, key)
        return self._latencies[key] if self.limits.predictor else 0.0

    def _predicted(self, predictor: Predictor, architecture: Architecture) -> float:
        return predictor(self.blocks(architecture))

    def found_slower(self, architecture: Values, latency_ms: float) -> None:
        """Lets a measurement replace the prediction."""
        self._latencies[Architecture(architecture)] = latency_ms

    def use(self, architecture: Values) -> float:
        """The share of the tightest limit that it takes up."""
        return self.limits.use(self.cost(architecture), self.latency(architecture))

    def expense(self, architecture: Values) -> float:
        """In the measure that the run is limited by."""
        cost, limits = self.cost(architecture), self.limits
        return self.latency(architecture) or (cost.params if limits.params and not limits.macs else cost.macs)

    def needs(self, architecture: Values) -> str:
        return self.limits.least(self.cost(architecture), self.latency(architecture))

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
        return self.use(self.settle(pick)) <= 1

    def adopt(self, architecture: Values) -> Architecture:
        """A given architecture, as this run would train it."""
        if self.use(architecture) > 1:
            cost, latency = self.cost(architecture), self.latency(architecture)
            takes = f" and takes about {latency:.3g} ms" * bool(latency)
            raise InputError(
                f"The architecture has {cost.macs:,} MACs and {cost.params:,} parameters on this data{takes}, over "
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

    def blocks(self, architecture: Values) -> list[Block]:
        return elastic.blocks(architecture, self.task.input_shape, self.task.classes)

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
