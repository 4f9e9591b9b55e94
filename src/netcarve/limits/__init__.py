"""What a network may cost, and whether it fits."""

from netcarve.limits.base import Limits
from netcarve.limits.footprint import Footprint
from netcarve.limits.meter import Meter
from netcarve.limits.predictor import Predictor

__all__ = ["Footprint", "Limits", "Meter", "Predictor"]
