"""A model in LiteRT's 8-bit integers: the grid of each tensor, and a module that computes as the file will."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.errors import InputError
from netcarve.export.litert import simulation
from netcarve.export.litert.operations import POOLS, WITH_WEIGHTS, Model, Operation, Value, grouped

_PICTURES_PER_RANGE = 4  # a tensor's range is the mean of those of such groups, so that outliers count little
_SCORE_MARGIN = 1.1  # a clipped score could tie with another, so theirs is wider than any that was seen
_LARGEST_WEIGHT = 127
_LARGEST_BIAS = 2**29  # which leaves room in 32 bits for the sum of the products
_LEAST_SCALE = 1e-8
_FLOATS_ONLY = ("DIV", "EXP", "SQRT", "RSQRT", "GELU", "SUM", "BATCH_MATMUL")
# LiteRT wants one grid for the inputs and the output of these.
_KEEPS_GRID = {*POOLS, "REDUCE_MAX", "RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "PAD", "CONCATENATION"}
_KEEPS_GRID |= {"RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"}


class Grid(NamedTuple):
    """An integer `q` from -128 to 127 stands for `scale * (q - zero_point)`."""

    scale: float
    zero_point: int

    @staticmethod
    def covering(low: float, high: float) -> "Grid":
        low, high = min(low, 0), max(high, 0)
        scale = max((high - low) / 255, _LEAST_SCALE)
        return Grid(scale, round(-128 - low / scale))

    def rounded(self, x: Tensor) -> Tensor:
        """Return the nearest values on the grid. Gradients pass the rounding as if it were not there."""
        y = F.hardtanh(x, self.scale * (-128 - self.zero_point), self.scale * (127 - self.zero_point))
        with torch.no_grad():
            y.div_(self.scale).round_().mul_(self.scale)
        return y

    def integers(self, x: Tensor) -> Tensor:
        return ((x / self.scale).round() + self.zero_point).clamp(-128, 127).to(torch.int8)


PIXELS = Grid(1 / 255, -128)  # so the input is each pixel's byte, less 128
_FIXED_GRIDS = {"LOGISTIC": Grid(1 / 256, -128), "SOFTMAX": Grid(1 / 256, -128), "TANH": Grid(1 / 128, 0)}


class QuantisedModel(nn.Module):
    """Rounds as a model's int8 file does, and can be trained.

    A value that one of the two rounds the other way spreads through the later layers, so scores differ by a few steps.

    A weight is held in steps of its grid, and a bias in steps of its layer's output. So one learning rate suits all.

    Args:
        model: A folded one.
        batches: Pictures to find the tensors' ranges on.

    Attributes:
        grids: Of every tensor but the weights and the biases.
    """

    def __init__(self, model: Model, batches: Sequence[Tensor]) -> None:
        super().__init__()
        for operation in model.operations:
            if operation.kind in _FLOATS_ONLY:
                raise InputError(
                    f"An int8 file cannot have the operation {operation.kind}, which {operation.layer} uses. Replace "
                    "that layer, or deploy the network in floats."
                )
        self.model = model
        self.grids = _grids(model, _ranges(model, batches))
        self.steps = nn.ParameterList()
        self._units: dict[Value, tuple[int, Tensor]] = {}  # the place in `steps`, and the size of one step
        self._weights: set[Value] = set()
        for operation in model.operations:
            if operation.kind in WITH_WEIGHTS:
                _, weight, bias = operation.inputs
                self._weights.add(weight)
                self._hold(weight, self._weight_scales(operation))
                self._hold(bias, torch.tensor(self.grids[operation.output].scale))

    def _hold(self, value: Value, unit: Tensor) -> None:
        assert value.constant is not None
        self._units[value] = len(self.steps), unit
        self.steps.append(nn.Parameter(value.constant / unit))

    def _weight_scales(self, operation: Operation) -> Tensor:
        """Each filter has its own. A linear layer has one, since older runtimes for microcontrollers know no other."""
        x, weight, bias = operation.inputs
        assert weight.constant is not None and bias.constant is not None
        scales = weight.constant.abs().flatten(1).amax(1) / _LARGEST_WEIGHT
        scales = torch.maximum(scales, bias.constant.abs() / (self.grids[x].scale * _LARGEST_BIAS))
        scales = scales.clamp(min=_LEAST_SCALE)
        return scales.max() if operation.kind == "FULLY_CONNECTED" else scales.view(-1, 1, 1, 1)

    def _constant(self, value: Value) -> Tensor:
        if value not in self._units:
            assert value.constant is not None
            return self.grids[value].rounded(value.constant)
        place, unit = self._units[value]
        steps = self.steps[place]
        if value in self._weights:
            steps = steps + (steps.round().clamp(-_LARGEST_WEIGHT, _LARGEST_WEIGHT) - steps).detach()
        return steps * unit

    def forward(self, pictures: Tensor) -> Tensor:
        return simulation.run(self.model, pictures, self._constant, lambda step, y: self.grids[step.output].rounded(y))

    @torch.no_grad()
    def stored_weights(self, operation: Operation) -> list[tuple[Tensor, Tensor]]:
        """Return the integers and the scales of a layer's weights, and those of its bias."""
        x, weight, bias = operation.inputs
        _, scales = self._units[weight]
        bias_scales = scales.flatten() * self.grids[x].scale
        return [
            ((self._constant(weight) / scales).round().to(torch.int8), scales.flatten()),
            ((self._constant(bias) / bias_scales).round().clamp(-(2**30), 2**30).to(torch.int32), bias_scales),
        ]


@torch.no_grad()
def _ranges(model: Model, batches: Sequence[Tensor]) -> dict[Value, tuple[float, float]]:
    extremes: dict[Value, list[Tensor]] = defaultdict(list)

    def observe(operation: Operation, y: Tensor) -> Tensor:
        extremes[operation.output] += [torch.stack(torch.aminmax(group)) for group in y.split(_PICTURES_PER_RANGE)]
        return y

    for batch in batches:
        simulation.run(model, batch, after=observe)
    ranges = {value: torch.stack(found).mean(0).tolist() for value, found in extremes.items()}
    ranges[model.output] = (_SCORE_MARGIN * torch.stack(torch.aminmax(torch.stack(extremes[model.output])))).tolist()
    for operation in model.operations:
        if operation.kind == "PAD":  # a pool's pad is the lowest float, which is to become the lowest integer
            ranges[operation.output] = ranges.get(operation.inputs[0], [0, 1])
        for value in operation.inputs if operation.kind not in WITH_WEIGHTS else ():
            if value.constant is not None:
                ranges[value] = [float(value.constant.min()), float(value.constant.max())]
    if not all(math.isfinite(end) for ends in ranges.values() for end in ends):
        raise InputError("The network's values are not finite, so it cannot be quantised. Train it again.")
    return {value: (low, high) for value, (low, high) in ranges.items()}


def _grids(model: Model, ranges: dict[Value, tuple[float, float]]) -> dict[Value, Grid]:
    fixed = {step.output: _FIXED_GRIDS[step.kind] for step in model.operations if step.kind in _FIXED_GRIDS}
    fixed[model.input] = PIXELS
    groups = grouped((model.input, *ranges), (step for step in model.operations if step.kind in _KEEPS_GRID))

    def grid_of(group: list[Value]) -> Grid:
        if given := [fixed[value] for value in group if value in fixed]:
            return given[0]
        return Grid.covering(min(ranges[value][0] for value in group), max(ranges[value][1] for value in group))

    return {value: grid_of(group) for value, group in groups.items()}
