"""The search loop, and the record of what it has scored."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from netcarve.engine.processes import team
from netcarve.errors import InputError
from netcarve.space import Architecture

Scores = Mapping[Architecture, float]
_INCOMPLETE_PENALTY = 2  # puts an incomplete score below every complete one, where values run from 0 to 1


class Score(NamedTuple):
    """What was measured of one candidate.

    Attributes:
        value: What the search ranks by. Higher is better, and NaN is worst.
        accuracy: The candidate's accuracy, if that was measured. It is shown, and ranks nothing.
        loss: Its loss, likewise.
        complete: False if scoring stopped early because the candidate lagged. Such a candidate cannot win.
        details: Tensors and plain values that the method needs later. They are saved with the score.
    """

    value: float
    accuracy: float | None = None
    loss: float | None = None
    complete: bool = True
    details: Any = None


ScoreFunction = Callable[[Architecture], Score | float]


def ranked(scores: Scores) -> list[Architecture]:
    """Return the architectures of `scores` from the highest to the lowest. Ties keep their order, and NaN is last."""
    return sorted(scores, key=lambda candidate: math.inf if math.isnan(scores[candidate]) else -scores[candidate])


def as_score(result: Score | float) -> Score:
    """Return a score of plain floats, since a checkpoint and an event cannot hold NumPy's."""
    score = result if isinstance(result, Score) else Score(result)
    try:
        accuracy, loss = (None if number is None else float(number) for number in (score.accuracy, score.loss))
        return score._replace(value=float(score.value), accuracy=accuracy, loss=loss)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"A score must be one number, or a Score of numbers, not {result!r:.80}.") from error


class Scoreboard:
    """Scores the candidates that are proposed to it, and keeps their scores in the order of scoring.

    Args:
        prior: What a formula says of a candidate. It is added to the candidate's measured value.
        parallel: Whether the run's processes share the scoring. If so, all of them must make the same calls.

    Attributes:
        scores: Each scored candidate's `Score`.
        pending: Candidates that have been proposed and not yet scored.
    """

    def __init__(self, prior: Callable[[Architecture], float] = lambda _: 0.0, parallel: bool = False) -> None:
        self.scores: dict[Architecture, Score] = {}
        self.pending: list[Architecture] = []
        self._prior = prior
        self._parallel = parallel
        self._values: dict[Architecture, float] = {}

    def __len__(self) -> int:
        return len(self.scores)

    def __contains__(self, candidate: object) -> bool:
        return candidate in self.scores

    def combined_score(self, candidate: Architecture, score: Score) -> float:
        """Return the candidate's prior plus the value of `score`."""
        return self._prior(candidate) + score.value

    def values(self) -> dict[Architecture, float]:
        """Return each candidate's combined score, as a searcher takes them."""
        return dict(self._values)

    def ranking(self) -> list[Architecture]:
        """Return the candidates that were scored completely, best first."""
        return [candidate for candidate in ranked(self._values) if self.scores[candidate].complete]

    def add(self, candidate: Architecture, result: Score | float) -> None:
        """Record `result` as the score of `candidate`. One that was scored before keeps its place in the order."""
        score = as_score(result)
        self.scores[candidate] = score
        self._values[candidate] = self.combined_score(candidate, score)
        if not score.complete:
            self._values[candidate] -= _INCOMPLETE_PENALTY

    def run(
        self,
        propose: Callable[[Scores], Iterable[Architecture]],
        score: ScoreFunction,
        most: int | None = None,
        stop: Callable[[], bool] = lambda: False,
        after_round: Callable[[list[Architecture]], None] = lambda _: None,
    ) -> None:
        """Score candidates in rounds, one for each process, until no more are proposed or a limit is reached.

        Args:
            propose: Given the scores so far, returns the next candidates. It is asked when none is pending.
            score: Measures one candidate.
            most: The number of scores at which to stop.
            stop: Is asked before each round whether to stop.
            after_round: Receives the candidates that a round has scored. The board can be saved at that point.
        """
        while (most is None or len(self) < most) and not stop():
            self.pending = self.pending or list(propose(self.values()))
            if most is not None:
                del self.pending[most - len(self) :]
            if not self.pending:
                return
            after_round(self._score_round(self.pending, score))

    def score_all(self, candidates: Iterable[Architecture], score: ScoreFunction) -> None:
        """Measure each of `candidates` with `score` now, also those that have a score already."""
        waiting = list(candidates)
        while waiting:
            self._score_round(waiting, score)

    def _score_round(self, waiting: list[Architecture], score: ScoreFunction) -> list[Architecture]:
        """Take one candidate for each process out of `waiting`, score those and return them."""
        count = min(len(waiting), team().size) if self._parallel else 1
        # Each process works down its own part of the list, since neighbours may share their first layers.
        candidates = [waiting[len(waiting) * index // count] for index in range(count)]
        results = _map_over_processes(score, candidates) if self._parallel else [score(candidates[0])]
        for candidate, result in zip(candidates, results):
            self.add(candidate, result)
            waiting.remove(candidate)
        return candidates

    def state_dict(self) -> dict[str, Any]:
        scores = [{"candidate": dict(candidate), **score._asdict()} for candidate, score in self.scores.items()]
        return {"scores": scores, "pending": [dict(candidate) for candidate in self.pending]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for entry in saved["scores"]:
            self.add(Architecture(entry["candidate"]), Score(*(entry[name] for name in Score._fields)))
        self.pending = [Architecture(candidate) for candidate in saved["pending"]]


def _map_over_processes(score: ScoreFunction, candidates: Sequence[Architecture]) -> list[Any]:
    """Let each process score one of the candidates, and give every result to all."""
    processes = team()
    own = processes.own(lambda: score(candidates[processes.rank]) if processes.rank < len(candidates) else None)
    return processes.gather(own)
