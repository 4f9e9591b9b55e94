"""DARTS (Liu et al., 2019), PC-DARTS (Xu et al., 2020) and P-DARTS (Chen et al., 2019)."""

import logging
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from netcarve.data.batches import Feed
from netcarve.data.dataset import listing
from netcarve.engine import host
from netcarve.engine.placement import mode
from netcarve.errors import InputError
from netcarve.methods import derivation
from netcarve.methods.base import Method
from netcarve.methods.bilevel import Bilevel
from netcarve.methods.context import Context
from netcarve.methods.derivation import Pick
from netcarve.methods.relaxation import Logits
from netcarve.methods.searchers import find_best
from netcarve.methods.sgd import SGD
from netcarve.models.space import Space, Values
from netcarve.space import LayerChoice
from netcarve.space.checking import check_space
from netcarve.space.paths import choices, labelled, narrow

log = logging.getLogger(__name__)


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
            if space.name == "own":
                Logits(model)  # its refusals say more than a mismatch of shapes would
                check_space(model, space.task.input_shape, space.task.classes, mixed=True)
            if index:
                keep = cls.keeps(model, options)[index]
                layers = ((label, choice) for label, choice in labelled(model) if isinstance(choice, LayerChoice))
                narrow(model, {label: _bulkiest(choice, keep) for label, choice in layers})
            cls.logits(model, space, options).requires_grad_(False).mix(0.5 * bool(options.get("skip_dropout")))
            yield model

    @classmethod
    def keeps(cls, model: nn.Module, options: Values) -> list[int]:
        """How many candidates of each layer choice each stage has."""
        return [max((len(c.values) for _, c in labelled(model) if isinstance(c, LayerChoice)), default=1)]

    @classmethod
    def passes(cls, options: Values) -> float:
        return 1 + (0.8 if options["order"] == 1 else 3.6) * (1 - options["warmup"] / options["periods"])

    def skip_dropout(self, period: int) -> float:
        return 0.0

    def _halves(self) -> tuple[Feed, Feed]:
        """With a portion of one, the validation split trains the architecture."""
        train = self.context.train
        if self.options["portion"] == 1:
            return train, self.context.validation
        order = np.random.default_rng([self.context.seed, 5]).permutation(len(train))
        cut = min(max(int(self.options["portion"] * len(train)), 1), len(train) - 1)
        return train.take(order[:cut]), train.take(order[cut:])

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
            emit("probabilities", probabilities=self.stage.logits.probabilities())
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
        decisions, probabilities = self.stage.logits.decisions, self.stage.logits.probabilities()
        state = {"model": self.stage.model.state_dict(), "probabilities": probabilities, "kept": self.kept}
        self.context.supervisor.keep("supernet", state | {"options": self.space.options | self.stages[self.index]})
        found = self._pick()
        _warn_of_ties(found.ties, "The pick")
        for part in derivation.unlearned(decisions, found):
            log.warning(
                "The %s has no learned operation, only skips and pools. DARTS is known to drift that way: "
                "try another seed, or another method.",
                part,
            )
        if self.space.feasible(found.values):
            return found.values
        log.warning("The most probable network is over the limit, so the most probable one within it is picked.")
        options = {label: decision.values for label, decision in decisions.items()}
        try:
            return find_best(
                options,
                lambda values: derivation.log_probability(decisions, probabilities, values),
                300,
                0,
                self.space.feasible,
            )
        except InputError:
            log.warning("None of the candidates that are left fits the limit, so a random network that does is picked.")
            return self.space.typical()

    def findings(self) -> dict[str, Any]:
        return {"supernet_accuracy": self.stage.accuracy}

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


def _bulkiest(choice: LayerChoice, count: int) -> list[Any]:
    def bulk(pair: tuple[Any, nn.Module]) -> tuple[int, int]:
        return len(list(pair[1].modules())), sum(p.numel() for p in pair[1].parameters())

    return [value for value, _ in sorted(zip(choice.values, choice.candidates), key=bulk)[-count:]]


def _warn_of_ties(labels: list[str], what: str) -> None:
    if labels:
        log.warning("%s is a tie at %s: the order of the candidates decided, not the search.", what, listing(labels))


