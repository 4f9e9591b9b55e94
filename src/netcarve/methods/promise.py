"""What can be said of a candidate before any training: how fast it will train, and how sound its shape is.

These are formulas, not timings, so that a run with `--epochs` never depends on the clock.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Any

from netcarve.engine.runtime import Runtime
from netcarve.kernels.convolution import winograd_pays
from netcarve.limits import Limits
from netcarve.models import elastic
from netcarve.models.elastic import Layer, scaling, shrunk, stages
from netcarve.models.space import Shapes

_LANES = {"avx512": 16, "avx2": 8, "portable": 4}
_LAYERS_PER_STAGE, _AMPLE_STEM = 2.5, 24
_LEAST_SHARE = 50  # a resolution counts as having one part in this many of the MACs more, so that none has zero


def step_seconds(layers: Sequence[Layer], batch_size: int, runtime: Runtime) -> float:
    """The rough time of a training step. Ratios between candidates are what it is good for."""
    batch_size = runtime.share(batch_size)
    macs, weights = sum(layer.macs for layer in layers), sum(layer.weights for layer in layers)
    activations = sum(layer.outputs * layer.height * layer.width for layer in layers)
    if runtime.device != "cpu":  # launches, arithmetic, memory traffic
        return 5e-4 * len(layers) + batch_size * (2e-13 * macs + 5e-11 * activations)
    if runtime.kernels in _LANES and runtime.precision == "fp32":
        lanes = _LANES[runtime.kernels]
        each = sum(_native_seconds(layer, lanes) for layer in layers) * (16 / lanes) ** 0.6
    else:
        each = macs * (6e-11 if runtime.precision == "fp32" else 2e-11) + activations * 1.2e-8
    return 8.7e-4 * len(layers) + (batch_size * each + 3.7e-8 * weights) / runtime.threads**0.85


def _native_seconds(layer: Layer, lanes: int) -> float:
    """One picture, forward and backward, on one AVX-512 core. Fitted to timings of 180 networks."""
    inputs, outputs = (count + -count % lanes for count in (layer.inputs, layer.outputs))
    pixels = layer.height * layer.width
    if layer.kind == "dense" and winograd_pays(layer.height, layer.width, layer.inputs, layer.outputs):
        points = 36 * math.ceil(layer.height / 4) * math.ceil(layer.width / 4)
        return points * (5.4e-11 * layer.inputs * outputs + 1.4e-9 * (inputs + outputs))
    per_mac = {"stem": 7.7e-11, "depthwise": 1.5e-10}.get(layer.kind, 6.4e-11)
    per_output = 6.4e-10 if layer.kind == "stem" else 4.6e-9
    return pixels * outputs * (per_mac * layer.inputs * layer.kernel**2 + per_output)


def capacity(architecture: Mapping[str, Any], layers: Sequence[Layer]) -> float:
    """Minus the logarithm of the error to expect after equal steps, up to a constant.

    More arithmetic helps, and helps most when no layer and no resolution is starved of it. What a narrow stem
    loses, no later layer gets back.
    """
    macs, names = sum(layer.macs for layer in layers), stages(architecture)
    by_layer = [layer.macs for layer in layers if layer.kind not in ("depthwise", "linear")]
    sizes = [shrunk((layers[1].height, layers[1].width), 2**index) for index in range(len(names))]
    by_size = [macs / _LEAST_SHARE + sum(x.macs for x in layers[1:-1] if (x.height, x.width) == size) for size in sizes]
    depth = sum(layer.kind in ("stem", "dense", "depthwise") for layer in layers)
    blocks = [architecture[f"{name}.block"] for name in names for _ in range(architecture[f"{name}.depth"])]
    return (
        0.14 * math.log(macs)
        + 0.06 * math.log(sum(layer.weights for layer in layers))
        + 0.15 * math.log(min(architecture["stem.width"], _AMPLE_STEM))
        + 0.25 * _evenness(by_layer)
        + 0.15 * _evenness(by_size)
        - 0.2 * abs(math.log(depth / (_LAYERS_PER_STAGE * len(names))))
        - 0.03 * blocks.count("plain") / max(len(blocks), 1)
        - 0.03 * (architecture["stem.stride"] == architecture["stem.reduction"])  # no pool in the stem
    )


def _evenness(amounts: Sequence[float]) -> float:
    """Zero when all are equal, and lower the more they differ."""
    return math.log(geometric_mean(amounts) / fmean(amounts))


@dataclass(frozen=True)
class Promise:
    """Minus the logarithm of a candidate's expected error, up to a constant; minus infinity over the limit."""

    task: Shapes
    limits: Limits
    runtime: Runtime
    batch_size: int
    epochs: float | None  # that a time budget is expected to allow

    def __call__(self, architecture: Mapping[str, Any]) -> float:
        return (
            -math.inf
            if scaling.fraction_used(self.task, self.limits, architecture) > 1
            else self.regardless(architecture)
        )

    def regardless(self, architecture: Mapping[str, Any]) -> float:
        """Of the limit."""
        layers = elastic.layout(architecture, *self.task)
        # Error falls as a power of the steps taken: steeply in a short run, hardly in a long one. Under
        # --epochs speed buys no steps, but nobody wants to wait twice as long for a trifle.
        power = 0.08 if self.epochs is None else 0.3 / (1 + self.epochs / 25)
        return capacity(architecture, layers) - power * math.log(step_seconds(layers, self.batch_size, self.runtime))
