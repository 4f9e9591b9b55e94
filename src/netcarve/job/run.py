"""The contents of a finished run folder. The public `netcarve.Run` adds the commands to this."""

import functools
import os
from pathlib import Path
from typing import Any

from torch import nn

from netcarve import storage
from netcarve.errors import InputError
from netcarve.export.bundle import load_model
from netcarve.job.folder import RunFolder
from netcarve.space import Architecture
from netcarve.storage.schemas import RESULT


class Run:
    """A finished run folder. Opening one runs none of its files."""

    def __init__(self, path: str | os.PathLike[str], _result: dict[str, Any] | None = None) -> None:
        folder = RunFolder(path)
        if not (_result or folder.finished):  # a process on another machine may not see the folder
            folder.require_started()
            raise InputError(f"The run in {folder} is not finished. Carry on with `netcarve resume {folder.quoted}`.")
        self.path: Path = folder.path
        self.absolute_path = folder.path.absolute()  # the working directory may change
        self.result: dict[str, Any] = _result or storage.read(folder.result, RESULT)
        self.architecture = Architecture(self.result["architecture"])
        self.accuracy: dict[str, float] = {name: self.result["accuracy"][name] for name in ("validation", "test")}
        self.classes: list[str] = self.result["classes"]
        self.macs: int = self.result["macs"]
        self.params: int = self.result["params"]
        self.latency_ms: float | None = self.result["latency_ms"]
        self.front: list[dict[str, Any]] = self.result["front"]
        self.warnings: list[str] = self.result["warnings"]

    @functools.cached_property
    def model(self) -> nn.Module:
        """The trained network, on the CPU and in eval mode: N x C x H x W floats in 0..1 to class scores."""
        self.require_model()
        return load_model(RunFolder(self.absolute_path).model)

    def require_model(self) -> None:
        """Raise `InputError` if the run ended with its search, and so has no trained network."""
        if not self.result.get("trained", True):
            raise InputError(
                f"The run in {self.path} stopped at its pick, so it has no model. Train one with "
                f"`netcarve train DATA --arch {RunFolder(self.path).quoted}`."
            )

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, accuracy={self.accuracy}, macs={self.macs}, params={self.params})"
