"""The default space within a run."""

from typing import Any

from torch import nn

from netcarve.models.elastic import arithmetic, labels, scaling
from netcarve.models.elastic.supernet import build, network
from netcarve.models.space import Space, SpaceInfo, Values
from netcarve.space import Architecture, Cost
from netcarve.space.blocks import Block


class ElasticSpace(Space):
    info = SpaceInfo(
        "elastic",
        method="carve",
        validate=labels.validate,
        describe=labels.describe,
        recognises=lambda architecture: bool({"stem.width", "stem.reduction", "stem.stride"} & set(architecture)),
    )

    def supernet(self, **options: Any) -> nn.Module:
        return build(*self.shapes, scaling.options_around(self.baseline()))

    def network(self, architecture: Values) -> nn.Module:
        return network(architecture, *self.shapes)

    def cost(self, architecture: Values) -> Cost:
        return arithmetic.cost(architecture, *self.shapes)

    def blocks(self, architecture: Values) -> list[Block]:
        return arithmetic.blocks(architecture, *self.shapes)

    def canonical(self, choices: Values) -> Architecture:
        return labels.canonical(choices)

    def baseline(self) -> Architecture:
        scaling.require_reachable(self.shapes, self.limits)
        return scaling.reference(self.shapes, self.limits)

    def covering_architectures(self) -> list[Architecture]:
        return [self.baseline()]  # the other blocks have no further kind of layer

    def adopt(self, architecture: Values) -> Architecture:
        return self.meter.require_fit(architecture)

    def layout(self, architecture: Values) -> list[arithmetic.Layer]:
        """Return the layers that have weights, by arithmetic alone."""
        return arithmetic.layout(architecture, *self.shapes)

    def smallest(self) -> list[Architecture]:
        """Return the least network of each stem."""
        return scaling.smallest(self.shapes)
