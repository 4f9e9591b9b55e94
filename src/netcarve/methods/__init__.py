"""Search methods: how candidates are compared, and how the winner is trained."""

from netcarve.methods.base import Method
from netcarve.methods.oneshot.single_path import SinglePath
from netcarve.methods.scoreboard import Score, Scoreboard
from netcarve.methods.searchers import Searcher, find_best

__all__ = ["Method", "Score", "Scoreboard", "Searcher", "SinglePath", "find_best"]
