"""DARTS (Liu et al., 2019), and the stages that its successors run."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import nn

from netcarve.data.batches import Feed
from netcarve.data.names import listing
from netcarve.engine import host
from netcarve.errors import InputError
from netcarve.methods import fronts
from netcarve.methods.base import Method
from netcarve.methods.darts import derivation
from netcarve.methods.darts.bilevel import Bilevel
from netcarve.methods.darts.derivation import Pick
from netcarve.methods.darts.relaxation import Logits, Probabilities, bulkiest, decisions
from netcarve.methods.plan import Plan, Problem, Workload
from netcarve.methods.searchers import Evolution, find_best
from netcarve.models.hooks import require_mixable
from netcarve.models.space import Space, Values
from netcarve.space import Architecture, LayerChoice
from netcarve.space.paths import labelled, narrow
from netcarve.training.context import Context
from netcarve.training.epochs import SGD_DEFAULTS
from netcarve.training.profiler import Profiler, weight_bytes

log = logging.getLogger(__name__)
_FLAT = 1.02  # a choice has learnt nothing if its highest probability is under this many times its lowest


def _layer_choices(model: nn.Module) -> list[tuple[str, LayerChoice]]:
    return [(label, choice) for label, choice in labelled(model) if isinstance(choice, LayerChoice)]


class Darts(Method):
    """Runs one stage. Subclasses may run more, each of which starts afresh with the candidates that are left."""

    default_space = "darts"
    defaults: ClassVar[Values] = {
        **SGD_DEFAULTS,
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
    search_share = 0.5
    searcher = None
    phase = "supernet"

    @classmethod
    def stage_options(cls, space: Space, options: Values) -> list[dict[str, Any]]:
        """Return, for each stage, the options with which its supernet is built."""
        if options["order"] not in (1, 2) or not 0 < options["portion"] <= 1:
            raise InputError("The order must be 1 or 2, and the portion that trains the weights from above 0 to 1.")
        if options["warmup"] >= options["periods"]:
            raise InputError(
                f"A warm-up of {options['warmup']} leaves none of a stage's {options['periods']} epochs to train "
                "the architecture. Shorten the warm-up, or lengthen the stage."
            )
        return [{}]

    @classmethod
    def stage_sizes(cls, model: nn.Module, options: Values) -> list[int]:
        """Return, for each stage, how many candidates a layer choice has."""
        return [max((len(choice.values) for _, choice in _layer_choices(model)), default=1)]

    @classmethod
    def create_logits(cls, model: nn.Module, space: Space, options: Values) -> Logits:
        return Logits(model)

    @classmethod
    def plan(cls, problem: Problem, profiler: Profiler) -> Plan:
        plan = super().plan(problem, profiler)
        if problem.options["order"] == 2:
            plan.precision = "fp32"  # its finite differences are smaller than the rounding of bfloat16
        return plan

    @classmethod
    def passes(cls, options: Values) -> float:
        per_update = 0.8 if options["order"] == 1 else 3.6  # of the logits
        return 1 + per_update * (1 - options["warmup"] / options["periods"]) / max(options["arch_every"], 1)

    @classmethod
    def search_networks(cls, space: Space, options: Values) -> Iterator[nn.Module]:
        skip_dropout = 0.5 if options.get("skip_dropout") else 0.0  # its masks take memory too
        for index, changes in enumerate(cls.stage_options(space, options)):
            model = space.supernet(**changes)
            decisions(model)  # its refusals say more than a mismatch of shapes would
            require_mixable(space, model)
            if index:
                size = cls.stage_sizes(model, options)[index]
                narrow(model, {label: bulkiest(choice, size) for label, choice in _layer_choices(model)})
            cls.create_logits(model, space, options).requires_grad_(False).mix(skip_dropout)
            yield model

    @classmethod
    def _workload(cls, network: nn.Module, options: Values) -> Workload:
        virtual_step = 2 * weight_bytes(network) if options["order"] == 2 else 0
        return Workload(network, super()._workload(network, options).extra_bytes + virtual_step)

    def __init__(self, space: Space, context: Context, options: Values) -> None:
        super().__init__(space, context, options)
        self.stages = self.stage_options(space, options)
        self.feeds = self._split_training_pictures()
        self.index = 0  # of the stage
        self.earlier_steps = 0
        self.kept: dict[str, tuple] = {}  # the candidates that pruning has left
        self.probabilities: Probabilities = {}  # that the search ended with
        self.stage = self._create_stage()

    def skip_dropout(self, period: int) -> float:
        return 0.0

    def _split_training_pictures(self) -> tuple[Feed, Feed]:
        """Return the pictures for the weights and for the logits. With a portion of one, those are the two splits."""
        train = self.context.train
        if self.options["portion"] == 1:
            return train, self.context.validation
        rows = np.random.default_rng([self.context.seed, 5]).permutation(np.unique(train.split.rows))
        cut = min(max(int(self.options["portion"] * len(rows)), 1), len(rows) - 1)
        is_for_weights = np.isin(train.split.rows, rows[:cut])  # a balanced feed repeats some rows
        return train.take(is_for_weights), train.take(~is_for_weights)

    def _create_stage(self) -> Bilevel:
        model = self.space.supernet(**self.stages[self.index])
        self.sizes = self.stage_sizes(model, self.options)
        narrow(model, self.kept)
        count = len(self.stages)
        context = self.context.part(self.index / count, (self.index + 1) / count, stage=self.index)
        logits = self.create_logits(model, self.space, self.options)
        return Bilevel(model, logits, context, self.feeds, self.options, self.skip_dropout)

    def _enter_stage(self, index: int) -> None:
        del self.stage
        host.release_memory()
        self.index = index
        self.stage = self._create_stage()

    @property
    def step(self) -> int:
        return self.earlier_steps + self.stage.step

    def search(self) -> Sequence[Architecture]:
        self.context.supervisor.emit("phase", phase=self.phase)
        self._run_stage()
        while self.index + 1 < len(self.stages):
            self._prune()
            self._run_stage()
        pick = self._pick()
        self.probabilities = self.stage.logits.probabilities()
        state = {"model": self.stage.model.state_dict(), "probabilities": self.probabilities, "kept": self.kept}
        self.context.supervisor.save_supernet(state | {"options": self.space.options | self.stages[self.index]})
        self._warn_about(pick)
        return [pick.values if self.space.meter.fits(pick.values) else self._likeliest_within_limits()]

    def _run_stage(self) -> None:
        emit = self.context.supervisor.emit
        stage = self.stage
        emit(
            "stage",
            stage=self.index + 1,
            stages=len(self.stages),
            options=self.stages[self.index],
            weights=sum(weight.numel() for weight in stage.weights),
            logits=sum(row.numel() for row in stage.rows),
            candidates=self.sizes[self.index],
        )
        stage.fit()
        values = {label: decision.values for label, decision in stage.logits.decisions.items() if not decision.inputs}
        emit("probabilities", probabilities=stage.logits.probabilities(), values=values)

    def _prune(self) -> None:
        """Drop each layer choice's least probable candidates, and begin the next stage with the others."""
        size, next_size = self.sizes[self.index : self.index + 2]
        self.kept, ties = derivation.pruned(self.stage.logits.decisions, self.stage.logits.probabilities(), next_size)
        _warn_of_ties(ties, f"Pruning after stage {self.index + 1}")
        self.context.supervisor.emit("pruned", kept=self.kept, dropped=size - next_size)
        self.earlier_steps = self.step
        self._enter_stage(self.index + 1)

    def _pick(self) -> Pick:
        return derivation.pick(self.stage.logits.decisions, self.stage.logits.probabilities())

    def _warn_about(self, pick: Pick) -> None:
        is_near_chance = fronts.warn_if_near_chance(self.stage.accuracy or 0, self.context.task, self.stage.validation)
        if not is_near_chance and all(max(row) < _FLAT * min(row) for row in self.probabilities.values()):
            fronts.warn_of_flat_scores()
        _warn_of_ties(pick.ties, "The pick")
        for part in derivation.unlearned(self.stage.logits.decisions, pick):
            log.warning(
                f"The {part} has no learned operation, only skips and pools. DARTS is known to drift that way: "
                "try another seed, or another method."
            )

    def _likeliest_within_limits(self) -> Architecture:
        log.warning("The most probable network is over the limit, so the most probable one within it is picked.")
        options = {label: decision.values for label, decision in self.stage.logits.decisions.items()}
        try:
            return find_best(options, self.score, evaluations=300, feasible=self.space.meter.fits, searcher=Evolution)
        except InputError:
            log.warning("None of the candidates that are left fits the limit, so a random network that does is picked.")
            return self._baseline_candidate(options)

    def score(self, candidate: Architecture) -> float:
        return derivation.log_probability(self.stage.logits.decisions, self.probabilities, candidate)

    def restore_search(self) -> None:
        """Load the last stage's probabilities. A candidate that was pruned gets a tenth of the least."""
        saved = self.context.load_supernet()
        probabilities = dict(saved["probabilities"])
        for label, values in saved["kept"].items():
            row = dict(zip(values, probabilities.get(label, [1.0] * len(values))))
            all_values = self.stage.logits.decisions[label].values
            probabilities[label] = [row.get(value, min(row.values()) / 10) for value in all_values]
        self.probabilities = probabilities

    def findings(self, winner: Architecture) -> dict[str, Any]:
        return {"supernet_accuracy": self.stage.accuracy}

    def state_dict(self) -> dict[str, Any]:
        progress = {"index": self.index, "earlier_steps": self.earlier_steps, "kept": self.kept}
        return super().state_dict() | progress | {"stage": self.stage.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.earlier_steps = saved["earlier_steps"]
        self.kept = saved["kept"]
        if saved["index"] != self.index:
            self._enter_stage(saved["index"])
        self.stage.load_state_dict(saved["stage"])


def _warn_of_ties(labels: list[str], what: str) -> None:
    if labels:
        log.warning("%s is a tie at %s: the order of the candidates decided, not the search.", what, listing(labels))
