"""Scores many paths of one supernet quickly. `scoring.score` is its plain twin."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.data.batches import Batch
from netcarve.engine import processes, single_process
from netcarve.engine.snapshots import scratch_buffers
from netcarve.kernels import accelerated
from netcarve.methods.oneshot.prefixes import Prefixes
from netcarve.methods.scoring import Score, divided, judge, mean
from netcarve.space import Architecture
from netcarve.space.paths import labelled, select, selected

Laps = list[Score]  # of the heat, and then over the validation batches so far, after each of them


def by_accuracy(score: Score) -> float:
    """With ties broken by the loss."""
    return score.accuracy - 1e-7 * min(score.loss, 100)


class Race:
    """The batches stay on the device, paths share their first blocks, and a path that lags is not run further.

    A path begins with a heat: one validation batch, normalised by its own statistics, which needs no calibration.
    It lags once `finalists` others have had a lower loss at the same point.
    """

    def __init__(
        self,
        model: nn.Module,
        calibration: Sequence[Tensor],
        validation: Sequence[Batch],
        finalists: int,
        memory: float,
        amp_mode: str | None = None,
    ) -> None:
        self.model, self.calibration, self.validation, self.finalists = model, calibration, validation, finalists
        self.laps: dict[Architecture, Laps] = {}
        self.choices, self.amp_mode = labelled(model), amp_mode
        self.norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
        inputs = [validation[0][0], *calibration, *(x for x, _ in validation)]
        self._lane: tuple[Any, Any] = (None, None)  # the name of the batch that runs, and its pictures
        x, y = validation[0]
        self._heat = (x, y) if len(x) > 1 else (torch.cat([x, x]), torch.cat([y, y]))  # one picture has no variance
        self._room = memory / sum(map(len, inputs))

    def finished(self, path: Architecture) -> bool:
        return len(self.laps[path]) > len(self.validation)

    def scores(self, merit: Callable[[Score], float] = by_accuracy) -> dict[Architecture, float]:
        """`merit` is from 0 to 1. Every path that was dropped is below every one that was not."""
        return {path: merit(laps[-1]) - 2 * (not self.finished(path)) for path, laps in self.laps.items()}

    def in_order(self, paths: Iterable[Architecture]) -> list[Architecture]:
        """So that neighbours begin alike."""
        return sorted(paths, key=lambda path: [repr(path[label]) for label, _ in self.choices])

    @contextmanager
    def running(self) -> Iterator[Callable[[list[Architecture]], list[Architecture]]]:
        """Gives a function that takes one path for each process out of a list, scores those and returns them.

        The model is as it was afterwards.
        """
        self.prefixes = prefixes = Prefixes(self.model, self._room)

        def forward(model: nn.Module, x: Tensor) -> Any:
            name, whole = self._lane
            prefixes.begin(name if len(x) == len(whole) else None, len(x))  # not the pieces of one that did not fit
            return model(x)

        evaluator = judge(self.model, self.amp_mode, model_fn=forward)
        with ExitStack() as stack:
            for norm in self.norms:
                stack.callback(setattr, norm, "momentum", norm.momentum)
            for manager in (scratch_buffers, lambda model: selected(model, None), accelerated):
                stack.enter_context(manager(self.model))
            stack.enter_context(prefixes.sharing())
            with single_process():
                step = stack.enter_context(evaluator.stepping())
            yield lambda pending: self._next(pending, step)

    def _next(self, pending: list[Architecture], step: Callable[[Any], Any]) -> list[Architecture]:
        """Each process works down its own stretch of the list, whose paths begin alike."""
        count = min(len(pending), processes.team().size)
        paths = [pending[len(pending) * index // count] for index in range(count)]
        self.laps.update(divided(lambda path: self.laps.get(path) or self._run(path, step), paths))
        pending[:] = [path for path in pending if path not in paths]
        return paths

    def _set_norms(self, **attributes: Any) -> None:
        for norm in self.norms:
            vars(norm).update(attributes)

    def _run(self, path: Architecture, step: Callable[[Any], Any]) -> Laps:
        laps: Laps = []
        select(self.choices, path)
        for lap in self._laps(step):
            ahead = sum(len(other) > len(laps) and not other[len(laps)].loss > lap.loss for other in self.laps.values())
            laps.append(lap)
            if ahead >= self.finalists:
                break
        return laps

    def _laps(self, step: Callable[[Any], Any]) -> Iterator[Score]:
        def totals(name: Any, batch: Batch) -> Tensor:
            self._lane = (name, batch[0])
            return step(batch)

        self._set_norms(training=True, momentum=0.0)
        yield mean(totals("heat", self._heat))
        seen = 0
        for index, x in enumerate(self.calibration if self.norms else ()):
            self._lane = (("calibration", index), x)
            self._set_norms(training=True, momentum=len(x) / (seen := seen + len(x)))
            step((x, None))
        self._set_norms(training=False)
        for sums in itertools.accumulate(totals(index, batch) for index, batch in enumerate(self.validation)):
            yield mean(sums)
