"""How a supernet is trained, and how it is searched."""

from netcarve.methods.evolution import find_best

__all__ = ["find_best"]
