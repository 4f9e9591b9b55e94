"""The limits of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from netcarve.limits.predictor import Predictor
from netcarve.space import Cost
from netcarve.units import format_count


@dataclass(frozen=True)
class Limits:
    """The most that a network may use of each resource. None means no limit, and `Limits()` is false.

    Args:
        macs: Multiply-accumulates for one picture.
        params: Parameters.
        latency_ms: Milliseconds for one picture.
        predictor: Predicts the latency. Without one, the limit on latency is not applied.
    """

    macs: int | None = None
    params: int | None = None
    latency_ms: float | None = None
    predictor: Predictor | None = None

    def __bool__(self) -> bool:
        return bool(self.macs or self.params or self.latency_ms)

    def __str__(self) -> str:
        counts = ((self.macs, "MACs"), (self.params, "parameters"))
        parts = [f"{format_count(count)} {unit}" for count, unit in counts if count]
        if self.latency_ms:
            parts.append(f"{self.latency_ms:g} ms")
        return " and ".join(parts) or "none"

    def but(self, **changes: Any) -> "Limits":
        """Return a copy with some fields changed."""
        return replace(self, **changes)

    def fraction_used(self, usage: Mapping[str, float]) -> float:
        """Return the share of the tightest limit that a network takes up. It fits if that is at most 1.

        Args:
            usage: Its amounts of any of `macs`, `params` and `latency_ms`, the last as predicted.
        """
        maxima = {
            "macs": self.macs,
            "params": self.params,
            "latency_ms": self.latency_ms * self.predictor.headroom if self.latency_ms and self.predictor else None,
        }
        return max((usage[name] / most for name, most in maxima.items() if most and name in usage), default=0.0)

    def describe_need(self, cost: Cost, latency_ms: float) -> str:
        """Say, for a refusal, what a network needs, in amounts that can be typed as limits."""
        text = f"{format_count(cost.macs, up=True)} MACs and {format_count(cost.params, up=True)} parameters"
        if self.predictor:
            text += f", and needs about {1.05 * latency_ms / self.predictor.headroom:.3g} ms"
        return text
