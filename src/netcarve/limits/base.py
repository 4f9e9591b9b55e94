"""The limits of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from netcarve.limits import footprint
from netcarve.limits.footprint import Footprint
from netcarve.limits.predictor import Predictor
from netcarve.space import Cost
from netcarve.space.blocks import Block
from netcarve.units import format_count

_MARGIN = 1.01  # on a predicted footprint, so that few winners measure too large


@dataclass(frozen=True)
class Limits:
    """The most that a network may use of each resource. None means no limit, and `Limits()` is false.

    Args:
        macs: Multiply-accumulates for one picture.
        params: Parameters.
        latency_ms: Milliseconds for one picture.
        predictor: Predicts the latency. Without one, the limit on latency is not applied.
        ram: Bytes of tensor arena, in LiteRT for Microcontrollers.
        flash: Bytes of the int8 file.
        footprint_scales: Factors on the predicted RAM and flash, which measurements have called for.
    """

    macs: int | None = None
    params: int | None = None
    latency_ms: float | None = None
    predictor: Predictor | None = None
    ram: int | None = None
    flash: int | None = None
    footprint_scales: tuple[float, float] = (_MARGIN, _MARGIN)

    @property
    def is_micro(self) -> bool:
        """Whether the networks are for a microcontroller."""
        return bool(self.ram or self.flash)

    def __bool__(self) -> bool:
        return bool(self.macs or self.params or self.latency_ms or self.is_micro)

    def __str__(self) -> str:
        counts = ((self.macs, "MACs"), (self.params, "parameters"))
        parts = [f"{format_count(count)} {unit}" for count, unit in counts if count]
        if self.latency_ms:
            parts.append(f"{self.latency_ms:g} ms")
        parts += [
            f"{format_count(size)}B of {what}" for size, what in ((self.ram, "RAM"), (self.flash, "flash")) if size
        ]
        return " and ".join(parts) or "none"

    def but(self, **changes: Any) -> "Limits":
        """Return a copy with some fields changed."""
        return replace(self, **changes)

    def predicted_footprint(self, blocks: Sequence[Block]) -> Footprint:
        return Footprint(*(size * scale for size, scale in zip(footprint.predict(blocks), self.footprint_scales)))

    def usage(self, cost: Cost, blocks: list[Block]) -> dict[str, float]:
        """Return a network's amounts for `fraction_used`, as far as they are limited."""
        amounts = {**cost._asdict(), "latency_ms": self.predictor(blocks) if self.predictor else 0.0}
        return amounts | (self.predicted_footprint(blocks)._asdict() if self.is_micro else {})

    def corrected(self, blocks: Sequence[Block], measured: Footprint) -> "Limits":
        """Return a copy that predicts no less for these blocks than was measured."""
        ratios = (real / predicted for real, predicted in zip(measured, footprint.predict(blocks)))
        ram, flash = (round(max(old, _MARGIN * ratio), 4) for old, ratio in zip(self.footprint_scales, ratios))
        return self.but(footprint_scales=(ram, flash))

    def fraction_used(self, usage: Mapping[str, float]) -> float:
        """Return the share of the tightest limit that a network takes up. It fits if that is at most 1.

        Args:
            usage: Its amounts of any of `macs`, `params`, `ram`, `flash` and `latency_ms`, the last as predicted.
        """
        maxima = {
            "macs": self.macs,
            "params": self.params,
            "ram": self.ram,
            "flash": self.flash,
            "latency_ms": self.latency_ms * self.predictor.headroom if self.latency_ms and self.predictor else None,
        }
        return max((usage[name] / most for name, most in maxima.items() if most and name in usage), default=0.0)

    def describe_need(self, usage: Mapping[str, float]) -> str:
        """Say, for a refusal, what a network needs, in amounts that can be typed as limits."""
        macs, params = (format_count(usage[name], up=True) for name in ("macs", "params"))
        text = f"{macs} MACs and {params} parameters"
        if self.predictor:
            text += f", and needs about {1.05 * usage['latency_ms'] / self.predictor.headroom:.3g} ms"
        if "ram" in usage:
            text += f", and needs about {Footprint(usage['ram'], usage['flash'])}"
        return text
