"""Writes a trained network as a folder that runs without netcarve, and reads it back."""

from netcarve.export.targets.base import Calibration, Target

__all__ = ["Calibration", "Target"]
