"""The space of ResNets within one network, which may have pretrained weights."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from netcarve.errors import InputError
from netcarve.models.resnet import network
from netcarve.models.resnet.network import EXPANSION, STAGES
from netcarve.models.resnet.weights import Weights
from netcarve.models.space import Space, Values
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
_PER_HALVING, _PER_DEPTH, _PER_WIDTH = 0.19, (0.13, 0.06, 0.045, 0.01), 0.06
_BY_STAGES = {4: 0.0, 3: 0.1, 2: 0.3}  # more than a probe shows, which favours few features


class ResNetSpace(Space):
    name = "resnet"
    weights: Weights | None = None

    @functools.cached_property
    def whole(self) -> Architecture:
        """The uncut network, at the highest resolution that the pictures can use."""
        side = self.task.side
        most = _MOST_ENLARGEMENT * side if side <= 64 else 1.5 * side
        return (self.weights.whole if self.weights else RESNET18) | {
            "resolution": max(r for r in RESOLUTIONS if r <= max(most, RESOLUTIONS[0]))
        }

    @functools.cached_property
    def values(self) -> dict[str, list[Any]]:
        found = {"block": [self.whole["block"]], "stages": sorted(_BY_STAGES)}
        found["resolution"] = [r for r in RESOLUTIONS if r <= self.whole["resolution"]]
        for name in STAGES:
            found[f"{name}.depth"] = [*range(1, self.whole[f"{name}.depth"] + 1)]
            found[f"{name}.width"] = sorted({max(1, self.whole[f"{name}.width"] * n // 4) for n in (1, 2, 3, 4)})
        return found

    def _build(self, options: Options) -> nn.Module:
        model = network.build(self.task.input_shape, self.task.classes, options)
        if self.weights:
            self.weights.fill(model)
        return model

    def supernet(self, **changes: Any) -> nn.Module:
        return self._build(self.values)

    def network(self, architecture: Values) -> nn.Module:
        return extract(self._build({label: [value] for label, value in architecture.items()}))

    def cost(self, architecture: Values) -> Cost:
        return network.total_cost(architecture, self.task.input_shape, self.task.classes)

    def blocks(self, architecture: Values) -> list[Block]:
        return network.blocks(architecture, self.task.input_shape, self.task.classes)

    def canonical(self, pick: Values) -> Architecture:
        absent = (f"{name}.{key}" for name in STAGES[pick["stages"] :] for key in ("depth", "width"))
        return Architecture(pick) | {label: self.whole[label] for label in absent}

    def harm(self, cut: Values) -> float:
        """A rough guess of what the cuts cost, for choosing which networks to measure."""
        total = _PER_HALVING * math.log2(self.whole["resolution"] / cut["resolution"]) + _BY_STAGES[cut["stages"]]
        for name, per_depth in zip(STAGES[: cut["stages"]], _PER_DEPTH):
            depth, width = (1 - cut[f"{name}.{key}"] / self.whole[f"{name}.{key}"] for key in ("depth", "width"))
            total += per_depth * depth + _PER_WIDTH * width * (1 + width)
        return total

    def _cuts(self, cut: Architecture) -> Iterator[Architecture]:
        for label in (f"{name}.{key}" for name in STAGES[: cut["stages"]] for key in ("depth", "width")):
            if smaller := [value for value in self.values[label] if value < cut[label]]:
                yield cut | {label: smaller[-1]}

    def _carved(self, cut: Architecture) -> Architecture:
        """Takes away what saves most for its harm, until the network is within the limits or can lose no more."""
        while (use := self.use(cut)) > 1 and (cuts := list(self._cuts(cut))):
            gains = [(use - self.use(c)) / (self.harm(c) - self.harm(cut)) for c in cuts]
            cut = cuts[gains.index(max(gains))]
        return cut

    def shortlist(self) -> list[Architecture]:
        """Networks within the limits, the most promising first. The last block, made for ImageNet, may be no loss."""
        ends = [{"stages": count} for count in self.values["stages"]] + [{"stage4.depth": 1}]
        starts = (self.whole | end | {"resolution": side} for side in self.values["resolution"] for end in ends)
        carved = list(dict.fromkeys(map(self._carved, starts)))
        if found := sorted(filter(self.feasible, carved), key=self.harm):
            return found
        least = self.limits.least(Cost(*map(min, zip(*map(self.cost, carved)))), min(map(self.latency, carved)))
        raise InputError(
            f"No ResNet fits within {self.limits}. The least has {least}. Raise the limit, "
            "or search the default space from scratch, with --pretrained none."
        )

    def typical(self) -> Architecture:
        return self.shortlist()[0]

    def heaviest_pick(self) -> Architecture:
        return self.whole

    def adopt(self, architecture: Values) -> Architecture:
        sizes = [label for label in architecture if label.endswith((".depth", ".width"))]
        if self.weights and (
            architecture["block"] != self.whole["block"] or any(architecture[k] > self.whole[k] for k in sizes)
        ):
            raise InputError(
                f"The architecture is not part of {self.weights.source}. Name its weights with --pretrained."
            )
        return super().adopt(architecture)

    @staticmethod
    def checked(architecture: Values) -> Architecture:
        ranges = {"depth": range(1, 65), "width": range(1, 2049), "resolution": range(8, 2049), "stages": range(1, 5)}
        check({label: ranges.get(label.rpartition(".")[2], list(EXPANSION)) for label in RESNET18}, architecture)
        return Architecture({label: v if label == "block" else int(v) for label, v in architecture.items()})

    @staticmethod
    def describe(architecture: Values) -> list[tuple[str, str]]:
        rows = [("stem", f"resize to {architecture['resolution']} pixels a side, 7x7, 64 channels, max pool")]
        for name in STAGES[: architecture["stages"]]:
            depth, width = architecture[f"{name}.depth"], architecture[f"{name}.width"]
            rows.append((name, f"{depth} x {architecture['block']} block, {width} channels inside"))
        return rows
