"""How a supernet is trained, and how it is searched."""

from netcarve.methods.searchers import Searcher, find_best
from netcarve.methods.single_path import SinglePath

__all__ = ["Searcher", "SinglePath", "find_best"]
