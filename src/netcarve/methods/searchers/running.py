"""Runs a searcher on any scoring function."""

from collections.abc import Callable

from netcarve import own_code
from netcarve.errors import InputError
from netcarve.methods.searchers.base import Searcher, ranked
from netcarve.methods.searchers.catalogue import DEFAULT_SEARCHER, SEARCHERS
from netcarve.space import Architecture
from netcarve.space.paths import Options


def searcher_class(given: str | type[Searcher]) -> type[Searcher]:
    """From a name, FILE.py:CLASS or the class itself."""
    found: object = given
    if isinstance(given, str):
        is_own = own_code.is_reference(given)
        found = own_code.load(own_code.reference_to(given, "Searcher"), "searcher") if is_own else SEARCHERS.get(given)
    if not (isinstance(found, type) and issubclass(found, Searcher)):
        raise InputError(
            f"{given!r} is not a searcher. Give one of {', '.join(SEARCHERS)}, or a subclass of "
            "netcarve.methods.Searcher as FILE.py:CLASS."
        )
    return found


def explore(search: Searcher, evaluate: Callable[[Architecture], float]) -> dict[Architecture, float]:
    """Every score, in the order of scoring."""
    scores: dict[Architecture, float] = {}
    while (left := search.evaluations - len(scores)) > 0 and (generation := search.propose(scores)):
        scores |= {new: float(evaluate(new)) for new in generation[:left]}
    return scores


def find_best(
    options: Options,
    evaluate: Callable[[Architecture], float],
    evaluations: int = 100,
    seed: int = 0,
    feasible: Callable[[Architecture], bool] | None = None,
    searcher: str | type[Searcher] = DEFAULT_SEARCHER,
    cost: Callable[[Architecture], float] | None = None,
) -> Architecture:
    """The highest-scoring architecture found among `options`, a mapping from label to allowed values.

    `evaluate` is called at most `evaluations` times, never twice for one architecture, and only for
    those that are `feasible`. `cost` is the second objective of the searcher "nsga2".
    """
    if evaluations < 1 or not all(map(len, options.values())):
        raise InputError("find_best needs at least one evaluation, and at least one value for each label.")
    scores = explore(searcher_class(searcher)(options, seed, evaluations, feasible, cost=cost), evaluate)
    if not scores:
        raise InputError("No feasible architecture was found. Loosen what `feasible` accepts.")
    return ranked(scores)[0]
