"""The space of ResNets within one network, which may have pretrained weights."""

import functools
import math
from typing import Any

from torch import nn

from netcarve.errors import InputError
from netcarve.limits import Limits
from netcarve.models.resnet import network
from netcarve.models.resnet.network import EXPANSION, STAGES, size_labels
from netcarve.models.resnet.weights import Weights
from netcarve.models.space import Shapes, Space, SpaceInfo, Values
from netcarve.space import Architecture, Cost, extract
from netcarve.space.blocks import Block
from netcarve.space.paths import Options, check

RESOLUTIONS = (32, 48, 64, 96, 128, 160, 192, 224)
RESNET18 = Architecture(
    {f"{name}.{key}": value for i, name in enumerate(STAGES) for key, value in (("depth", 2), ("width", 64 * 2**i))},
    block="basic",
    resolution=224,
    stages=4,
)
_MOST_ENLARGEMENT = 4  # beyond this a small picture gains nothing
# What each cut added to a linear probe's squared error, for ResNet-18 on a thousand pictures of CIFAR-10.
_PER_HALVING = 0.19
_PER_DEPTH = (0.13, 0.06, 0.045, 0.01)
_PER_WIDTH = 0.06
_BY_STAGES = {4: 0.0, 3: 0.1, 2: 0.3}  # more than a probe shows, which favours few features
_cached_cost = functools.lru_cache(20_000)(network.cost)  # each shortlist tries thousands of cuts, mostly the same


def _validate(architecture: Values) -> Architecture:
    ranges = {"depth": range(1, 65), "width": range(1, 2049), "resolution": range(8, 2049), "stages": range(1, 5)}
    check({label: ranges.get(label.rpartition(".")[2], list(EXPANSION)) for label in RESNET18}, architecture)
    return Architecture({label: value if label == "block" else int(value) for label, value in architecture.items()})


def _describe(architecture: Values) -> list[tuple[str, str]]:
    rows = [("stem", f"resize to {architecture['resolution']} pixels a side, 7x7, 64 channels, max pool")]
    for name in STAGES[: architecture["stages"]]:
        depth, width = architecture[f"{name}.depth"], architecture[f"{name}.width"]
        rows.append((name, f"{depth} x {architecture['block']} block, {width} channels inside"))
    return rows


class ResNetSpace(Space):
    """The networks that can be cut from the ResNet of `weights`, which they start from, or else from a ResNet-18."""

    info = SpaceInfo(
        "resnet",
        validate=_validate,
        describe=_describe,
        recognises=lambda architecture: {"block", "resolution", "stages"} <= set(architecture),
    )

    def __init__(
        self, shapes: Shapes, limits: Limits, options: Values | None = None, weights: Weights | None = None
    ) -> None:
        super().__init__(shapes, limits, options)
        self.weights = weights

    @functools.cached_property
    def whole(self) -> Architecture:
        """The uncut network, at the highest resolution that the pictures can use."""
        side = self.shapes.side
        most = _MOST_ENLARGEMENT * side if side <= 64 else 1.5 * side
        resolution = max((r for r in RESOLUTIONS if r <= most), default=RESOLUTIONS[0])
        return (self.weights.whole if self.weights else RESNET18) | {"resolution": resolution}

    @functools.cached_property
    def values(self) -> dict[str, list[Any]]:
        """The values that each label may take."""
        values = {"block": [self.whole["block"]], "stages": sorted(_BY_STAGES)}
        values["resolution"] = [r for r in RESOLUTIONS if r <= self.whole["resolution"]]
        for name in STAGES:
            values[f"{name}.depth"] = list(range(1, self.whole[f"{name}.depth"] + 1))
            values[f"{name}.width"] = sorted({max(1, self.whole[f"{name}.width"] * n // 4) for n in (1, 2, 3, 4)})
        return values

    def _build(self, options: Options) -> nn.Module:
        model = network.build(*self.shapes, options)
        if self.weights:
            self.weights.fill(model)
        return model

    def supernet(self, **options: Any) -> nn.Module:
        return self._build(self.values)

    def network(self, architecture: Values) -> nn.Module:
        return extract(self._build({label: [value] for label, value in architecture.items()}))

    def cost(self, architecture: Values) -> Cost:
        return _cached_cost(Architecture(architecture), tuple(self.shapes.input_shape), self.shapes.classes)

    def blocks(self, architecture: Values) -> list[Block]:
        return network.blocks(architecture, *self.shapes)

    def canonical(self, choices: Values) -> Architecture:
        unused = size_labels(STAGES[choices["stages"] :])
        return Architecture(choices) | {label: self.whole[label] for label in unused}

    def baseline(self) -> Architecture:
        return self.shortlist()[0]

    def adopt(self, architecture: Values) -> Architecture:
        if self.weights:
            is_larger = any(architecture[label] > self.whole[label] for label in size_labels(STAGES))
            if is_larger or architecture["block"] != self.whole["block"]:
                raise InputError(
                    f"The architecture is not part of {self.weights.source}. Name its weights with --pretrained."
                )
        return self.meter.require_fit(architecture)

    def heaviest_choices(self) -> Architecture:
        return self.whole

    def harm(self, cut: Values) -> float:
        """Guess how much error the cuts from the whole network add, to choose which networks to measure."""
        total = _PER_HALVING * math.log2(self.whole["resolution"] / cut["resolution"]) + _BY_STAGES[cut["stages"]]
        for name, per_depth in zip(STAGES[: cut["stages"]], _PER_DEPTH):
            lost_depth, lost_width = (1 - cut[label] / self.whole[label] for label in size_labels([name]))
            total += per_depth * lost_depth + _PER_WIDTH * lost_width * (1 + lost_width)
        return total

    def shortlist(self) -> list[Architecture]:
        """Return networks within the limits, the most promising first."""
        # The last block was made for ImageNet's classes, so it may be no loss.
        ends = [{"stages": count} for count in self.values["stages"]] + [{"stage4.depth": 1}]
        starts = (self.whole | end | {"resolution": side} for side in self.values["resolution"] for end in ends)
        cuts = list(dict.fromkeys(map(self._cut_to_fit, starts)))
        if fitting := [cut for cut in cuts if self.meter.fits(cut)]:
            return sorted(fitting, key=self.harm)
        usages = [self.meter.usage(cut) for cut in cuts]
        least = self.limits.describe_need({name: min(usage[name] for usage in usages) for name in usages[0]})
        raise InputError(
            f"No ResNet fits within {self.limits}. The least has {least}. Raise the limit, "
            "or search the default space from scratch, with --pretrained none."
        )

    def _cut_to_fit(self, cut: Architecture) -> Architecture:
        """Take away what saves most for its harm, until the network is within the limits or can lose no more."""
        while True:
            fraction = self.meter.fraction_used(cut)
            if fraction <= 1:
                return cut
            gains = {}
            for label in size_labels(STAGES[: cut["stages"]]):
                if lower := [value for value in self.values[label] if value < cut[label]]:
                    smaller = cut | {label: lower[-1]}
                    saved = fraction - self.meter.fraction_used(smaller)
                    gains[smaller] = saved / (self.harm(smaller) - self.harm(cut))
            if not gains:
                return cut
            cut = max(gains, key=gains.__getitem__)
