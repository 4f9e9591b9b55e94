"""P-DARTS (Chen et al., 2019)."""

import logging
import math
from typing import Any, ClassVar

from torch import nn

from netcarve.errors import InputError
from netcarve.methods.darts import derivation
from netcarve.methods.darts.derivation import Pick
from netcarve.methods.darts.method import Darts
from netcarve.models.hooks import keeps_labels
from netcarve.models.space import Space, Values
from netcarve.space import Architecture

log = logging.getLogger(__name__)


class PDarts(Darts):
    """Each stage is deeper and has fewer candidates. Skips are hindered by dropout, and capped at the end."""

    defaults: ClassVar[Values] = {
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

    @classmethod
    def stage_options(cls, space: Space, options: Values) -> list[dict[str, Any]]:
        super().stage_options(space, options)
        lists = {key: options[key] for key in ("add_layers", "add_channels", "skip_dropout", "keep") if options[key]}
        counts = {len(values) for values in lists.values()}
        if len(counts) > 1:
            given = "; ".join(f"{key} has {len(values)}" for key, values in lists.items())
            raise InputError(f"Each of these needs one value for each stage, but {given}.")
        if not all(0 <= rate < 1 for rate in options["skip_dropout"]):
            raise InputError(f"The dropout rates are {list(options['skip_dropout'])}. Each must be from 0 to below 1.")
        base = {**space.info.defaults, **space.info.progressive_start, **space.options}
        stages: list[dict[str, Any]] = [{} for _ in range(min(counts))]
        for key in ("layers", "channels"):
            if isinstance(base.get(key), int):
                for stage, added in zip(stages, options[f"add_{key}"]):
                    stage[key] = base[key] + added
            elif any(options[f"add_{key}"]):
                log.warning("The space's factory has no option %r, so the stages prune but do not grow.", key)
        if not all(keeps_labels(space, stage) for stage in stages):
            log.warning("The space has other labels when it is deeper, so the stages prune but do not grow.")
            return [{} for _ in stages]
        return stages

    @classmethod
    def stage_sizes(cls, model: nn.Module, options: Values) -> list[int]:
        (most,) = super().stage_sizes(model, options)
        stages = len(options["skip_dropout"])
        fewest = 3 if most > 3 else min(most, 2)
        shares = [(3 / 8) ** (index / max(stages - 1, 1)) for index in range(stages)]  # of 8: 8, 5 and 3
        sizes = list(options["keep"]) or [max(round(most * share), fewest) for share in shares]
        if sizes[0] != most or sizes[-1] < min(most, 2) or sizes != sorted(sizes, reverse=True):
            raise InputError(
                f"The stages cannot keep {sizes} candidates: the first has all {most}, none has more than the one "
                "before it, and the last needs two to choose from."
            )
        return sizes

    def skip_dropout(self, period: int) -> float:
        initial = self.options["skip_dropout"][self.index]
        periods = self.options["periods"]
        if period < self.options["warmup"]:
            return initial * ((periods - period - 1) / periods)
        return initial * math.exp(-0.2 * (period - self.options["warmup"]))

    def _picks_by_cap(self) -> dict[int | None, Pick]:
        return dict(derivation.capped(self.stage.logits.decisions, self.stage.logits.probabilities()))

    def _pick(self) -> Pick:
        self.context.supervisor.emit("capped", series=self._skip_series())
        cap = self.options["max_skips"]
        picks = list(self._picks_by_cap().values())
        for pick in picks:
            if len(derivation.skips(self.stage.logits.decisions, pick)) <= cap:
                return pick
        log.warning("The cap of %d skips cannot hold: some edges have no other candidate left.", cap)
        return picks[-1]

    def _skip_series(self) -> list[dict[str, Any]]:
        picks = self._picks_by_cap().items()
        return [{"max_skips": cap, "architecture": dict(self.space.resolve(pick.values))} for cap, pick in picks]

    def findings(self, winner: Architecture) -> dict[str, Any]:
        return super().findings(winner) | {"skip_series": self._skip_series()}
