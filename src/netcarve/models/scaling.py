"""Scales the default space to an input size and a limit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from netcarve.errors import InputError
from netcarve.models import elastic
from netcarve.models.predictor import Predictor
from netcarve.space import Architecture, Cost
from netcarve.units import format_count

WIDTHS = (4, 6, 8, 12, *range(16, 64, 8), *range(64, 192, 16), *range(192, 513, 32))
DEPTHS = (0, 1, 2, 3)
# The picture's side after the stem, and the least first width that makes keeping it so large worthwhile.
_WIDTH_FOR_SIDE = ((56, 48), (20, 24), (8, 8))


@dataclass(frozen=True)
class Limits:
    macs: int | None = None
    params: int | None = None
    latency_ms: float | None = None
    predictor: Predictor | None = None  # without one, the latency is not looked at

    def __bool__(self) -> bool:
        return bool(self.macs or self.params or self.latency_ms)

    def use(self, cost: Cost, latency_ms: float = 0.0) -> float:
        """The share of the tightest limit that a cost and a predicted latency take up."""
        aim = self.latency_ms * self.predictor.headroom if self.latency_ms and self.predictor else math.inf
        return max(cost.macs / (self.macs or math.inf), cost.params / (self.params or math.inf), latency_ms / aim)

    def but(self, **changes: Any) -> "Limits":
        return replace(self, **changes)

    def __str__(self) -> str:
        named = ((self.macs, "MACs"), (self.params, "parameters"))
        parts = [f"{format_count(amount)} {name}" for amount, name in named if amount]
        return " and ".join(parts + ([f"{self.latency_ms:g} ms"] if self.latency_ms else [])) or "none"

    def least(self, cost: Cost, latency_ms: float) -> str:
        """For a refusal: what the least network needs, in amounts that can be typed as limits."""
        params, macs = (format_count(amount, up=True) for amount in cost)
        needed = f", and needs about {1.05 * latency_ms / self.predictor.headroom:.3g} ms" if self.predictor else ""
        return f"{macs} MACs and {params} parameters{needed}"


@dataclass(frozen=True)
class Task:
    input_shape: tuple[int, int, int]
    classes: int

    def layout(self, architecture: Mapping[str, Any]) -> list[elastic.Layer]:
        return elastic.layout(architecture, self.input_shape, self.classes)

    def cost(self, architecture: Mapping[str, Any]) -> Cost:
        return elastic.total_cost(self.layout(architecture))

    def latency(self, architecture: Mapping[str, Any], limits: Limits) -> float:
        predictor = limits.predictor
        return predictor(elastic.blocks(architecture, self.input_shape, self.classes)) if predictor else 0.0

    def use(self, architecture: Mapping[str, Any], limits: Limits) -> float:
        return limits.use(self.cost(architecture), self.latency(architecture, limits))

    @property
    def side(self) -> float:
        return math.sqrt(self.input_shape[1] * self.input_shape[2])

    def reductions(self) -> list[int]:
        return [reduction for reduction in elastic.REDUCTIONS if reduction == 1 or self.side / reduction >= 6]

    def regular(self, reduction: int, width: float, growth: float, depth: int) -> Architecture:
        """Plain stages down to a side of about four, each `growth` times as wide as the one before."""
        count = max(2, 1 + math.floor(math.log2(max(self.side / reduction, 3) / 3)))
        values = {"stem.reduction": reduction, "stem.stride": elastic.strides(reduction)[0], "stem.width": _snap(width)}
        for index in range(count):
            stage = {"block": "plain", "width": _snap(width * growth**index), "depth": depth, "kernel": 3}
            if depth and index == count - 1:
                stage["depth"] = depth - 1 or 1
            stage |= {"pool": "before"} if index else {}
            values |= {f"stage{index + 1}.{key}": value for key, value in stage.items()}  # type: ignore[misc]
        return Architecture(values, head="direct")

    def smallest(self) -> list[Architecture]:
        """The least network of each stem. Which is least of all depends on what is counted."""
        return [self.regular(r, WIDTHS[0], 1, 0) | {"stem.stride": r} for r in self.reductions()]


def _snap(width: float) -> int:
    return min(WIDTHS, key=lambda allowed: abs(math.log(allowed / width)))


def require_reachable(task: Task, limits: Limits) -> None:
    least = min(task.smallest(), key=lambda net: task.use(net, limits))
    if task.use(least, limits) <= 1:
        return
    if limits.use(task.cost(least)) <= 1:
        raise InputError(
            f"No network fits within {limits}. On this data the least has "
            f"{limits.least(task.cost(least), task.latency(least, limits))}. Raise the limit, or lower --image-size."
        )
    low, high = task.cost(least), task.cost(task.regular(1, WIDTHS[-1], 1, DEPTHS[-1]))
    ranges = [
        f"{format_count(getattr(low, key), up=True)} to {format_count(getattr(high, key))} {name} (--max-{key})"
        for key, name in (("macs", "MACs"), ("params", "parameters"))
        if getattr(limits, key)
    ]
    raise InputError(
        f"No network fits within {limits}. For {'x'.join(map(str, task.input_shape))} inputs and {task.classes} "
        f"classes the reachable range is {' and '.join(ranges)}. Raise the limit, or lower --image-size."
    )


def reference(task: Task, limits: Limits) -> Architecture:
    """The centre of the space: a sound network that fills the limits, or the least there is."""

    def widest(reduction: int, growth: float, depth: int) -> Architecture | None:
        best = None
        for notch in range(8 * 8):
            candidate = task.regular(reduction, WIDTHS[0] * 2 ** (notch / 8 - 0.5), growth, depth)
            if (use := task.use(candidate, limits)) > 2:  # a wider network can be the quicker one, but not by much
                break
            best = candidate if use <= 1 else best
        return best

    def filled(reduction: int, depth: int) -> Architecture | None:
        """Widths that double cost parameters late in the network, so a limit on those flattens them."""
        found = [net for growth in (2, 1.5, 1.2, 1) if (net := widest(reduction, growth, depth))]
        most = max((task.cost(net).macs for net in found), default=0)
        return next((net for net in found if task.cost(net).macs >= 0.5 * most), None)

    for reduction in task.reductions():
        last = reduction == task.reductions()[-1]
        needed = 0 if last else next((w for side, w in _WIDTH_FOR_SIDE if task.side / reduction > side), 8)
        for depth in (2, 1, 0) if last else (2, 1) if needed <= 8 else (2,):
            net = filled(reduction, depth)
            if net and net["stem.width"] >= max(needed, 8 if depth else 0):
                return _topped_up(net, task, limits)
    return min(task.smallest(), key=lambda net: task.use(net, limits))


def _topped_up(net: Architecture, task: Task, limits: Limits) -> Architecture:
    """Widths come in steps, so use what they leave: one more step for each stage that it fits."""
    for label in ["stem.width", *(f"{name}.width" for name in elastic.stages(net))][::-1]:
        wider = net | {label: next((width for width in WIDTHS if width > net[label]), net[label])}
        if task.use(wider, limits) <= 1:
            net = wider
    return net


def options_around(centre: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
    """The space: every block, depth and stem, at widths from about half to 1.5 times the centre's."""
    options: dict[str, Sequence[Any]] = {}
    for label, value in centre.items():
        options[label] = {
            "reduction": (value,),
            "stride": elastic.strides(centre["stem.reduction"]),
            "width": tuple(w for w in WIDTHS if label.endswith("width") and value / 2 <= w <= 1.5 * value),
            "block": elastic.BLOCKS,
            "depth": DEPTHS,
            "kernel": (3, 5),
            "pool": elastic.POOLS,
            "head": elastic.HEADS,
        }[label.rpartition(".")[2]]
    return options
