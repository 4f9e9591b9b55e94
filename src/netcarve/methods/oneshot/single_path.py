"""Single Path One-Shot (Guo et al., 2020): train one random path at each step, then search by evolution."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import nn

from netcarve.engine import host
from netcarve.errors import InputError
from netcarve.methods import fronts, scoring
from netcarve.methods.base import Method
from netcarve.methods.context import Context, Judge
from netcarve.methods.oneshot.early_stop import Race, by_accuracy
from netcarve.methods.scoring import CALIBRATION, SCORED, Score
from netcarve.methods.searchers import Generations, Searcher, ranked
from netcarve.methods.training import Training, loss_for
from netcarve.models import hooks
from netcarve.models.space import Space, Values
from netcarve.space import Architecture, activate, choices
from netcarve.space.paths import labelled, select

_TRAINING_SHARE = 0.8  # of the method's budget
_FEWEST = 12  # candidates scored
_FINALISTS, _LAPS, _CHEAP = 10, 8, 5
_CACHE = 512_000_000  # bytes of shared activations, at most


class _PaperTraining(Training):
    """SGD under a straight line from 0.5 for 1,024 pictures, with decay on convolutions and linear layers alone."""

    def _optimizer(self) -> torch.optim.Optimizer:
        groups = [
            {"params": [p for p in self.model.parameters() if (p.ndim > 1) == decays], "weight_decay": 4e-5 * decays}
            for decays in (True, False)
        ]
        return torch.optim.SGD(groups, 0.0, 0.9)

    def _trainer_options(self) -> dict[str, Any]:
        rate, clock = 0.5 * self.context.recipe.batch_size / 1024, self.context.clock
        return {
            "loss_fn": loss_for(self.model, 0.1),
            "schedule": lambda _: rate * max(0, 1 - clock.fraction(self.step)),
        }


class SinglePath(Method):
    """For a method of your own, override `path`, and perhaps `after_step`, `defaults` and `searcher`.

    They may read `model`, `choices`, `options`, `step` and `fraction`. `state` is saved with every checkpoint,
    so it may hold only tensors and plain values.
    """

    default_space, most_evaluations = "shufflenet", 1050
    defaults: ClassVar[Values] = {**Method.defaults, "evaluations": 0, "recipe": "netcarve"}
    searcher: type[Searcher] | None = Generations

    def path(self, dice: random.Random) -> Values:
        """The path that this step trains. `dice` is seeded by the run and the step."""
        return {label: dice.choice(values) for label, values in self.choices.items()}

    def after_step(self, path: Values, loss: torch.Tensor) -> None:
        """The loss is on the device: reading it makes a GPU wait."""

    def __init__(self, space: Space, context: Context, options: Values) -> None:
        super().__init__(space, context, options)
        self.model = hooks.path_supernet(space)
        self.choices, self._found = choices(self.model), labelled(self.model)
        self.state: dict[str, Any] = {}
        self._part = context.part(0, _TRAINING_SHARE if context.clock.timed else 1, 0)
        if options["recipe"] == "paper":
            self._training: Training = _PaperTraining(self.model, self._part, **self._trainer_options())
        else:
            gentler = hooks.start_alike(space, self.model)
            self._training = Training(self.model, self._part, **self._trainer_options())
            self._training.optimizer.param_groups[0]["lr_scale"] *= gentler  # Muon's first group is the filters
        self._laps: dict[Architecture, list[Score]] = {}
        self._pending: list[Architecture] = []
        self._ranking: dict[Architecture, float] = {}

    def _trainer_options(self) -> dict[str, Any]:
        return {}

    def _dice(self, *purpose: str) -> random.Random:
        return random.Random(" ".join([str(self.context.seed), str(self.step), *purpose]))

    @classmethod
    def heaviest(cls, space: Space, options: Values) -> Iterator[nn.Module]:
        if options["recipe"] not in ("netcarve", "paper"):
            raise InputError(f"The recipe is {options['recipe']!r}, but must be netcarve or paper.")
        model = hooks.path_supernet(space)
        if all(len(values) == 1 for values in choices(model).values()):
            raise InputError(
                "The space has no choice to make. Put a LayerChoice in it, or train it with --arch default."
            )
        activate(model, hooks.heaviest_choices(space))
        yield model

    @property
    def step(self) -> int:
        return self._training.step

    @property
    def fraction(self) -> float:
        """Of the supernet's training that is done."""
        return self._part.clock.fraction(self.step)

    def run(self) -> Values:
        if self.phase == "supernet":
            self._train()
            self.phase = "search"
            host.release_memory()
        return self._search()

    def _train(self) -> None:
        supervisor, curve = self.context.supervisor, scoring.Curve(self._part, self.step)

        def before_step() -> None:
            self._path = self.path(self._dice())
            select(self._found, self._path)

        def after_step() -> None:
            self.after_step(self._path, self._training.trainer.state.output)
            if curve.is_due(self.step):
                found = scoring.score(self.model, self.context, self._path, SCORED // 4)
                supervisor.emit("accuracy", step=self.step, **found._asdict())
            supervisor.pause()

        supervisor.emit("phase", phase=self.phase)
        self._training.run(1, after_step, before_step)

    def _evaluations(self) -> int:
        """As many as take about a quarter of the time that the training took."""
        context = self.context
        each = scoring.cost_in_pictures(len(context.train), len(context.validation)) / 4
        return self.options["evaluations"] or min(
            self.most_evaluations, max(_FEWEST, round(self.step * context.recipe.batch_size / 4 / each))
        )

    def _race(self, finalists: int) -> Race:
        context, plan = self.context, self._part.memory
        size = plan.micro_batch
        calibration = [x for x, _ in scoring.batches(context.train, CALIBRATION, size)]
        validation = list(scoring.batches(context.validation, SCORED, min(size, SCORED // _LAPS)))
        room = min(_CACHE, (plan.budget - plan.peak) / 2)
        race = Race(self.model, calibration, validation, finalists, room, context.runtime.amp_mode)
        race.laps = self._laps
        return race

    def _search(self) -> Values:
        context, evaluations = self.context, self._evaluations()
        searcher = self.new_searcher(self.choices, evaluations)
        searcher.generation = max(searcher.generation, context.runtime.processes)
        race = self._race(min(_FINALISTS, max(3, evaluations // 30)))

        def enough() -> bool:
            if context.clock.timed and not self.options["evaluations"]:
                return len(self._laps) >= (2 if context.clock.fraction(0) >= 1 else self.most_evaluations)
            return len(self._laps) >= evaluations

        context.supervisor.emit("phase", phase=self.phase)
        with race.running() as score:
            while not enough():
                self._pending = self._pending or race.in_order(searcher.propose(race.scores(self._merit)))
                if not (self._pending or self._laps):
                    self._pending = [self.typical_pick(self.choices)]
                if not self._pending:
                    break
                if self.options["evaluations"] or not context.clock.timed:
                    del self._pending[evaluations - len(self._laps) :]
                for path in score(self._pending):
                    loss, whole = self._laps[path][-1].loss, race.finished(path)
                    context.supervisor.emit("candidate", **self._entry(path), loss=loss, dropped=not whole)
                context.supervisor.pause()
            self._finish_the_cheap(race, score)
        self._ranking = {path: score for path, score in race.scores(self._merit).items() if race.finished(path)}
        fronts.warn_if_uninformative([laps[-1] for laps in self._laps.values()], context.validation.some(SCORED))
        context.supervisor.keep("supernet", {"model": self.model.state_dict(), "laps": self.state_dict()["laps"]})
        context.supervisor.emit("scored_all", candidates=len(self._laps))
        return ranked(self._ranking)[0]

    def _finish_the_cheap(self, race: Race, score: Callable[[list[Architecture]], object]) -> None:
        """A race drops all but the best, whatever they cost. The front needs some of those that led for their cost."""
        space = self.space
        leaders = fronts.unbeaten(
            self._laps, lambda p: space.meter.limited_cost(space.resolve(p)), lambda p: -self._laps[p][0].loss
        )
        dropped = [path for path in leaders if not race.finished(path)]
        pending = dropped[:: math.ceil(len(dropped) / _CHEAP) or 1]
        self._laps.update({path: [] for path in pending})
        race.finalists = len(self._laps) + 1
        while pending:
            score(pending)

    def _merit(self, score: Score) -> float:
        return by_accuracy(score) if self.options["recipe"] == "paper" else score.likelihood

    def runners_up(self) -> list[Architecture]:
        return ranked(self._ranking)[1:]

    def _entry(self, path: Architecture) -> dict[str, Any]:
        found, number = self._laps[path][-1], list(self._laps).index(path)
        return fronts.entry(number, self.space, self.space.resolve(path), found.accuracy, self._merit(found))

    def findings(self, winner: Architecture) -> dict[str, Any]:
        entries = map(self._entry, self._ranking)
        front = fronts.front(entries, self.space, winner, lambda one: 1.01 - one["score"])
        return {"front": front, "candidates": len(self._laps)}

    def judge(self, kept: Callable[[], dict[str, Any]]) -> Judge:
        self.model.load_state_dict(kept()["model"])

        def opinion(pick: Architecture) -> dict[str, float]:
            found = scoring.score(self.model, self._part, pick)
            return {"score": self._merit(found), "supernet_accuracy": found.accuracy, "supernet_loss": found.loss}

        return Judge(self.choices, opinion)

    def state_dict(self) -> dict[str, Any]:
        laps = [(dict(path), [tuple(lap) for lap in laps]) for path, laps in self._laps.items()]
        search = {"laps": laps, "pending": [*map(dict, self._pending)], "state": self.state}
        return {"phase": self.phase, "training": self._training.state_dict(), **search}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.phase, self.state, self._pending = saved["phase"], saved["state"], [*map(Architecture, saved["pending"])]
        self._laps = {Architecture(path): [Score(*lap) for lap in laps] for path, laps in saved["laps"]}
        self._training.load_state_dict(saved["training"])
