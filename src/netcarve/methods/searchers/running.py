"""Runs a searcher on any scoring function."""

from collections.abc import Callable

from netcarve import own_code
from netcarve.errors import InputError
from netcarve.methods.scoreboard import Scoreboard, ranked
from netcarve.methods.searchers.base import Searcher
from netcarve.methods.searchers.catalogue import DEFAULT_SEARCHER, SEARCHERS
from netcarve.space import Architecture
from netcarve.space.paths import Options


def searcher_class(given: str | type[Searcher]) -> type[Searcher]:
    """Return the searcher of a name or of FILE.py:CLASS. A class is returned as it is."""
    searcher: object = given
    if isinstance(given, str) and own_code.is_reference(given):
        searcher = own_code.load(own_code.reference_to(given, "Searcher"), "searcher")
    elif isinstance(given, str):
        searcher = SEARCHERS.get(given)
    if not (isinstance(searcher, type) and issubclass(searcher, Searcher)):
        raise InputError(
            f"{given!r} is not a searcher. Give one of {', '.join(SEARCHERS)}, or a subclass of "
            "netcarve.methods.Searcher as FILE.py:CLASS."
        )
    return searcher


def explore(searcher: Searcher, evaluate: Callable[[Architecture], float]) -> dict[Architecture, float]:
    """Run a searcher for its number of evaluations, and return every score in the order of scoring."""
    board = Scoreboard()
    board.run(searcher.propose, evaluate, most=searcher.evaluations)
    return board.values()


def find_best(
    options: Options,
    evaluate: Callable[[Architecture], float],
    evaluations: int = 100,
    seed: int = 0,
    feasible: Callable[[Architecture], bool] | None = None,
    searcher: str | type[Searcher] = DEFAULT_SEARCHER,
    cost: Callable[[Architecture], float] | None = None,
) -> Architecture:
    """Search for the architecture with the highest score, by any function of your own.

    Args:
        options: The allowed values of each label.
        evaluate: Scores an architecture. It is never called twice for the same one.
        evaluations: The most times that `evaluate` is called.
        seed: The seed of the searcher's random draws.
        feasible: Says whether an architecture may be scored. By default any may.
        searcher: A searcher's name, FILE.py:CLASS, or a subclass of `Searcher`.
        cost: The second objective of the searcher "nsga2", which keeps it low.
    """
    if evaluations < 1 or not all(map(len, options.values())):
        raise InputError("find_best needs at least one evaluation, and at least one value for each label.")
    scores = explore(searcher_class(searcher)(options, seed, evaluations, feasible, cost=cost), evaluate)
    if not scores:
        raise InputError("No feasible architecture was found. Loosen what `feasible` accepts.")
    return ranked(scores)[0]
