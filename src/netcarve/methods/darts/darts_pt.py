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
from netcarve.models.space import Space, Values
from netcarve.training.evaluation import VALIDATION_PICTURES, evaluate_with_batch_stats, fixed_batches

log = logging.getLogger(__name__)
_ALL_DUE_AT = 0.8  # of the time for deciding, since a decision takes time too
_FEWEST_PICTURES = 32  # that measure a removal


class Masked(Logits):
    """A mask of zeros and ones multiplies each mixture, with no renormalising. A decided one replaces it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.sizes = {label: choice.candidate_count for label, choice in self.choices}
        self.masks: dict[str, list[float]] = {}
        self.decided: list[str] = []
        self._uploaded: dict[tuple, Tensor] = {}

    def mixtures(self) -> dict[str, Tensor]:
        mixtures = super().mixtures()
        for label, mask in self.masks.items():
            key = (*mask, self.ones.device)
            if key not in self._uploaded:
                self._uploaded[key] = self.ones.new_tensor(mask)
            weights = mixtures.get(label, 1)
            if label in self.decided:  # its row stays in the graph, so that an update always has a gradient
                mixtures[label] = self._uploaded[key] + 0 * weights
            else:
                mixtures[label] = self._uploaded[key] * weights
        return mixtures

    def probabilities(self) -> dict[str, list[float]]:
        """Return the probabilities, with half of each decided choice's mass moved to what was decided."""
        learnt = super().probabilities()
        for label in self.decided:
            learnt[label] = [(a + b) / 2 for a, b in zip(self.masks[label], learnt.get(label, self.masks[label]))]
        return learnt

    def get_extra_state(self) -> dict[str, Any]:
        return {"masks": dict(self.masks), "decided": list(self.decided)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.masks = dict(state["masks"])
        self.decided = list(state["decided"])


class DartsPt(Darts):
    """The decisions are spread over the last `deciding` of the periods, so the supernet heals between them."""

    defaults: ClassVar[Values] = {"deciding": 0.4}

    @classmethod
    def create_logits(cls, model: nn.Module, space: Space, options: Values) -> Logits:
        return Masked(model)

    def _create_stage(self) -> Bilevel:
        stage = super()._create_stage()
        self.masked = cast(Masked, stage.logits)
        labels = list(self.masked.sizes)
        labels = random.Random(self.context.seed).sample(labels, len(labels))
        self._order = sorted(labels, key=lambda label: bool(self.masked.decisions[label].inputs))
        stage.before_period = self._catch_up
        return stage

    def _catch_up(self) -> None:
        left = 1 - self.stage.trainer.fraction
        progress = 1 - left / max(self.options["deciding"], 1e-9)
        self._decide_until(math.floor(len(self._order) * progress / _ALL_DUE_AT))

    def _decide_until(self, count: int) -> None:
        masked = self.masked
        clock = self.stage.context.clock
        for label in self._order[len(masked.decided) : max(count, 0)]:
            if clock.timed and clock.fraction() >= 1:
                return
            masked.masks[label] = self._decide(label)
            masked.decided.append(label)
            self.context.supervisor.pause()

    def _decide(self, label: str) -> list[float]:
        """Return the mask that keeps the operation, or the inputs, that the supernet misses most."""
        decision = self.masked.decisions[label]
        mask = [1.0] * self.masked.sizes[label]
        if decision.inputs:
            while sum(mask) > (decision.chosen or math.ceil(len(mask) / 2)):
                left = [index for index, kept in enumerate(mask) if kept]
                missed_least = max(left, key=lambda index: self._score_without(label, mask, index))
                mask[missed_least] = 0.0
            return mask
        allowed = [index for index in range(len(mask)) if index not in decision.absent] or [0]
        missed_most = min(allowed, key=lambda index: self._score_without(label, mask, index))
        return [float(index == missed_most) for index in range(len(mask))]

    def _score_without(self, label: str, mask: list[float], removed: int) -> tuple[float, float]:
        """Return the validation accuracy and minus the loss, with one candidate masked out."""
        stage = self.stage
        context = stage.context
        # All such scoring together costs about a fifth of the training.
        count = round(0.6 * stage.step * context.recipe.batch_size / sum(self.masked.sizes.values()))
        count = min(max(count, _FEWEST_PICTURES), VALIDATION_PICTURES)
        self.masked.masks[label] = [0.0 if index == removed else kept for index, kept in enumerate(mask)]
        with torch.no_grad():
            self.masked.mix()
        batches = list(fixed_batches(context.validation, count, context.memory.micro_batch))
        (result,) = processes.team().first(lambda: evaluate_with_batch_stats(stage.model, context, [None], batches))
        return result.accuracy, -result.loss

    def _pick(self) -> Pick:
        self._decide_until(len(self._order))
        if left := len(self._order) - len(self.masked.decided):
            log.warning(
                "Time ran out, so %d of %d choices go by their logits, as in DARTS. Give more --time.",
                left,
                len(self._order),
            )
        return super()._pick()
