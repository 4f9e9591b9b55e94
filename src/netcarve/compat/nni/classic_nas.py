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
    """Fix `model` to the running trial's candidate or, outside a search, to the first of every choice.

    The model keeps all its candidates, so that the next trial can use it too.
    """
    first: dict[str, Any] = {m.key: 0 for m in model.modules() if isinstance(m, LayerChoice)}
    first |= {m.key: [*range(m.n_chosen or m.n_candidates)] for m in model.modules() if isinstance(m, InputChoice)}
    for module in model.modules():  # trials may share one model
        vars(module).pop("mutator", None)
    fixed = FixedArchitecture(model, running[-1].candidate if running else first)
    fixed.reset()
    return fixed


def report_intermediate_result(metric: Any) -> None:
    """Ignore `metric`: the search reads only final results."""


def report_final_result(metric: Any) -> None:
    """Report the running trial's score. `metric` is a number, or a mapping with it as "default"; higher is better."""
    if running:
        running[-1].result = metric
