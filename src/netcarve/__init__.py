"""netcarve finds, trains and exports the best image network for your data and your latency or size limit."""

# This module imports nothing until a name is used. PyTorch takes seconds to load, which `netcarve --help` must not wait
# for, and until `cli.main` runs, Ctrl-C ends in a traceback.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from netcarve.api import (
        Run,
        benchmark,
        calibrate,
        compare,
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
        update,
        verify_run,
    )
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
    "calibrate",
    "compare",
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
    "update",
    "verify_run",
]


def __getattr__(name: str) -> "Any":
    import importlib

    if name == "__version__":
        return importlib.import_module("netcarve.version").VERSION
    if name in __all__:
        errors = importlib.import_module("netcarve.errors")
        return getattr(errors if hasattr(errors, name) else importlib.import_module("netcarve.api"), name)
    if name in ("engine", "errors", "kernels", "methods", "models", "schedules", "space", "tasks", "version"):
        return importlib.import_module(f"netcarve.{name}")
    raise AttributeError(f"module 'netcarve' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
