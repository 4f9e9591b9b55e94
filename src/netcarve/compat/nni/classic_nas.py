"""What a trial calls. `SPOSEvolution.run` runs the trials, in this process."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from netcarve.compat.nni.fixed import FixedArchitecture
from netcarve.compat.nni.mutables import InputChoice, LayerChoice


@dataclass
class Trial:
    candidate: dict[str, Any]
    result: Any = None


running: list[Trial] = []


def get_and_apply_next_architecture(model: nn.Module) -> FixedArchitecture:
    """The trial's candidate or, outside a search, the first of every choice. The model keeps all its candidates."""
    first: dict[str, Any] = {m.key: 0 for m in model.modules() if isinstance(m, LayerChoice)}
    first |= {m.key: [*range(m.n_chosen or m.n_candidates)] for m in model.modules() if isinstance(m, InputChoice)}
    for module in model.modules():  # trials may share one model
        vars(module).pop("mutator", None)
    fixed = FixedArchitecture(model, running[-1].candidate if running else first)
    fixed.reset()
    return fixed


def report_intermediate_result(metric: Any) -> None:
    """The search has no use for these."""


def report_final_result(metric: Any) -> None:
    if running:
        running[-1].result = metric
