"""How a supernet is trained, and how it is searched."""

from netcarve.methods.oneshot.single_path import SinglePath
from netcarve.methods.searchers import Searcher, find_best

__all__ = ["Searcher", "SinglePath", "find_best"]
