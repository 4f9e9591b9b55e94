"""What every search method is, apart from the default one, and the run that it is the first part of."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from torch import nn

from netcarve.engine import host
from netcarve.methods.confirming import confirmed
from netcarve.methods.context import Context, Judge
from netcarve.methods.fixed import TrainOne
from netcarve.methods.searchers import Searcher
from netcarve.models.space import Space, Values
from netcarve.space import Architecture
from netcarve.space.paths import Options


class Method:
    """Trains a supernet and picks from it. `run()` may be called on a fresh one, or after `load_state_dict`."""

    default_space: ClassVar[str]
    defaults: ClassVar[Values] = {"share": 0.5}  # its options; `share` is its part of the budget
    searcher: type[Searcher] | None = None  # of a method that scores candidates
    phase = "supernet"

    def __init__(self, space: Space, context: Context, options: Values) -> None:
        self.space, self.context, self.options = space, context, options

    @classmethod
    def heaviest(cls, space: Space, options: Values) -> Iterator[nn.Module]:
        """The supernet of each stage, set to run as it would at worst. It refuses what does not suit the method."""
        raise NotImplementedError

    @classmethod
    def passes(cls, options: Values) -> float:
        """The forward and backward passes of one step."""
        return 1

    @property
    def step(self) -> int:
        raise NotImplementedError

    def run(self) -> Values:
        """The pick, which the space holds feasible."""
        raise NotImplementedError

    def runners_up(self) -> Iterable[Values]:
        """Best first, in case the pick measures slower than was predicted."""
        return ()

    def findings(self, winner: Architecture) -> dict[str, Any]:
        """Further fields of the result."""
        return {}

    def judge(self, kept: Callable[[], dict[str, Any]]) -> Judge:
        raise NotImplementedError

    def new_searcher(self, options: Options, evaluations: int) -> Searcher:
        context, space = self.context, self.space
        return (context.searcher or self.searcher or Searcher)(
            options,
            context.seed,
            evaluations,
            space.meter.fits,
            space.canonical,
            lambda pick: space.meter.limited_cost(space.resolve(pick)),
        )

    def typical_pick(self, options: Options) -> Architecture:
        """For when a searcher finds none within the limits."""
        typical = self.space.baseline()
        return self.space.canonical({label: typical[label] for label in options})

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        raise NotImplementedError


class SearchThenTrain:
    """A method's search, and then its winner trained from scratch. With a `share` of one, only the search."""

    def __init__(self, context: Context, space: Space, kind: type[Method], options: Values) -> None:
        self.context, self.space, self.share = context, space, options["share"]
        self.method: Method | None = kind(space, context.part(0, self.share), options)
        self.winner: TrainOne | None = None
        self.architecture = Architecture()
        self.searched: dict[str, Any] = {"steps": 0, "fraction": self.share, "findings": {}}

    @property
    def phase(self) -> str:
        return self.method.phase if self.method else "train"

    @property
    def step(self) -> int:
        return self.searched["steps"] + sum(part.step for part in (self.method, self.winner) if part)

    def run(self) -> nn.Module | None:
        context = self.context
        if self.method:
            self.architecture = confirmed(context, self.space, [self.method.run(), *self.method.runners_up()])
            spent = context.clock.fraction(0) if context.clock.timed else self.share
            self.searched = {
                "steps": self.method.step,
                "fraction": min(spent, 0.99),
                "findings": self.method.findings(self.architecture),
            }
            self.method = None
            host.release_memory()
            context.supervisor.emit(
                "picked", architecture=dict(self.architecture), **self.space.cost(self.architecture)._asdict()
            )
            self._begin_training()
            context.supervisor.save()
        return self.winner.run() if self.winner else None

    def _begin_training(self) -> None:
        if self.share < 1:
            self.winner = TrainOne(self.context.part(self.searched["fraction"], 1), self.space, self.architecture)

    def findings(self) -> dict[str, Any]:
        return self.searched["findings"]

    def judge(self, kept: Callable[[], dict[str, Any]]) -> Judge:
        assert self.method
        return self.method.judge(kept)

    def state_dict(self) -> dict[str, Any]:
        if self.method:
            return {"method": self.method.state_dict()}
        winner = self.winner and self.winner.state_dict()
        return {"architecture": dict(self.architecture), "searched": self.searched, "winner": winner}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if self.method and "method" in saved:
            return self.method.load_state_dict(saved["method"])
        self.method, self.architecture, self.searched = None, Architecture(saved["architecture"]), saved["searched"]
        host.release_memory()
        self._begin_training()
        return self.winner.load_state_dict(saved["winner"]) if self.winner else None
