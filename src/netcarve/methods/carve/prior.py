"""What can be said of a candidate before any training: how fast it will train, and how sound its shape is.

These are formulas, not timings, so that a run with --epochs never depends on the clock. They are part of a stored
search's scores, so other constants would need a migration. On 120 networks, the speeds on a Zen 5 were 2.6 times
the formula's, with a spread of 13%.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from netcarve.engine.runtime import Runtime
from netcarve.kernels.operations import winograd_pays
from netcarve.models.elastic import Layer, shrunk, stages
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.space import Values

_LANES = {"avx512": 16, "avx2": 8, "portable": 4}
_LAYERS_PER_STAGE = 2.5  # the best depth
_AMPLE_STEM = 24  # channels, beyond which a wider stem gains nothing
_LEAST_SHARE = 50  # each resolution counts as having one part in this many of the MACs more, so that none has zero


def step_seconds(layers: Sequence[Layer], batch_size: int, runtime: Runtime) -> float:
    """Estimate the time of a training step. The estimate is rough, and good for ratios between candidates."""
    batch_size = runtime.share(batch_size)
    macs = sum(layer.macs for layer in layers)
    weights = sum(layer.weights for layer in layers)
    activations = sum(layer.outputs * layer.height * layer.width for layer in layers)
    if runtime.device != "cpu":  # kernel launches, arithmetic and memory traffic
        return 5e-4 * len(layers) + batch_size * (2e-13 * macs + 5e-11 * activations)
    if runtime.kernels in _LANES:
        lanes = _LANES[runtime.kernels]
        per_picture = sum(_native_seconds(layer, lanes) for layer in layers) * (16 / lanes) ** 0.6
    else:
        per_mac = 6e-11 if runtime.precision == "fp32" else 2e-11
        per_picture = macs * per_mac + activations * 1.2e-8
    return 8.7e-4 * len(layers) + (batch_size * per_picture + 3.7e-8 * weights) / runtime.threads**0.85


def _native_seconds(layer: Layer, lanes: int) -> float:
    """Estimate one picture's forward and backward pass on one AVX-512 core. Fitted to timings of 180 networks."""
    padded_inputs = lanes * math.ceil(layer.inputs / lanes)
    padded_outputs = lanes * math.ceil(layer.outputs / lanes)
    if layer.kind == "dense" and winograd_pays(layer.height, layer.width, layer.inputs, layer.outputs):
        points = 36 * math.ceil(layer.height / 4) * math.ceil(layer.width / 4)
        return points * (5.4e-11 * layer.inputs * padded_outputs + 1.4e-9 * (padded_inputs + padded_outputs))
    per_mac = {"stem": 7.7e-11, "depthwise": 1.5e-10}.get(layer.kind, 6.4e-11)
    per_output = 6.4e-10 if layer.kind == "stem" else 4.6e-9
    return layer.height * layer.width * padded_outputs * (per_mac * layer.inputs * layer.kernel**2 + per_output)


def capacity(architecture: Values, layers: Sequence[Layer]) -> float:
    """Estimate minus the logarithm of the error after a fixed number of steps, up to a constant.

    More arithmetic helps, and helps most when no layer and no resolution is starved of it. What a narrow stem
    loses, no later layer gets back.
    """
    macs = sum(layer.macs for layer in layers)
    names = stages(architecture)
    macs_by_layer = [layer.macs for layer in layers if layer.kind not in ("depthwise", "linear")]
    macs_by_resolution = []
    for index in range(len(names)):
        size = shrunk((layers[1].height, layers[1].width), 2**index)
        at_this_size = sum(layer.macs for layer in layers[1:-1] if (layer.height, layer.width) == size)
        macs_by_resolution.append(macs / _LEAST_SHARE + at_this_size)
    depth = sum(layer.kind in ("stem", "dense", "depthwise") for layer in layers)
    blocks = [architecture[f"{name}.block"] for name in names for _ in range(architecture[f"{name}.depth"])]
    stem_has_pool = architecture["stem.stride"] < architecture["stem.reduction"]
    return (
        0.14 * math.log(macs)
        + 0.06 * math.log(sum(layer.weights for layer in layers))
        + 0.15 * math.log(min(architecture["stem.width"], _AMPLE_STEM))
        + 0.25 * _evenness(macs_by_layer)
        + 0.15 * _evenness(macs_by_resolution)
        - 0.2 * abs(math.log(depth / (_LAYERS_PER_STAGE * len(names))))
        - 0.03 * blocks.count("plain") / max(len(blocks), 1)
        - (0.0 if stem_has_pool else 0.03)
    )


def _evenness(amounts: Sequence[float]) -> float:
    """Return zero if all amounts are equal, and less the more they differ."""
    return math.log(geometric_mean(amounts) / fmean(amounts))


@dataclass(frozen=True)
class PriorScore:
    """Estimates minus the logarithm of a candidate's final error, up to a constant, from its capacity and speed."""

    space: ElasticSpace
    runtime: Runtime
    batch_size: int
    epochs: float | None  # that a time budget is expected to allow; None under --epochs

    def __call__(self, architecture: Values) -> float:
        """Return the estimate, or minus infinity for an architecture over the limits."""
        if self.space.meter.fraction_used(architecture) > 1:
            return -math.inf
        return self.ignoring_limits(architecture)

    def ignoring_limits(self, architecture: Values) -> float:
        layers = self.space.layout(architecture)
        # Error falls as a power of the steps taken: steeply in a short run, hardly in a long one. Under
        # --epochs speed buys no steps, but nobody wants to wait twice as long for a trifle.
        power = 0.08 if self.epochs is None else 0.3 / (1 + self.epochs / 25)
        return capacity(architecture, layers) - power * math.log(step_seconds(layers, self.batch_size, self.runtime))
