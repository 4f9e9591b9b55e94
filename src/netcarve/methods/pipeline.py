"""The course of every run: a method's search, a measurement of its winner, and the winner's training."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from netcarve.engine import host
from netcarve.errors import InputError
from netcarve.methods.base import Method
from netcarve.methods.footprint_limit import within_footprint
from netcarve.methods.latency_limit import first_within_latency
from netcarve.space import Architecture
from netcarve.training.context import Context
from netcarve.training.final import Finisher


class Pipeline:
    """Takes a method from its search to a trained network. Its state is what a checkpoint holds.

    Attributes:
        method: None once the search is over, so that its supernet is freed.
        winner: The architecture that the search picked.
        findings: What the method adds to result.json.
        final: The winner's training. A run whose search has the whole budget has none.
    """

    def __init__(self, method: Method, context: Context) -> None:
        self.method: Method | None = method
        self.context = context
        self.space = method.space
        self.winner = Architecture()
        self.findings: dict[str, Any] = {}
        self.final: Finisher | None = None
        self._final_phase = "finish" if method.keeps_weights else "train"
        self._final_start = 0.0  # as a fraction of the budget
        self._search_steps = 0  # those that the final trainer does not count as its own

    @property
    def phase(self) -> str:
        return self.method.phase if self.method else self._final_phase

    @property
    def step(self) -> int:
        if self.method:
            return self.method.step
        return self._search_steps + (self.final.trainer.step if self.final else 0)

    def run(self) -> nn.Module | None:
        """Return the winner's trained network, or None if the run stops at its pick."""
        if self.method:
            has_worked = self.method.has_choice or self.method.keeps_weights
            self._search(self.method)
            self._drop_method()
            if has_worked:
                self.context.supervisor.save()
        if self.final is None:
            return None
        self.context.supervisor.emit("phase", phase=self.phase)
        return self.final.run()

    def _search(self, method: Method) -> None:
        ranking = method.search()
        if method.has_choice:
            _check_ranking(ranking, method)
            self.winner = first_within_latency(
                self.context, self.space, within_footprint(self.context, self.space, ranking)
            )
        else:
            self.winner = ranking[0]
        weights = method.initial_weights(self.winner)
        self.findings = method.findings(self.winner)
        self._announce_winner(method)

        clock = self.context.clock
        self._final_start = min(clock.fraction() if clock.timed else method.search_share, 0.99)
        self._search_steps = method.step
        self.final = self._create_final(method)
        if self.final:
            # A winner that takes over the search's schedule, as carve's does, counts those steps itself.
            self._search_steps -= self.final.trainer.step
            unknown = self.final.trainer.model.load_state_dict(weights, strict=False).unexpected_keys if weights else []
            if unknown:
                raise KeyError(f"initial_weights gave {unknown}, which the winner's network does not have")

    def _announce_winner(self, method: Method) -> None:
        emit = self.context.supervisor.emit
        if method.keeps_weights:
            if len(method.scoreboard) > 1 and self.winner in method.scoreboard:
                emit("winner", **method.describe_candidate(self.winner), candidates=len(method.scoreboard))
        elif method.has_choice:
            emit("picked", architecture=dict(self.winner), **self.space.cost(self.winner)._asdict())

    def _create_final(self, method: Method) -> Finisher | None:
        if method.search_share == 1:
            return None
        return method.finish(method.build_network(self.winner), self.context.part(self._final_start, 1))

    def _drop_method(self) -> None:
        self.method = None
        host.release_memory()

    def state_dict(self) -> dict[str, Any]:
        if self.method:
            return {"search": self.method.state_dict()}
        return {
            "winner": dict(self.winner),
            "findings": self.findings,
            "search_steps": self._search_steps,
            "final_start": self._final_start,
            "final": self.final.state_dict() if self.final else None,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        assert self.method, "only a fresh pipeline can load a state"
        if "search" in saved:
            self.method.load_state_dict(saved["search"])
            return
        self.winner = Architecture(saved["winner"])
        self.findings = saved["findings"]
        if "board" in saved:  # a migrated checkpoint has the scores, and not yet what follows from them
            self.method.scoreboard.load_state_dict(saved["board"])
            self.findings = self.method.findings(self.winner)
        self._search_steps = saved["search_steps"]
        self._final_start = saved["final_start"]
        self.final = self._create_final(self.method)
        self._drop_method()
        if self.final:
            self.final.load_state_dict(saved["final"])


def _check_ranking(ranking: Any, method: Method) -> None:
    """Refuse what a user's `search` returned now, rather than after its pick has trained."""
    name = f"{type(method).__name__}.search"
    if not (isinstance(ranking, Sequence) and ranking and isinstance(ranking[0], Mapping)):
        raise InputError(f"{name} must return a list of candidates, best first, not {ranking!r:.80}.")
    space = method.space
    cost = space.cost(space.resolve(ranking[0]))
    if space.limits.fraction_used(cost._asdict()) > 1:
        raise InputError(
            f"{name} picked a network of {cost.macs:,} MACs and {cost.params:,} parameters, over the limit of "
            f"{space.limits}. Return only candidates for which self.space.meter.fits(candidate) is true."
        )
