"""Carves a network out of pretrained weights, and fine-tunes it.

The weights are a supernet that is trained already. So candidates are judged by a linear probe, and the winner's
probe becomes its classifier.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from netcarve.engine import host
from netcarve.errors import InputError
from netcarve.methods import fronts
from netcarve.methods.confirming import confirmed
from netcarve.methods.context import Context, Judge
from netcarve.methods.fixed import NO_SEARCH, TrainOne
from netcarve.methods.probe import Probe, pictures_for, probe
from netcarve.methods.scoring import Score, divided
from netcarve.methods.training import Training
from netcarve.models.resnet.space import ResNetSpace
from netcarve.models.space import Values
from netcarve.space import Architecture, extract

SEARCH_SHARE = 0.12  # of the budget
_RATE = 0.03  # of the recipe's: 0.0015 in a run of 400 steps
_GUESS, _SIZE = 0.5, 0.03  # what the guess of a cut's harm, and twice the MACs, count against the probe's error


def for_tuning(network: nn.Module, space: ResNetSpace, architecture: Values) -> nn.Module:
    """The first layers suit any picture. Left alone they need no backward pass, unless a cut has to heal."""
    is_whole = all(architecture[label] == space.whole[label] for label in ("stage1.depth", "stage1.width"))
    for name in ("stem", "stage1")[: 1 + (is_whole and architecture["stages"] > 1)]:
        network.get_submodule(name).requires_grad_(False)
    return network


class _Tuning(Training):
    def _optimizer(self) -> torch.optim.Optimizer:
        moving = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return torch.optim.Adam([{"params": moving, "lr_scale": _RATE}], betas=(0.9, 0.99), fused=True)


class FineTune(TrainOne):
    space: ResNetSpace
    trainer, reports, calibration = _Tuning, 4, 512

    def _first_model(self) -> nn.Module:
        return for_tuning(self._network(), self.space, self.architecture)


class Transfer:
    def __init__(self, context: Context, space: ResNetSpace, shortlist: Sequence[Architecture]) -> None:
        self.context, self.space, self.shortlist = context, space, shortlist
        self.architecture, self.began = shortlist[0], 0.0
        self.probes: dict[Architecture, Probe] = {}
        self.winner: FineTune | None = None

    @property
    def phase(self) -> str:
        return self.winner.phase if self.winner else "search"

    @property
    def step(self) -> int:
        return self.winner.step if self.winner else 0

    def run(self) -> nn.Module:
        if self.winner is None:
            self._search()
        assert self.winner
        return self.winner.run()

    def _search(self) -> None:
        context, space, supervisor = self.context, self.space, self.context.supervisor
        supervisor.emit("phase", phase=self.phase)
        with torch.random.fork_rng(devices=[]):
            supernet: Any = space.supernet() if len(self.shortlist) > 1 else None

        def measure(path: Architecture) -> Probe:
            with torch.random.fork_rng(devices=[]):
                network: Any = extract(supernet, path) if supernet else space.network(path)
            return probe(network[:-1], context, space.shapes.classes)

        while waiting := [path for path in self.shortlist if path not in self.probes]:
            if self.probes and context.clock.timed and context.clock.fraction(0) >= SEARCH_SHARE:
                break
            for path, found in divided(measure, waiting[: context.runtime.processes]).items():
                self.probes[path] = found
                supervisor.emit("candidate", **self._entry(path), loss=found.error, split="train")
            supervisor.pause()
        supernet = None
        host.release_memory()
        if len(self.shortlist) > 1:
            scores = [Score(found.accuracy, found.error) for found in self.probes.values()]
            fronts.warn_if_uninformative(
                scores, context.train.some(pictures_for(space.shapes.classes, len(context.train)))
            )
            self.architecture = confirmed(context, space, sorted(self.probes, key=self._drawback))
        if self.architecture not in self.probes:
            self.probes |= divided(measure, [self.architecture])
        self.began = min(context.clock.fraction(0), 0.9)
        head = self._begin_tuning().training.model.get_submodule("head")
        head.load_state_dict({key: getattr(self.probes[self.architecture], key) for key in ("weight", "bias")})
        if len(self.probes) > 1:
            supervisor.emit("winner", **self._entry(self.architecture), candidates=len(self.probes))
        supervisor.save()

    def _drawback(self, path: Architecture) -> float:
        return self._error(path, self.probes[path]) + _SIZE * math.log2(self.space.cost(path).macs)

    def _error(self, path: Architecture, found: Probe) -> float:
        return found.error + _GUESS * self.space.harm(path)

    def _begin_tuning(self) -> FineTune:
        self.winner = FineTune(self.context.part(self.began, 1), self.space, self.architecture)
        self.winner.phase = "finish"
        return self.winner

    def _entry(self, path: Architecture) -> dict[str, Any]:
        found = self.probes[path]
        return fronts.entry(list(self.probes).index(path), self.space, path, found.accuracy, -self._error(path, found))

    def findings(self) -> dict[str, Any]:
        front = fronts.front(
            map(self._entry, self.probes), self.space, self.architecture, lambda one: 0.01 - one["score"]
        )
        return {"front": front, "candidates": len(self.probes)}

    def judge(self, kept: Any) -> Judge:
        if len(self.shortlist) == 1:
            raise InputError(NO_SEARCH)

        def opinion(pick: Architecture) -> dict[str, float]:
            network: Any = self.space.network(pick)
            found = probe(network[:-1], self.context, self.space.shapes.classes)
            return {"score": -self._error(pick, found), "supernet_accuracy": found.accuracy}

        return Judge(self.space.values, opinion)

    def state_dict(self) -> dict[str, Any]:
        probes = [(dict(path), *found) for path, found in self.probes.items()]
        return {"probes": probes, "began": self.began, "winner": self.winner and self.winner.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.probes = {Architecture(values): Probe(*found) for values, *found in saved["probes"]}
        if winner := saved["winner"]:
            self.architecture, self.began = Architecture(winner["architecture"]), saved["began"]
            self._begin_tuning().load_state_dict(winner)
