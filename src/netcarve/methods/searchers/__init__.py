"""Searchers propose architectures, and see nothing but their scores."""

from netcarve.methods.scoreboard import Scores, ranked
from netcarve.methods.searchers.aging import Aging
from netcarve.methods.searchers.base import Searcher, crossed, mutated
from netcarve.methods.searchers.catalogue import DEFAULT_SEARCHER, SEARCHERS
from netcarve.methods.searchers.evolution import Evolution
from netcarve.methods.searchers.generations import Generations
from netcarve.methods.searchers.guided import Guided
from netcarve.methods.searchers.nsga2 import Nsga2
from netcarve.methods.searchers.running import find_best

__all__ = [
    "DEFAULT_SEARCHER",
    "SEARCHERS",
    "Aging",
    "Evolution",
    "Generations",
    "Guided",
    "Nsga2",
    "Scores",
    "Searcher",
    "crossed",
    "find_best",
    "mutated",
    "ranked",
]
