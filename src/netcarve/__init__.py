"""netcarve finds, trains and exports the best image network for your data and your latency or size limit."""

import importlib
from typing import TYPE_CHECKING, Any

from netcarve.errors import (
    Diverged,
    InputError,
    NetcarveError,
    OutOfMemory,
    ProcessLost,
    StorageError,
    UnreadablePictures,
)
from netcarve.version import VERSION as __version__

if TYPE_CHECKING:
    from netcarve.api import (
        Run,
        benchmark,
        doctor,
        evaluate,
        export_run,
        inspect,
        open_run,
        predict,
        profile,
        report_run,
        resume,
        search,
        train,
        verify_run,
    )

__all__ = [
    "Diverged",
    "InputError",
    "NetcarveError",
    "OutOfMemory",
    "ProcessLost",
    "Run",
    "StorageError",
    "UnreadablePictures",
    "__version__",
    "benchmark",
    "doctor",
    "evaluate",
    "export_run",
    "inspect",
    "open_run",
    "predict",
    "profile",
    "report_run",
    "resume",
    "search",
    "train",
    "verify_run",
]


def __getattr__(name: str) -> Any:
    """Import on first use: PyTorch takes seconds to load, and `netcarve --help` must not wait for it."""
    if name in __all__:
        return getattr(importlib.import_module("netcarve.api"), name)
    if name in ("engine", "methods", "models", "schedules", "space", "tasks"):
        return importlib.import_module(f"netcarve.{name}")
    raise AttributeError(f"module 'netcarve' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
