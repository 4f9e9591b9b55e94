"""The cuts of one trained network, as a search space."""

import functools
import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from netcarve.errors import InputError
from netcarve.limits import Limits
from netcarve.models.cuts import labels, shrinking
from netcarve.models.cuts.building import Builder, Ranking
from netcarve.models.cuts.costs import Work
from netcarve.models.cuts.labels import DROP, END, KEEP, NATURAL_END, NETWORK, RESOLUTION
from netcarve.models.cuts.original import Original
from netcarve.models.cuts.shrinking import Harms
from netcarve.models.cuts.trace import Trace
from netcarve.models.space import Shapes, Space, SpaceInfo, Values
from netcarve.space import Architecture, Cost
from netcarve.space.blocks import Block

_SIDES = (16, 20, 24, 28, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256, 320, 384, 448, 512)
USUAL_SIDE = 224  # of a stock network
_LEAST_STOCK_SIDE = 32
_MOST_ENLARGEMENT = 4  # beyond this a small picture gains nothing
_LEAST_LANES = 8
_MOST_WIDTHS = 12  # of one group
_EXCESS = 1.4  # how far over its limits a baseline's resolution may leave the network, for its other cuts to make up


def resized(input_shape: Sequence[int], resolution: int) -> tuple[int, int]:
    """Return the height and width at a resolution. A picture that is nearly of that size is left as it is."""
    _, height, width = input_shape
    factor = resolution / math.sqrt(height * width)
    if abs(factor - 1) < 0.03:
        return height, width
    return max(1, round(height * factor)), max(1, round(width * factor))


