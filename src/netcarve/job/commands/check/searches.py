"""Runs a short search by each family of methods, and one that is interrupted and resumed."""

import functools
import signal
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from netcarve.flags import SEARCH_FLAGS, with_defaults
from netcarve.job.commands.check.base import Bench, Check, Outcome
from netcarve.job.journal import Listener
from netcarve.job.request import make_request
from netcarve.job.run import Run
from netcarve.job.runner import Job

_SIDE, _CLASSES, _PICTURES = 16, 3, 600
_LEAST_ACCURACY = 0.8  # every method gets nearly all right, and guessing a third
_STOPS = (3, 30)  # the pauses, from the start and from each resumption, at which the run is interrupted
_CELLS = {"layers": 3, "channels": 4, "nodes": 2}
_NB201 = {"space": "nb201", "options": {"channels": 8, "cells": 1, "search_channels": 8, "search_cells": 1}}
_SEARCHES: dict[str, dict[str, Any]] = {
    "carve": {"max_macs": "500k"},
    "spos": {"space": "macro", "max_macs": "5M"},
    "sandwich": {"max_macs": "500k"},
    "enas": _NB201,
    "darts": _NB201,
    "pdarts": {"max_macs": "1M", "options": {**_CELLS, "add_layers": [0, 1, 2]}},
    "gdas": {"space": "macro", "max_macs": "5M"},
    "naswot": {"space": "macro", "max_macs": "5M"},
    "transfer": {"max_macs": "300k"},
}


def checks(bench: Bench) -> Iterator[Check]:
    for method in ("carve",) if bench.is_quick else _SEARCHES:
        yield f"search: {method}", functools.partial(_learns, method, bench)
    yield "exact resume", functools.partial(_resumes, bench)


def _bars_and_blocks() -> tuple[np.ndarray, np.ndarray]:
    """Return noise with a bar across, a bar down or a block in it, which any working network learns to tell apart."""
    rng = np.random.default_rng(0)
    pictures = rng.integers(0, 60, (_PICTURES, _SIDE, _SIDE, 3), np.uint8)
    labels = np.arange(_PICTURES) % _CLASSES
    for picture, label in zip(pictures, labels):
        top, left = rng.integers(_SIDE - 3, size=2)
        picture[[np.s_[top, :], np.s_[:, left], np.s_[top : top + 4, left : left + 4]][label]] = 255
    return pictures, labels


def _network_to_cut(input_shape: tuple[int, int, int], classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((input_shape[0], 16, 1), (16, 32, 2), (32, 32, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))


def _search(method: str, bench: Bench, name: str, listener: Listener | None = None) -> Run:
    flags = {"method": method, "epochs": 12, "device": bench.runtime.device, "near_duplicates": False}
    flags |= _SEARCHES[method] | ({"model": _network_to_cut} if method == "transfer" else {})
    request = make_request(_bars_and_blocks(), None, **with_defaults(flags, SEARCH_FLAGS))
    return Job(listener).start(request, bench.folder / name, "auto", False)


def _learns(method: str, bench: Bench) -> Outcome:
    result = _search(method, bench, method).result
    accuracy = result["accuracy"]["test"]
    figures = {"accuracy": accuracy, "warnings": result["warnings"]}
    return Outcome(accuracy >= _LEAST_ACCURACY, f"{accuracy:.0%} of easy pictures right", figures)


def _resumes(bench: Bench) -> Outcome:
    if threading.current_thread() is not threading.main_thread():
        return Outcome(None, "only the main thread can be interrupted", {})
    interruptions = 0
    for stop in _STOPS:
        pauses: list[Any] = []
        try:
            _search("carve", bench, "interrupted", functools.partial(_interrupt_at, stop, pauses))
        except KeyboardInterrupt:
            if len(pauses) < stop:  # it was the user's
                raise
            interruptions += 1
    runs = _search("carve", bench, "carve"), _search("carve", bench, "interrupted")
    whole, resumed = ((run.path / "model" / "model.safetensors").read_bytes() for run in runs)
    summary = f"{'the same' if whole == resumed else 'other'} weights after {interruptions} interruptions"
    return Outcome(whole == resumed and interruptions == len(_STOPS), summary, {"interruptions": interruptions})


def _interrupt_at(stop: int, pauses: list[Any], event: dict[str, Any]) -> None:
    if event["event"] == "progress":
        pauses.append(event)
        if len(pauses) == stop:
            signal.raise_signal(signal.SIGINT)
