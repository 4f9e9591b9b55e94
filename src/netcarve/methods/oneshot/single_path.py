"""Single Path One-Shot (Guo et al., 2020): train one random path at each step, then search by evolution."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from netcarve.engine import host
from netcarve.errors import InputError
from netcarve.methods import fronts
from netcarve.methods.base import Method
from netcarve.methods.oneshot.early_stop import EarlyStopScorer, by_accuracy
from netcarve.methods.scoreboard import Score, Scores
from netcarve.methods.searchers import Generations, Searcher
from netcarve.models.hooks import heaviest_choices, path_supernet, start_alike
from netcarve.models.space import Space, Values
from netcarve.space import Architecture, activate, choices
from netcarve.space.paths import labelled, select
from netcarve.training.context import Context
from netcarve.training.evaluation import (
    CALIBRATION_PICTURES,
    CURVE_PICTURES,
    VALIDATION_PICTURES,
    CurveTimer,
    Evaluation,
    cost_in_pictures,
    evaluate,
    fixed_batches,
)
from netcarve.training.trainer import Trainer

_TRAINING_SHARE = 0.8  # of the search's time
_FEWEST_SCORED = 12
_MOST_FINALISTS = 10
_VALIDATION_BATCHES = 8  # after each of which a lagging path may be dropped
_CHEAP_POINTS = 5  # dropped paths that are scored in full for the front
_CACHE_BYTES = 512_000_000  # of shared activations, at most


class SinglePath(Method):
    """Trains a supernet on one path at each step, and then scores paths with the supernet's weights.

    For a method of your own, override `path`, and perhaps `after_step`, `defaults` and `searcher`. They may read
    `model`, `choices`, `options`, `step` and `fraction`. The arguments are those of `Method`.

    Attributes:
        model: The supernet.
        state: A dict for your own use. It is saved with every checkpoint, so it holds tensors and plain values only.
    """

    default_space = "shufflenet"
    defaults: ClassVar[Values] = {"evaluations": 0, "recipe": "netcarve"}
    search_share = 0.5
    searcher: type[Searcher] | None = Generations
    phase = "supernet"
    most_evaluations = 1050

    def path(self, dice: random.Random) -> Values:
        """Return the path that this step trains. `dice` is a random generator, seeded by the run and the step."""
        return {label: dice.choice(values) for label, values in self.choices.items()}

    def after_step(self, path: Values, loss: Tensor) -> None:
        """Called with the `path` that a step trained and its `loss`. Reading the loss makes the host wait for a GPU."""

    @classmethod
    def passes(cls, options: Values) -> float:
        return 1

    @classmethod
    def search_networks(cls, space: Space, options: Values) -> Iterator[nn.Module]:
        if options["recipe"] not in ("netcarve", "paper"):
            raise InputError(f"The recipe is {options['recipe']!r}, but must be netcarve or paper.")
        model = path_supernet(space)
        if all(len(values) == 1 for values in choices(model).values()):
            raise InputError(
                "The space has no choice to make. Put a LayerChoice in it, or train it with --arch default."
            )
        activate(model, heaviest_choices(space))
        yield model

    def __init__(self, space: Space, context: Context, options: Values) -> None:
        super().__init__(space, context, options)
        self.model = path_supernet(space)
        self.choices = choices(self.model)
        self.state: dict[str, Any] = {}
        self._choice_modules = labelled(self.model)
        training = self.context.part(0, _TRAINING_SHARE if context.clock.timed else 1, stage=0)
        if options["recipe"] == "paper":
            rate = 0.5 * context.recipe.batch_size / 1024
            training = training.with_recipe(
                optimizer="sgd_no_bias_decay", schedule="linear", rate=rate, weight_decay=4e-5, label_smoothing=0.1
            )
        else:
            training = training.with_recipe(filter_rate=start_alike(space, self.model))
        self._trainer = Trainer(self.model, training, **self._engine_options())

    def _engine_options(self) -> dict[str, Any]:
        return {}

    def _rng(self, *purpose: str) -> random.Random:
        return random.Random(" ".join([str(self.context.seed), str(self.step), *purpose]))

    @property
    def step(self) -> int:
        return self._trainer.step

    @property
    def fraction(self) -> float:
        """The share of the supernet's training that is done."""
        return self._trainer.fraction

    def search(self) -> Sequence[Architecture]:
        context = self.context
        if self.phase == "supernet":
            self._train_supernet()
            host.release_memory()
        self._score_paths()
        fronts.warn_if_uninformative(self.scoreboard, context.task, context.validation.some(VALIDATION_PICTURES))
        context.supervisor.save_supernet({"model": self.model.state_dict(), "board": self.scoreboard.state_dict()})
        context.supervisor.emit("scored_all", candidates=len(self.scoreboard))
        return self.scoreboard.ranking()

    def _train_supernet(self) -> None:
        self._curve = CurveTimer(self.context, self.step)
        self.context.supervisor.emit("phase", phase=self.phase)
        self._trainer.train(before_step=self._choose_path, after_step=self._finish_step)

    def _choose_path(self) -> None:
        self._path = self.path(self._rng())
        select(self._choice_modules, self._path)

    def _finish_step(self) -> None:
        self.after_step(self._path, self._trainer.engine.state.output)
        if self._curve.is_due(self.step):
            evaluation = evaluate(self.model, self.context, self._path, CURVE_PICTURES)
            self.context.supervisor.emit("accuracy", step=self.step, **evaluation._asdict())

    def _affordable_evaluations(self) -> int:
        """Return as many as take about a quarter of the time that the training took."""
        context = self.context
        each = cost_in_pictures(len(context.train), len(context.validation)) / 4  # as most paths stop early
        count = round(self.step * context.recipe.batch_size / 4 / each)
        return min(self.most_evaluations, max(_FEWEST_SCORED, count))

    def _create_scorer(self, finalists: int) -> EarlyStopScorer:
        context = self._trainer.context
        memory = context.memory
        calibration = [x for x, _ in fixed_batches(context.train, CALIBRATION_PICTURES, memory.micro_batch)]
        size = min(memory.micro_batch, VALIDATION_PICTURES // _VALIDATION_BATCHES)
        return EarlyStopScorer(
            self.model,
            context.task,
            self.scoreboard,
            calibration,
            validation=list(fixed_batches(context.validation, VALIDATION_PICTURES, size)),
            finalists=finalists,
            cache_bytes=min(_CACHE_BYTES, (memory.budget - memory.peak) / 2),
            value=self._value,
            amp_mode=context.runtime.amp_mode,
        )

    def _score_paths(self) -> None:
        evaluations = self.options["evaluations"] or self._affordable_evaluations()
        searcher = self.create_searcher(evaluations)
        searcher.generation = max(searcher.generation, self.context.runtime.processes)
        scorer = self._create_scorer(min(_MOST_FINALISTS, max(3, evaluations // 30)))

        def propose(scores: Scores) -> list[Architecture]:
            paths = scorer.in_order(searcher.propose(scores))
            return paths if paths or scores else [self._baseline_candidate(self.choices)]

        with scorer.running():
            if self.context.clock.timed and not self.options["evaluations"]:
                self.score_candidates(propose, scorer.score, stop=self._is_late)
            else:
                self.score_candidates(propose, scorer.score, most=evaluations)
            self._complete_cheap_paths(scorer)

    def _is_late(self) -> bool:
        return len(self.scoreboard) >= (2 if self.context.clock.fraction() >= 1 else self.most_evaluations)

    def _complete_cheap_paths(self, scorer: EarlyStopScorer) -> None:
        """Score in full some dropped paths that led for their cost, since early stopping takes no note of cost."""
        scores = self.scoreboard.scores
        leaders = fronts.pareto_front(
            scores,
            cost=lambda path: self.space.meter.limited_cost(self.space.resolve(path)),
            score=lambda path: -Evaluation(*scores[path].details[0]).loss,
        )
        dropped = [path for path in leaders if not scores[path].complete]
        if dropped:
            scorer.finalists = len(scores) + 1
            self.scoreboard.score_all(dropped[:: math.ceil(len(dropped) / _CHEAP_POINTS)], scorer.score)

    def _value(self, evaluation: Evaluation) -> float:
        """Return the likelihood, which ranks paths with less noise than the paper's accuracy does."""
        if self.options["recipe"] == "paper":
            return by_accuracy(evaluation)
        return 0.0 if math.isnan(evaluation.loss) else math.exp(-max(evaluation.loss, 0))

    def score(self, candidate: Architecture) -> Score:
        evaluation = evaluate(self.model, self._trainer.context, candidate)
        return Score(self._value(evaluation), evaluation.accuracy, evaluation.loss)

    def expected_error(self, combined_score: float) -> float:
        return 1.01 - combined_score

    def _event_fields(self, score: Score) -> dict[str, Any]:
        return super()._event_fields(score) | {"dropped": not score.complete}

    def restore_search(self) -> None:
        self.model.load_state_dict(self.context.load_supernet()["model"])

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"trainer": self._trainer.state_dict(), "state": self.state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._trainer.load_state_dict(saved["trainer"])
        self.state = saved["state"]