class PcDarts(Darts):
    """Only one in `partial` of the channels goes through an edge, and a node learns a weight for each edge."""

    defaults: ClassVar[Values] = {
        **Darts.defaults,
        "rate": 0.1,
        "final_rate": 0.0,
        "warmup": 15,
        "arch_rate": 6e-4,
        "partial": 4,
    }

    @classmethod
    def rebuilds(cls, space: Space, options: Values) -> list[dict[str, Any]]:
        super().rebuilds(space, options)
        if options["partial"] < 1:
            raise InputError("partial is the number of parts that the channels are cut into, so it is at least 1.")
        return [{"partial": options["partial"]} if "partial" in space.defaults else {}]

    @classmethod
    def logits(cls, model: nn.Module, space: Space, options: Values) -> Logits:
        """A space that cannot be built with partial channels has them masked, wherever a choice keeps its shape."""
        logits = Logits(model, weigh_edges=True)
        if "partial" not in space.defaults:

            def note(choice: Any, inputs: tuple, output: Any) -> None:
                keeps = len(inputs) == 1 and getattr(inputs[0], "shape", 0) == getattr(output, "shape", None)
                logits.shares[choice] = max(logits.shares.get(choice, 0), 1 / options["partial"] if keeps else 1)

            hooks = [c.register_forward_hook(note) for _, c in logits.choices if isinstance(c, LayerChoice)]
            with mode(model, training=False), torch.no_grad():
                logits.mix()
                model(torch.zeros(2, *space.task.input_shape))
            for hook in hooks:
                hook.remove()
        return logits


class PDarts(Darts):
    """Each stage is deeper and has fewer candidates. Skips are hindered by dropout, and capped at the end."""

    defaults: ClassVar[Values] = {
        **Darts.defaults,
        "final_rate": 0.0,
        "periods": 25,
        "warmup": 10,
        "arch_rate": 6e-4,
        "arch_clip": 5.0,
        "max_skips": 2,
        "add_layers": (0, 6, 12),
        "add_channels": (0, 0, 0),
        "skip_dropout": (0.1, 0.4, 0.7),
        "keep": (),
    }
    _FIRST_LAYERS = 5  # in the DARTS space

    @classmethod
    def rebuilds(cls, space: Space, options: Values) -> list[dict[str, Any]]:
        super().rebuilds(space, options)
        lists = {key: options[key] for key in ("add_layers", "add_channels", "skip_dropout", "keep") if options[key]}
        if len(counts := {len(values) for values in lists.values()}) > 1:
            given = "; ".join(f"{key} has {len(values)}" for key, values in lists.items())
            raise InputError(f"Each of these needs one value for each stage, but {given}.")
        if not all(0 <= rate < 1 for rate in options["skip_dropout"]):
            raise InputError(f"The dropout rates are {list(options['skip_dropout'])}. Each must be from 0 to below 1.")
        base = {**space.defaults, **({"layers": cls._FIRST_LAYERS} if space.name == "darts" else {}), **space.options}
        stages: list[dict[str, Any]] = [{} for _ in range(min(counts))]
        for key in ("layers", "channels"):
            if isinstance(base.get(key), int):
                for stage, added in zip(stages, options[f"add_{key}"]):
                    stage[key] = base[key] + added
            elif any(options[f"add_{key}"]):
                log.warning("The space's factory has no option %r, so the stages prune but do not grow.", key)
        if space.name == "own" and any(
            set(choices(space.supernet(**s))) != set(choices(space.supernet())) for s in stages
        ):
            log.warning("The space has other labels when it is deeper, so the stages prune but do not grow.")
            return [{} for _ in stages]
        return stages

    @classmethod
    def keeps(cls, model: nn.Module, options: Values) -> list[int]:
        (most,), stages = super().keeps(model, options), len(options["skip_dropout"])
        shares = [(3 / 8) ** (index / max(stages - 1, 1)) for index in range(stages)]  # of 8: 8, 5 and 3
        sizes = list(options["keep"]) or [max(round(most * share), min(most, 3 if most > 3 else 2)) for share in shares]
        if sizes[0] != most or sizes[-1] < min(most, 2) or sizes != sorted(sizes, reverse=True):
            raise InputError(
                f"The stages cannot keep {sizes} candidates: the first has all {most}, none has more than the one "
                "before it, and the last needs two to choose from."
            )
        return sizes

    def skip_dropout(self, period: int) -> float:
        first, periods, warmup = (
            self.options["skip_dropout"][self.index],
            self.options["periods"],
            self.options["warmup"],
        )
        return first * ((periods - period - 1) / periods if period < warmup else math.exp(-0.2 * (period - warmup)))

    def _series(self) -> dict[int | None, Pick]:
        return dict(derivation.capped(self.stage.logits.decisions, self.stage.logits.probabilities()))

    def _pick(self) -> Pick:
        decisions, series, cap = self.stage.logits.decisions, self._series(), self.options["max_skips"]
        self.context.supervisor.emit("capped", series=self.findings()["skip_series"])
        found = next((found for found in series.values() if len(derivation.skips(decisions, found)) <= cap), None)
        if found is None:
            log.warning("The cap of %d skips cannot hold: some edges have no other candidate left.", cap)
        return found or list(series.values())[-1]

    def findings(self) -> dict[str, Any]:
        series = [
            {"max_skips": cap, "architecture": dict(self.space.settle(p.values))} for cap, p in self._series().items()
        ]
        return super().findings() | {"skip_series": series}
