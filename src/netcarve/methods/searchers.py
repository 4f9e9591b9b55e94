"""Searchers propose architectures, and see nothing but their scores."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from netcarve.errors import InputError
from netcarve.models.space import Values
from netcarve.space import Architecture
from netcarve.space.paths import Options, check

ATTEMPTS = 300
LISTABLE = 50_000  # a space up to this size is listed, to find the last candidates that draws miss
Scores = Mapping[Architecture, float]


def ranked(scores: Scores) -> list[Architecture]:
    """Best first."""
    return sorted(scores, key=lambda a: math.inf if math.isnan(scores[a]) else -scores[a])


def mutated(parent: Values, options: Options, rate: float, dice: random.Random) -> dict[str, Any]:
    return {label: dice.choice(values) if dice.random() < rate else parent[label] for label, values in options.items()}


def crossed(mother: Values, father: Values, dice: random.Random) -> dict[str, Any]:
    return {label: dice.choice((mother, father))[label] for label in mother}


class Searcher:
    """Random search. A subclass overrides `candidates`.

    What it proposes is a function of the seed and the scores so far, so it resumes with no state of its own.
    """

    generation = 1  # how many candidates it proposes before it needs their scores

    def __init__(
        self,
        options: Options,
        seed: int = 0,
        evaluations: int = 100,
        feasible: Callable[[Architecture], bool] | None = None,
        canonical: Callable[[Values], Architecture] = Architecture,
    ) -> None:
        self.options = {label: list(values) for label, values in options.items()}
        self.seed, self.evaluations = seed, evaluations
        self.canonical, self.feasible = canonical, feasible or (lambda _: True)
        self.taken: list[Architecture] = []  # for the generation that is being proposed

    def candidates(self, scores: Scores, dice: random.Random) -> Iterable[Values]:
        """What to try next, most wanted first. Those that are scored or not feasible are passed over, and random
        ones fill the generation up. `scores` is in the order of scoring; higher is better.
        """
        return ()

    def propose(self, scores: Scores) -> list[Architecture]:
        """The next generation, or as much of it as can still be found."""
        dice, self.taken = random.Random(f"{self.seed} {len(scores)}"), []
        size = math.prod(map(len, self.options.values()))
        small, draws = size <= LISTABLE, min(ATTEMPTS * self.generation, 4 * size)
        sources = itertools.chain(
            itertools.islice(self.candidates(scores, dice), 10 * draws),
            ({k: dice.choice(v) for k, v in self.options.items()} for _ in range(draws * (1 if scores else 10))),
            (dict(zip(self.options, values)) for values in itertools.product(*self.options.values())) if small else (),
        )
        refused = set()
        for values in sources:
            check(self.options, values)
            if (new := self.canonical(values)) in scores or new in self.taken or new in refused:
                continue
            self.taken.append(new) if self.feasible(new) else refused.add(new)
            if len(self.taken) == self.generation:
                break
        return self.taken


class Evolution(Searcher):
    """The default: after some random candidates, each next one is a child of the best so far."""

    PARENTS = 4
    first: Sequence[Architecture] = ()  # to begin with, in place of random ones

    def candidates(self, scores: Scores, dice: random.Random) -> Iterator[Values]:
        yield from self.first
        if len(scores) < (len(self.first) or max(2, min(20, self.evaluations // 6))):
            return
        parents = ranked(scores)[: self.PARENTS]
        for _ in range(ATTEMPTS):
            child: Values = parents[min(dice.randrange(len(parents)), dice.randrange(len(parents)))]
            if dice.random() < 0.5:
                child = crossed(child, dice.choice(parents), dice)
            yield mutated(child, self.options, 1.5 / max(1, len(self.options)), dice)


class Generations(Searcher):
    """As in Single Path One-Shot: half of a generation are mutants and half are children of the best of all time.

    The paper's 50 to a generation, 10 parents and 1,050 evaluations shrink together under a smaller budget.
    """

    mutation: float | None = None  # the chance of each choice; by default 0.1, or more in a space of few choices

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.generation = min(50, max(6, self.evaluations // 6))
        self.parents, self.mutants = max(2, self.generation // 5), self.generation // 2
        self.children = self.generation - self.mutants

    def candidates(self, scores: Scores, dice: random.Random) -> Iterator[Values]:
        if not (best := ranked(scores)[: self.parents]):
            return
        rate = max(0.1, 1 / len(self.options)) if self.mutation is None else self.mutation
        for quota, make in (
            (self.mutants, lambda: mutated(dice.choice(best), self.options, rate, dice)),
            (self.children, lambda: crossed(dice.choice(best), dice.choice(best), dice)),
        ):
            enough = len(self.taken) + quota
            for _ in range(10 * quota):
                if len(self.taken) < enough:
                    yield make()


SEARCHERS: dict[str, type[Searcher]] = {"evolution": Evolution, "generations": Generations, "random": Searcher}


def find_best(
    options: Options,
    evaluate: Callable[[Architecture], float],
    evaluations: int = 100,
    seed: int = 0,
    feasible: Callable[[Architecture], bool] | None = None,
    searcher: type[Searcher] = Evolution,
) -> Architecture:
    """The highest-scoring architecture found among `options`, a mapping from label to allowed values.

    `evaluate` is called at most `evaluations` times, never twice for one architecture, and only for
    those that are `feasible`.
    """
    if evaluations < 1 or not all(map(len, options.values())):
        raise InputError("find_best needs at least one evaluation, and at least one value for each label.")
    search = searcher(options, seed, evaluations, feasible)
    scores: dict[Architecture, float] = {}
    while len(scores) < evaluations and (generation := search.propose(scores)):
        scores |= {new: float(evaluate(new)) for new in generation[: evaluations - len(scores)]}
    if not scores:
        raise InputError("No feasible architecture was found. Loosen what `feasible` accepts.")
    return ranked(scores)[0]
