"""The commands as Python functions. They raise rather than exit, and leave PyTorch's settings as they were."""

from netcarve.api.deciding import calibrate, compare
from netcarve.api.jobs import resume, search, train, update
from netcarve.api.run import Run, evaluate, inspect, open_run, predict
from netcarve.api.shipping import export_run, report_run, verify_run
from netcarve.api.tools import benchmark, doctor, profile

__all__ = [
    "Run",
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
