"""Remembers what a selection has measured, so that an interrupted one can be replayed to where it stopped."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from netcarve.engine import processes
from netcarve.methods.auto.candidate import Candidate
from netcarve.methods.scoreboard import Score, Scoreboard
from netcarve.training.context import Supervisor

T = TypeVar("T")


class Memo:
    """Every result that took time or depends on a timing, under a name. The rest of a selection follows from these.

    Attributes:
        results: Tensors and plain values, which a checkpoint holds.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.results: dict[str, Any] = {}

    def cached(self, name: str, work: Callable[[], T]) -> T:
        """Return the result of this name. If there is none yet, the first process does `work` for all."""
        if name not in self.results:
            self.results[name] = processes.team().first(work)
            self.supervisor.pause()
        return self.results[name]

    def score(
        self,
        board: Scoreboard,
        candidates: Sequence[Candidate],
        name: Callable[[Candidate], str],
        score: Callable[[Candidate], Score],
        by: str,
    ) -> None:
        """Put the candidates' scores on a board. The processes share out the missing ones, which are reported."""
        missing = [candidate for candidate in candidates if name(candidate) not in self.results]
        size = processes.team().size
        for start in range(0, len(missing), size):
            batch = missing[start : start + size]
            board.score_all([candidate.key for candidate in batch], lambda key: score(Candidate(**key)))
            for candidate in batch:
                result = board.scores[candidate.key]
                self.results[name(candidate)] = tuple(result)
                self.supervisor.emit("tried", by=by, **candidate.key, accuracy=result.accuracy)
            self.supervisor.pause()
        for candidate in candidates:
            board.add(candidate.key, Score(*self.results[name(candidate)]))
