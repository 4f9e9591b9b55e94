"""DARTS (Liu et al., 2019), and the stages that its successors run."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
from torch import nn

from netcarve.data.batches import Feed
from netcarve.data.names import listing
from netcarve.engine import host
from netcarve.errors import InputError
from netcarve.methods import fronts
from netcarve.methods.base import Method
from netcarve.methods.context import Context, Judge
from netcarve.methods.darts import derivation
from netcarve.methods.darts.bilevel import Bilevel
from netcarve.methods.darts.derivation import Pick
from netcarve.methods.darts.relaxation import Logits, bulkiest, decisions
from netcarve.methods.searchers import Evolution, find_best
from netcarve.methods.sgd import SGD
from netcarve.models import hooks
from netcarve.models.space import Space, Values
from netcarve.space import Architecture, LayerChoice, choices
from netcarve.space.paths import labelled, narrow

log = logging.getLogger(__name__)
_FLAT = 1.02  # the ratio of a choice's highest probability to its lowest


class Darts(Method):
    """One stage. Its subclasses may have more, each of which starts afresh but for the candidates that are left."""

    default_space = "darts"
    defaults: ClassVar[Values] = {
        **Method.defaults,
        **SGD,
        "final_rate": 0.001,
        "periods": 50,
        "warmup": 0,
        "portion": 0.5,
        "order": 1,
        "arch_every": 1,
        "arch_rate": 3e-4,
        "arch_decay": 1e-3,
        "arch_clip": 0.0,
    }

    def __init__(self, space: Space, context: Context, options: Values) -> None:
        super().__init__(space, context, options)
        self.stages, self.feeds = self.rebuilds(space, options), self._halves()
        self.index, self.earlier_steps = 0, 0
        self.kept: dict[str, tuple] = {}
        self.stage = self._new_stage()

    @classmethod
    def rebuilds(cls, space: Space, options: Values) -> list[dict[str, Any]]:
        """For each stage, the options with which the space is built."""
        if options["order"] not in (1, 2) or not 0 < options["portion"] <= 1:
            raise InputError("The order must be 1 or 2, and the portion that trains the weights from above 0 to 1.")
        if options["warmup"] >= options["periods"]:
            raise InputError(
                f"A warm-up of {options['warmup']} leaves none of a stage's {options['periods']} epochs to train "
                "the architecture. Shorten the warm-up, or lengthen the stage."
            )
        return [{}]

    @classmethod
    def logits(cls, model: nn.Module, space: Space, options: Values) -> Logits:
        return Logits(model)

    @classmethod
    def heaviest(cls, space: Space, options: Values) -> Iterator[nn.Module]:
        for index, changes in enumerate(cls.rebuilds(space, options)):
            model = space.supernet(**changes)
            decisions(model)  # its refusals say more than a mismatch of shapes would
            hooks.require_mixable(space, model)
            if index:
                keep = cls.keeps(model, options)[index]
                layers = ((label, choice) for label, choice in labelled(model) if isinstance(choice, LayerChoice))
                narrow(model, {label: bulkiest(choice, keep) for label, choice in layers})
            cls.logits(model, space, options).requires_grad_(False).mix(0.5 * bool(options.get("skip_dropout")))
            yield model

    @classmethod
    def keeps(cls, model: nn.Module, options: Values) -> list[int]:
        """How many candidates of each layer choice each stage has."""
        return [max((len(c.values) for _, c in labelled(model) if isinstance(c, LayerChoice)), default=1)]

    @classmethod
    def passes(cls, options: Values) -> float:
        return 1 + (0.8 if options["order"] == 1 else 3.6) * (1 - options["warmup"] / options["periods"]) / max(
            options["arch_every"], 1
        )

    def skip_dropout(self, period: int) -> float:
        return 0.0

    def _halves(self) -> tuple[Feed, Feed]:
        """With a portion of one, the validation split trains the architecture."""
        train = self.context.train
        if self.options["portion"] == 1:
            return train, self.context.validation
        pictures = np.random.default_rng([self.context.seed, 5]).permutation(np.unique(train.split.rows))
        cut = min(max(int(self.options["portion"] * len(pictures)), 1), len(pictures) - 1)
        first = np.isin(train.split.rows, pictures[:cut])  # a balanced feed repeats some
        return train.take(first), train.take(~first)

    def _new_stage(self) -> Bilevel:
        model, count = self.space.supernet(**self.stages[self.index]), len(self.stages)
        self.sizes = self.keeps(model, self.options)
        narrow(model, self.kept)
        context = self.context.part(self.index / count, (self.index + 1) / count, self.index)
        logits = self.logits(model, self.space, self.options)
        return Bilevel(model, logits, context, self.feeds, self.options, self.skip_dropout)

    @property
    def step(self) -> int:
        return self.earlier_steps + self.stage.step

    def run(self) -> Values:
        emit = self.context.supervisor.emit
        emit("phase", phase=self.phase)
        while True:
            weights, logits = (sum(p.numel() for p in part) for part in (self.stage.weights, self.stage.rows))
            sizes = {"weights": weights, "logits": logits, "candidates": self.sizes[self.index]}
            emit("stage", stage=self.index + 1, stages=len(self.stages), options=self.stages[self.index], **sizes)
            self.stage.fit()
            values = {
                label: decision.values for label, decision in self.stage.logits.decisions.items() if not decision.inputs
            }
            emit("probabilities", probabilities=self.stage.logits.probabilities(), values=values)
            if self.index + 1 == len(self.stages):
                return self._finish()
            self._prune()

    def _prune(self) -> None:
        logits, self.index = self.stage.logits, self.index + 1
        self.kept, ties = derivation.pruned(logits.decisions, logits.probabilities(), self.sizes[self.index])
        _warn_of_ties(ties, f"Pruning after stage {self.index}")
        self.context.supervisor.emit(
            "pruned", kept=self.kept, dropped=self.sizes[self.index - 1] - self.sizes[self.index]
        )
        self.earlier_steps = self.step
        del self.stage, logits
        host.release_memory()
        self.stage = self._new_stage()

    def _pick(self) -> Pick:
        return derivation.pick(self.stage.logits.decisions, self.stage.logits.probabilities())

    def _finish(self) -> Values:
        found = self._pick()
        decisions, probabilities = self.stage.logits.decisions, self.stage.logits.probabilities()
        state = {"model": self.stage.model.state_dict(), "probabilities": probabilities, "kept": self.kept}
        self.context.supervisor.keep("supernet", state | {"options": self.space.options | self.stages[self.index]})
        is_near_chance = fronts.warn_if_near_chance(self.stage.accuracy or 0, self.stage.scored_on)
        if not is_near_chance and all(max(row) < _FLAT * min(row) for row in probabilities.values()):
            fronts.warn_of_flat_scores()
        _warn_of_ties(found.ties, "The pick")
        for part in derivation.unlearned(decisions, found):
            log.warning(
                "The %s has no learned operation, only skips and pools. DARTS is known to drift that way: "
                "try another seed, or another method.",
                part,
            )
        if self.space.meter.fits(found.values):
            return found.values
        log.warning("The most probable network is over the limit, so the most probable one within it is picked.")
        options = {label: decision.values for label, decision in decisions.items()}
        try:
            return find_best(
                options,
                lambda values: derivation.log_probability(decisions, probabilities, values),
                300,
                0,
                self.space.meter.fits,
                Evolution,
            )
        except InputError:
            log.warning("None of the candidates that are left fits the limit, so a random network that does is picked.")
            return self.typical_pick(options)

    def findings(self, winner: Architecture) -> dict[str, Any]:
        return {"supernet_accuracy": self.stage.accuracy}

    def judge(self, kept: Callable[[], dict[str, Any]]) -> Judge:
        """A pick's score is the logarithm of its probability. A candidate that was pruned has a tenth of the least."""
        saved, known = kept(), self.stage.logits.decisions
        probabilities = dict(saved["probabilities"])
        for label, values in saved["kept"].items():
            row = dict(zip(values, probabilities.get(label, [1.0] * len(values))))
            probabilities[label] = [row.get(value, min(row.values()) / 10) for value in known[label].values]
        options = choices(hooks.path_supernet(self.space))
        return Judge(options, lambda pick: {"score": derivation.log_probability(known, probabilities, pick)})

    def state_dict(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "earlier_steps": self.earlier_steps,
            "kept": self.kept,
            "stage": self.stage.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.earlier_steps, self.kept = saved["earlier_steps"], saved["kept"]
        if saved["index"] != self.index:
            del self.stage
            host.release_memory()
            self.index = saved["index"]
            self.stage = self._new_stage()
        self.stage.load_state_dict(saved["stage"])


def _warn_of_ties(labels: list[str], what: str) -> None:
    if labels:
        log.warning("%s is a tie at %s: the order of the candidates decided, not the search.", what, listing(labels))
