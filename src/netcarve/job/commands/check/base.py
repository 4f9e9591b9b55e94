"""What every check is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from netcarve.engine.runtime import Runtime


@dataclass(frozen=True)
class Bench:
    """The runtime that a run on this device would have, a folder to work in, and whether to do only a little."""

    runtime: Runtime
    folder: Path
    is_quick: bool

    @property
    def device(self) -> torch.device:
        return torch.device(self.runtime.device)


class Outcome(NamedTuple):
    """`passed` is None for a measurement that has no right value, and for a check that this device does not allow."""

    passed: bool | None
    summary: str
    figures: dict[str, Any]


Check = tuple[str, Callable[[], Outcome]]  # with its name
