"""DARTS-PT (Wang et al., 2021): the pick goes by what the supernet would miss most, not by the size of its logits."""

import logging
import math
import random
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from netcarve.engine import processes
from netcarve.methods.darts.bilevel import Bilevel
from netcarve.methods.darts.derivation import Pick
from netcarve.methods.darts.method import Darts
from netcarve.methods.darts.relaxation import Logits
from netcarve.methods.scoring import SCORED, batches, glanced
from netcarve.models.space import Space, Values

log = logging.getLogger(__name__)
_BY = 0.8  # of the time for deciding, all are due: a decision takes time too
_FEWEST = 32  # pictures that judge a removal


class Masked(Logits):
    """A mask of zeros and ones multiplies each mixture, with no renormalising. A decided one replaces it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.sizes = {label: choice.candidate_count for label, choice in self.choices}
        self.masks: dict[str, list[float]] = {}
        self.decided: list[str] = []
        self._uploaded: dict[tuple, Tensor] = {}

    def mixtures(self) -> dict[str, Tensor]:
        found = super().mixtures()
        for label, mask in self.masks.items():
            if (key := (*mask, self.ones.device)) not in self._uploaded:
                self._uploaded[key] = self.ones.new_tensor(mask)
            weights = found.get(label, 1)  # a decided row stays in the graph, so that an update always has one
            found[label] = self._uploaded[key] + 0 * weights if label in self.decided else self._uploaded[key] * weights
        return found

    def probabilities(self) -> dict[str, list[float]]:
        """Half of each decided choice's goes to what was decided."""
        learnt = super().probabilities()
        for label in self.decided:
            learnt[label] = [(a + b) / 2 for a, b in zip(self.masks[label], learnt.get(label, self.masks[label]))]
        return learnt

    def get_extra_state(self) -> dict[str, Any]:
        return {"masks": dict(self.masks), "decided": list(self.decided)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.masks, self.decided = dict(state["masks"]), list(state["decided"])


class DartsPt(Darts):
    """The decisions are spread over the last `deciding` of the periods, so the supernet heals between them."""

    defaults: ClassVar[Values] = {**Darts.defaults, "deciding": 0.4}

    @classmethod
    def logits(cls, model: nn.Module, space: Space, options: Values) -> Logits:
        return Masked(model)

    def _new_stage(self) -> Bilevel:
        stage = super()._new_stage()
        self.masked = cast(Masked, stage.logits)
        labels = list(self.masked.sizes)
        labels = random.Random(self.context.seed).sample(labels, len(labels))
        self._order = sorted(labels, key=lambda label: bool(self.masked.decisions[label].inputs))
        stage.before_period = self._catch_up
        return stage

    def _catch_up(self) -> None:
        left = 1 - self.stage.context.clock.fraction(self.stage.step)
        self._decide_until(math.floor(len(self._order) * (1 - left / max(self.options["deciding"], 1e-9)) / _BY))

    def _decide_until(self, count: int) -> None:
        masked, clock = self.masked, self.stage.context.clock
        for label in self._order[len(masked.decided) : max(count, 0)]:
            if clock.timed and clock.fraction(0) >= 1:
                return
            decision, mask = masked.decisions[label], [1.0] * masked.sizes[label]
            if decision.inputs:  # drop the input that is missed least, until few enough are left
                while sum(mask) > (decision.chosen or math.ceil(len(mask) / 2)):
                    left = [place for place, kept in enumerate(mask) if kept]
                    mask[max(left, key=lambda place: self._without(label, mask, place))] = 0.0
            else:
                places = [place for place in range(len(mask)) if place not in decision.absent] or [0]
                missed = min(places, key=lambda place: self._without(label, mask, place))
                mask = [float(place == missed) for place in range(len(mask))]
            masked.masks[label] = mask
            masked.decided.append(label)
            self.context.supervisor.pause()

    def _without(self, label: str, mask: list[float], place: int) -> tuple[float, float]:
        """Validation accuracy, with ties broken by the loss. All such scoring costs about a fifth of the training."""
        stage, context = self.stage, self.stage.context
        removals = sum(self.masked.sizes.values())
        count = min(max(round(0.6 * stage.step * context.recipe.batch_size / removals), _FEWEST), SCORED)
        self.masked.masks[label] = [kept * (index != place) for index, kept in enumerate(mask)]
        with torch.no_grad():
            self.masked.mix()
        parts = list(batches(context.validation, count, context.memory.micro_batch))
        (score,) = processes.team().first(lambda: glanced(stage.model, context, [None], parts))
        return score.accuracy, -score.loss

    def _pick(self) -> Pick:
        self._decide_until(len(self._order))
        if left := len(self._order) - len(self.masked.decided):
            log.warning(
                "Time ran out, so %d of %d choices go by their logits, as in DARTS. Give more --time.",
                left,
                len(self._order),
            )
        return super()._pick()