class CutSpace(Space):
    """The networks that can be cut from `original`, whose weights they start with.

    Each is an `nn.Sequential` of "resize" (if it has another resolution than the pictures), "body" and "head". The
    trained network is the supernet, so this space builds none, and only the method `transfer` searches it.

    Attributes:
        resizes_outside: Whether the pictures will be decoded at a cut's resolution, so that resizing costs it nothing.
    """

    resizes_outside = False

    info = SpaceInfo(
        "cuts",
        defaults={"mean": (0.0,), "std": (1.0,)},  # of pictures in 0..1. Unless they are set, the network's own count.
        method="transfer",
        validate=labels.validate,
        describe=labels.describe,
        recognises=labels.is_cut,
    )

    def __init__(self, shapes: Shapes, limits: Limits, options: Values | None, original: Original) -> None:
        super().__init__(shapes, limits, options)
        self.original = original
        self.pretrained = original.pretrained
        self._refused: set[int] = set()

    @property
    def is_backbone(self) -> bool:
        """Whether the network was trained for other classes by somebody else, so that it has no input size to keep."""
        return self.pretrained.is_stock and len(self.pretrained.classes or ()) != self.shapes.classes

    @property
    def outputs(self) -> int:
        """The number of the original head's outputs."""
        return self.trace().heads[NATURAL_END].shape[1]

    def stays_whole(self) -> dict[str, str]:
        """Return what cannot be cut, each with the reason."""
        reasons = dict(self.trace().stays_whole)
        top = self.whole[RESOLUTION]
        if next(self.resolutions(top - 1), None) is None and top > _SIDES[0]:
            reasons["the resolution"] = "the network does not run, or has other layers, at any lower one"
        return reasons

    @functools.cached_property
    def whole(self) -> Architecture:
        """The uncut network. A backbone is at the highest resolution that the pictures can use."""
        side = self.shapes.side
        resolution = round(side)
        if self.is_backbone:
            most = min(_MOST_ENLARGEMENT * side if side <= 64 else 1.5 * side, max(USUAL_SIDE, side))
            usable = max((r for r in _SIDES if _LEAST_STOCK_SIDE <= r <= most), default=_LEAST_STOCK_SIDE)
            resolution = usable if self.original.runs_at(resized(self.shapes.input_shape, usable)) else resolution
        trace = self.original.checked_trace(resized(self.shapes.input_shape, resolution))
        return Architecture({NETWORK: self.pretrained.source, RESOLUTION: resolution, **trace.whole})

    def trace(self, resolution: int | None = None) -> Trace:
        """Return the network's trace, by default at the resolution of `whole`."""
        whole = self.original.checked_trace(resized(self.shapes.input_shape, self.whole[RESOLUTION]))
        if resolution in (None, self.whole[RESOLUTION]):
            return whole
        return self.original.trace_like(whole, resized(self.shapes.input_shape, resolution))

    def resolutions(self, at_most: float = math.inf, at_least: float = 0) -> Iterator[int]:
        """Yield the resolutions that the network runs at, from the highest down. Each is traced when it is reached."""
        top = self.whole[RESOLUTION]
        least = _LEAST_STOCK_SIDE if self.is_backbone else top / 4
        for side in [top, *(side for side in reversed(_SIDES) if least <= side < 0.95 * top)]:
            if at_least <= side <= at_most and self._runs_at(side):
                yield side

    def _runs_at(self, resolution: int) -> bool:
        if resolution not in self._refused:
            try:
                self.trace(resolution)
            except InputError:
                self._refused.add(resolution)
        return resolution not in self._refused

    @functools.cached_property
    def inner_values(self) -> dict[str, list[Any]]:
        """The values of each block and group, from the cheapest. Widths fill the vectors of the runtime's code."""
        predictor = self.limits.predictor
        lanes = max(predictor.lanes if predictor else 0, _LEAST_LANES)
        values: dict[str, list[Any]] = {label: [DROP, KEEP] for label in self.trace().residuals}
        for label, group in self.trace().groups.items():
            size = len(group.units)
            step = 1 if group.noun == "heads" else lanes // math.gcd(lanes, group.channels)
            while size / step > _MOST_WIDTHS:
                step *= 2
            values[label] = [*range(step, size, step), size]
        return values

    @functools.cached_property
    def values(self) -> dict[str, list[Any]]:
        """The values that each label may take."""
        outer = {NETWORK: [self.whole[NETWORK]], RESOLUTION: sorted(self.resolutions()), END: list(self.trace().heads)}
        return outer | self.inner_values

    def builder(self, architecture: Values, ranking: Ranking | None = None) -> Builder:
        return Builder(self.trace(architecture[RESOLUTION]), architecture, ranking)

    def assemble(self, builder: Builder) -> nn.Sequential:
        """Put the resizing before a built body, and a head after it: the original's if that fits, and else zeros."""
        parts = OrderedDict[str, nn.Module]()
        size = builder.trace.steps[0].shape[2:]
        if size != tuple(self.shapes.input_shape[1:]):
            parts["resize"] = nn.Upsample(size, mode="bilinear")  # bicubic takes ONNX Runtime 40 times as long or more
        inputs, _ = builder.kept_channels(builder.head_step)
        weights = {"weight": torch.zeros(self.shapes.classes, len(inputs)), "bias": torch.zeros(self.shapes.classes)}
        stored = builder.head_step.weights
        if len(stored["weight"]) == self.shapes.classes:
            weights["weight"] += stored["weight"].detach()[:, inputs]
            weights["bias"] += stored.get("bias", weights["bias"]).detach()
        head = nn.Linear(len(inputs), self.shapes.classes, device="meta")
        head.load_state_dict(weights, assign=True)
        return nn.Sequential(parts | {"body": builder.body, "head": head})

    def network(self, architecture: Values) -> nn.Sequential:
        return self.assemble(self.builder(architecture))

    def _work(self, cut: Values) -> Work:
        trace = self.trace(cut[RESOLUTION])
        body = trace.work(cut)
        features = trace.shape(trace.heads[cut[END]].inputs[0], cut)[1]
        input_shape = trace.steps[0].shape[1:] if self.resizes_outside else self.shapes.input_shape
        classes = self.shapes.classes
        first = [Block("input", *input_shape)]
        if trace.steps[0].shape[1:] != tuple(input_shape):
            first.append(Block("copy", *trace.steps[0].shape[1:]))
        last = [Block("product", classes, 1, 1, features), Block("output", classes, 1, 1)]
        blocks = [*first, *body.blocks, *last]
        return Work(body.params + (features + 1) * classes, body.macs + features * classes, blocks)

    def cost(self, architecture: Values) -> Cost:
        return Cost(*self._work(architecture)[:2])

    def blocks(self, architecture: Values) -> list[Block]:
        return self._work(architecture).blocks

    def canonical(self, choices: Values) -> Architecture:
        in_use = {RESOLUTION, *self.trace().labels_in_use(choices)}
        return self.whole | {label: choices[label] for label in in_use}

    def require_own(self, architecture: Values) -> None:
        """Refuse an architecture that was cut from a network with other layers."""
        if set(architecture) == set(self.whole) and architecture[END] in self.trace().heads:
            return
        source = self.pretrained.source
        if architecture[NETWORK] == source:
            raise InputError(f"{source} has other layers than when it was cut. Put its code back, or search anew.")
        raise InputError(
            f"The architecture was cut from {architecture[NETWORK]}, and is not part of {source}. "
            "Name its network with --model or --pretrained."
        )

    def adopt(self, architecture: Values) -> Architecture:
        self.require_own(architecture)
        cut = self.canonical(architecture)
        # Only a measurement refuses it for its latency, since a search's winner may be faster than predicted.
        is_small_enough = self.limits.fraction_used(self.cost(cut)._asdict()) <= 1
        return cut if is_small_enough else self.meter.require_fit(cut)

    def _usage(self, cut: Values, limits: Limits) -> dict[str, float]:
        work = self._work(cut)
        return limits.usage(Cost(work.params, work.macs), work.blocks)

    def fraction_used(self, cut: Values, limits: Limits | None = None) -> float:
        """Return what `meter.fraction_used` does, without remembering the thousands of cuts that are tried."""
        limits = self.limits if limits is None else limits
        return limits.fraction_used(self._usage(cut, limits))

    def fitted(self, start: Values, harms: Harms, share: float = 1.0, limits: Limits | None = None) -> Architecture:
        """Shrink `start` until it is within this share of the limits, or can lose no more.

        Its resolution and its end stay. `limits` takes the place of the space's own.
        """
        limits = self.limits if limits is None else limits

        def cost(cut: Values) -> float:
            if not limits.is_micro:
                return self.fraction_used(cut, limits)
            # Early layers take the RAM and late ones the flash, so a step must count even if it helps the looser limit.
            return sum(
                max(limits.fraction_used({name: used}), share) for name, used in self._usage(cut, limits).items()
            )

        for cut in shrinking.shrink(self.trace(), start, self.inner_values, harms, cost):
            if self.fraction_used(cut, limits) <= share:
                break
        return self.canonical(cut)

    def resolution_for(self, share: float) -> int:
        """Return the resolution to shrink from, for a cut that is to take this share of the limits."""
        excess = self.fraction_used(self.whole, self.limits.but(params=None, flash=None)) / (share * _EXCESS)
        most = self.whole[RESOLUTION] / math.sqrt(max(excess, 1))
        return next(self.resolutions(most), None) or min(self.resolutions())

    def covering_architectures(self) -> list[Architecture]:
        return [self.whole]

    def baseline(self) -> Architecture:
        return self._baseline

    @functools.cached_property
    def _baseline(self) -> Architecture:
        harms = shrinking.guessed_harms(self.trace())
        tried = []
        for end in self.trace().heads:
            for resolution in self.resolutions(self.resolution_for(1)):
                tried.append(self.fitted(self.whole | {RESOLUTION: resolution, END: end}, harms))
                if self.meter.fraction_used(tried[-1]) <= 1:
                    return tried[-1]
        least = min(tried, key=self.meter.fraction_used)
        raise InputError(
            f"No cut of {self.pretrained.source} fits within {self.limits}. The least has {self.meter.needs(least)}. "
            "Raise the limit, or search the default space from scratch: leave out --model, and give --pretrained none."
        )
