"""The interface of every search method."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from netcarve.data.dataset import Shape
from netcarve.data.read_options import DataPreview
from netcarve.engine.runtime import seed_torch
from netcarve.engine.snapshots import scratch_random
from netcarve.errors import InputError
from netcarve.methods import default_plan, fronts
from netcarve.methods.plan import Plan, Problem, Workload
from netcarve.methods.scoreboard import Score, Scoreboard, ScoreFunction, Scores, as_score
from netcarve.methods.searchers import DEFAULT_SEARCHER, Searcher
from netcarve.models.hooks import heaviest_architecture, path_supernet
from netcarve.models.space import Space, Values
from netcarve.space import Architecture, choices
from netcarve.space.paths import Options
from netcarve.training.clock import Budget, Stopwatch
from netcarve.training.context import Context, Supervisor
from netcarve.training.evaluation import Evaluation, evaluate
from netcarve.training.final import Finisher
from netcarve.training.joining import final_training
from netcarve.training.profiler import Profiler, weight_bytes
from netcarve.training.trainer import Trainer

_FEWEST_SCORED = 4  # however short the time
_BYTES_PER_MODULE = 4000  # that a step needs beside the module's tensors: autograd's records, and tensors' headers


class Method:
    """Plans a run, compares candidates, and sets up the training of the winner.

    The simplest method overrides `score` alone. A searcher then proposes candidates within the limits, and the
    best one trains from scratch. A candidate is an `Architecture` with a value for each label of `choices`.

    Args:
        space: The search space, sized to the data and the limits.
        context: The data, the recipe and the clock of the whole run.
        options: The values of `defaults`, as changed by --set.

    Attributes:
        default_space: The space that is searched if --space is left out.
        defaults: The options that --set may change. They add to those of the base classes.
        search_share: The default of the option "share", the search's part of the budget. A method that divides
            the budget itself sets it to 0, has no such option, and needs its own `plan`.
        searcher: Proposes the candidates, unless --searcher replaces it. None for a method that uses none.
        keeps_weights: Whether the winner trains on from weights that the search gave it.
        phase: What the search is doing, for the display: "supernet" or "search".
        context: The search's part of the run.
        scoreboard: The scores so far. It is saved with every checkpoint.
    """

    default_space: ClassVar[str] = "elastic"
    defaults: ClassVar[Values] = {}
    search_share: float = 0.1
    searcher: type[Searcher] | None = DEFAULT_SEARCHER
    keeps_weights = False
    phase = "search"

    def __init__(self, space: Space, context: Context, options: Values) -> None:
        self.space = space
        self.options = options
        self.search_share = options.get("share", 0.0)
        self.context = context.part(0, self.search_share) if self.search_share else context
        self.scoreboard = Scoreboard(self.prior_score, parallel=True)

    # Planning. These are called on the class, before anything is trained or written.

    @classmethod
    def all_defaults(cls) -> dict[str, Any]:
        """Return every option of the method, with its default."""
        defaults = {"share": float(cls.search_share)} if cls.search_share else {}
        for ancestor in reversed(cls.__mro__):
            defaults |= vars(ancestor).get("defaults", {})
        return defaults

    @classmethod
    def check_usable(cls, space_class: type[Space]) -> None:
        """Raise InputError if the method cannot run, or cannot search this kind of space. No data is read yet."""
        if cls.score is Method.score and cls.search is Method.search:
            raise InputError(f"The method {cls.__name__} scores nothing. Give it a method score(self, candidate).")
        if not cls.search_share and cls.plan.__func__ is Method.plan.__func__:  # type: ignore[attr-defined]
            raise InputError(f"The method {cls.__name__} has a search_share of 0. Raise it, or give it its own plan.")

    @classmethod
    def input_shape(cls, problem: Problem, preview: DataPreview) -> Shape:
        """Return the shape to decode the pictures at. `problem.shapes` has the usual one."""
        # Latency cannot be judged yet, but other limits are refused before the slow decoding.
        problem.typical_architecture(problem.limits.but(latency_ms=None, predictor=None))
        return problem.shapes.input_shape

    @classmethod
    def plan(cls, problem: Problem, profiler: Profiler) -> Plan:
        """Return the limits, the time and the recipe for `problem`. `profiler` can time networks, under --time only."""
        plan = default_plan.plan_training(problem, profiler, runs_all_candidates=cls.searcher is None)
        passes = cls.passes(problem.options)
        if plan.seconds and passes:
            default_plan.fit_search_to_time(plan, problem, profiler, cls.search_networks, passes)
        return plan

    @classmethod
    def passes(cls, options: Values) -> float:
        """Return the forward and backward passes in one step of the supernet, or 0 if the method trains none."""
        return 0

    @classmethod
    def search_networks(cls, space: Space, options: Values) -> Iterator[nn.Module]:
        """Yield the heaviest network that each stage of the search runs. Refuse a space that does not suit it."""
        yield space.network(heaviest_architecture(space))

    @classmethod
    def workloads(cls, space: Space, options: Values, shortlist: Sequence[Architecture]) -> Iterator[Workload]:
        """Yield what memory must be planned for: each stage of the search, and then the winner's training."""
        for supernet in cls.search_networks(space, options):
            yield cls._workload(supernet, options)
        yield cls._workload(space.network(shortlist[0] if shortlist else heaviest_architecture(space)), options)

    @classmethod
    def _workload(cls, network: nn.Module, options: Values) -> Workload:
        """Return a network with the bytes that training it needs besides, such as a checkpoint's copy of it."""
        return Workload(network, weight_bytes(network) + _BYTES_PER_MODULE * len(list(network.modules())))

    # Searching.

    @functools.cached_property
    def choices(self) -> Options:
        """The values that each label may take."""
        return choices(path_supernet(self.space))

    @property
    def step(self) -> int:
        """The training steps that the search has taken."""
        return 0

    @property
    def has_choice(self) -> bool:
        """False if the network is settled before the search."""
        return True

    def search(self) -> Sequence[Architecture]:
        """Compare candidates, and return them best first. After `load_state_dict` it must carry on where it was."""
        clock = self.context.clock
        evaluations = max(self.options.get("evaluations", 100), 1)
        searcher = self.create_searcher(evaluations)
        searcher.generation = self.context.runtime.processes

        def is_over() -> bool:
            is_late = clock.timed and clock.fraction() >= 1 and len(self.scoreboard) >= _FEWEST_SCORED
            return is_late or len(self.scoreboard) >= evaluations

        self.score_candidates(searcher.propose, stop=is_over)
        if not self.scoreboard:
            self.scoreboard.add(self._baseline_candidate(self.choices), -math.inf)
        all_equal = len(set(self.scoreboard.values().values())) == 1
        if len(self.scoreboard) > 1 and all_equal:
            fronts.warn_of_flat_scores()
        self.context.supervisor.emit("scored_all", candidates=len(self.scoreboard))
        return self.scoreboard.ranking()

    def score(self, candidate: Architecture) -> Score | float:
        """Measure one candidate. Higher is better. `space.resolve(candidate)` is the architecture of its network."""
        raise NotImplementedError(f"{type(self).__name__} must define score(candidate)")

    def prior_score(self, candidate: Architecture) -> float:
        """Return what is known of a candidate without measuring it. That is added to its score."""
        return 0.0

    def expected_error(self, combined_score: float) -> float | None:
        """Return a number in proportion to the error that this score predicts, for the front's estimates."""
        return None

    def restore_search(self) -> None:
        """Load what a finished search stored, so that `score` rates further candidates as that search would have."""

    def findings(self, winner: Architecture) -> dict[str, Any]:
        """Return further fields for result.json."""
        if not self.scoreboard:
            return {}
        entries = [
            self.describe_candidate(candidate) for candidate, score in self.scoreboard.scores.items() if score.complete
        ]
        return {
            "front": fronts.front(entries, self.space, winner, self.expected_error),
            "candidates": len(self.scoreboard),
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the search's state, as tensors and plain values. Extend this if the method has more."""
        return {"phase": self.phase, "board": self.scoreboard.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Bring a fresh method to the state `saved`."""
        self.phase = saved["phase"]
        self.scoreboard.load_state_dict(saved["board"])

    # Finishing.

    def build_network(self, architecture: Architecture) -> nn.Module:
        """Build the network of an architecture, ready to train."""
        return self.space.network(architecture)

    def initial_weights(self, winner: Architecture) -> Mapping[str, Tensor]:
        """Return the entries of the winner's state dict that the search has trained already."""
        return {}

    def finish(self, network: nn.Module, context: Context) -> Finisher:
        """Return the training of the winner's `network`. `context` has what is left of the budget."""
        return final_training(network, context)

    # Helpers for subclasses.

    def create_searcher(self, evaluations: int, feasible: Callable[[Architecture], bool] | None = None) -> Searcher:
        """Return a searcher that expects `evaluations` scores. It keeps to `feasible`, or else to the limits."""
        space = self.space
        return (self.searcher or Searcher)(
            self.choices,
            self.context.seed,
            evaluations,
            feasible or space.meter.fits,
            space.canonical,
            lambda candidate: space.meter.limited_cost(space.resolve(candidate)),
        )

    def score_candidates(
        self,
        propose: Callable[[Scores], Iterable[Architecture]],
        score: ScoreFunction | None = None,
        most: int | None = None,
        stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """Run the board's loop, with an event for each candidate and a pause after each round.

        The arguments are those of `Scoreboard.run`, and `score` defaults to the method's own.
        """
        self.phase = "search"
        self.context.supervisor.emit("phase", phase=self.phase)
        self.scoreboard.run(propose, score or self.seeded_score, most, stop, self._after_round)

    def seeded_score(self, candidate: Architecture) -> Score:
        """Call `score` with PyTorch's generators freshly seeded, so that it repeats in a resumed run."""
        device = self.context.train.device
        with scratch_random(device):
            seed_torch(self.context.seed, device)
            return as_score(self.score(candidate))

    def train_and_evaluate(self, network: nn.Module, steps: int) -> Evaluation:
        """Train `network` by the run's recipe for this many `steps`, and return its validation accuracy and loss."""
        context = self.context.part(0, 1, stage=0).with_recipe(steps=steps)
        context = replace(context, clock=Budget(Stopwatch(), steps), supervisor=Supervisor())
        Trainer(network, context).train()
        return evaluate(network, context)

    def _after_round(self, candidates: list[Architecture]) -> None:
        for candidate in candidates:
            fields = self._event_fields(self.scoreboard.scores[candidate])
            self.context.supervisor.emit("candidate", **self.describe_candidate(candidate), **fields)
        self.context.supervisor.pause()

    def _event_fields(self, score: Score) -> dict[str, Any]:
        """Return what a candidate's event says beyond `describe_candidate`."""
        return {} if score.loss is None else {"loss": score.loss}

    def describe_candidate(self, candidate: Architecture) -> dict[str, Any]:
        """Describe a scored candidate, as its event and the front do."""
        score = self.scoreboard.scores[candidate]
        architecture = self.space.resolve(candidate) if self.has_choice else candidate
        number = list(self.scoreboard.scores).index(candidate)
        return fronts.entry(
            number, self.space, architecture, score.accuracy, self.scoreboard.combined_score(candidate, score)
        )

    def _baseline_candidate(self, labels: Iterable[str]) -> Architecture:
        """Return the candidate of the space's baseline, for when the search finds none within the limits."""
        baseline = self.space.baseline()
        return self.space.canonical({label: baseline[label] for label in labels})
