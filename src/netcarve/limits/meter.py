"""Measures the architectures of one space against its limits."""

from collections.abc import Mapping
from typing import Any, Protocol

from netcarve.errors import InputError
from netcarve.limits.base import Limits
from netcarve.limits.footprint import Footprint
from netcarve.limits.predictor import Predictor
from netcarve.space import Architecture, Cost
from netcarve.space.blocks import Block

Values = Mapping[str, Any]


class Measurable(Protocol):
    """The part of a space that a meter uses."""

    limits: Limits

    def cost(self, architecture: Values) -> Cost: ...
    def blocks(self, architecture: Values) -> list[Block]: ...
    def resolve(self, choices: Values) -> Architecture: ...


class Meter:
    """Tells how much of its limits each architecture of a space uses, and remembers their latencies."""

    def __init__(self, space: Measurable) -> None:
        self.space = space
        self._latencies: dict[Architecture, float] = {}
        self._recorded: set[Architecture] = set()
        self._footprints: dict[Architecture, Footprint] = {}

    def latency(self, architecture: Values) -> float:
        """Return the predicted or recorded milliseconds, or zero if there is no limit on them."""
        predictor = self.space.limits.predictor
        if predictor is None:
            return 0.0
        key = Architecture(architecture)
        if key not in self._latencies:
            self._latencies[key] = self._predict(predictor, key)
        return self._latencies[key]

    def _predict(self, predictor: Predictor, architecture: Architecture) -> float:
        return predictor(self.space.blocks(architecture))

    def record_latency(self, architecture: Values, ms: float) -> None:
        """Replace the prediction with a measurement."""
        self._latencies[Architecture(architecture)] = ms
        self._recorded.add(Architecture(architecture))

    def is_recorded(self, architecture: Values) -> bool:
        return Architecture(architecture) in self._recorded

    def usage(self, architecture: Values) -> dict[str, float]:
        space = self.space
        usage = {**space.cost(architecture)._asdict(), "latency_ms": self.latency(architecture)}
        if space.limits.is_micro:
            key = Architecture(architecture)
            if key not in self._footprints:
                self._footprints[key] = space.limits.predicted_footprint(space.blocks(key))
            usage |= self._footprints[key]._asdict()
        return usage

    def fraction_used(self, architecture: Values) -> float:
        """Return the share of the tightest limit that the architecture takes up."""
        return self.space.limits.fraction_used(self.usage(architecture))

    def limited_cost(self, architecture: Values) -> float:
        """Return the cost in the measure that the run is limited by: milliseconds, parameters or MACs."""
        cost = self.space.cost(architecture)
        limits = self.space.limits
        if latency := self.latency(architecture):
            return latency
        return cost.params if limits.params and not limits.macs else cost.macs

    def needs(self, architecture: Values) -> str:
        """Say, for a refusal, which limits the architecture would fit."""
        return self.space.limits.describe_need(self.usage(architecture))

    def fits(self, choices: Values) -> bool:
        """Return whether the architecture that these choices resolve to is within the limits."""
        return self.fraction_used(self.space.resolve(choices)) <= 1

    def require_fit(self, architecture: Values) -> Architecture:
        """Return an architecture that the user gave, or refuse it if it is over the limits."""
        if self.fraction_used(architecture) <= 1:
            return Architecture(architecture)
        cost = self.space.cost(architecture)
        latency = self.latency(architecture)
        takes = f" and takes about {latency:.3g} ms" if latency else ""
        if self.space.limits.is_micro:
            takes = f" and takes about {self._footprints[Architecture(architecture)]}"
        raise InputError(
            f"The architecture has {cost.macs:,} MACs and {cost.params:,} parameters on this data{takes}, over "
            f"the limit of {self.space.limits}. Raise the limit, or leave it out."
        )
