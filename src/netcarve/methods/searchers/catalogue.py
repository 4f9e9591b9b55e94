"""The searchers by name."""

from netcarve.methods.searchers.aging import Aging
from netcarve.methods.searchers.base import Searcher
from netcarve.methods.searchers.evolution import Evolution
from netcarve.methods.searchers.generations import Generations
from netcarve.methods.searchers.guided import Guided
from netcarve.methods.searchers.nsga2 import Nsga2

SEARCHERS: dict[str, type[Searcher]] = {
    "guided": Guided,
    "evolution": Evolution,
    "aging": Aging,
    "nsga2": Nsga2,
    "generations": Generations,
    "random": Searcher,
}
DEFAULT_SEARCHER: type[Searcher] = Guided
