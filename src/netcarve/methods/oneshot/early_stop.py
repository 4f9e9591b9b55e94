"""Scores many paths of one supernet quickly. `training.evaluation.evaluate` is its plain twin."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from netcarve.data.batches import Batch
from netcarve.engine import single_process
from netcarve.engine.snapshots import scratch_buffers
from netcarve.kernels import accelerated
from netcarve.methods.oneshot.prefixes import Prefixes
from netcarve.methods.scoreboard import Score, Scoreboard
from netcarve.space import Architecture
from netcarve.space.paths import labelled, select, selected
from netcarve.tasks import Task
from netcarve.training.evaluation import Evaluation, at_least_two, batch_norms, create_evaluator


def by_accuracy(evaluation: Evaluation) -> float:
    """Return the accuracy, with ties broken by the loss."""
    return evaluation.accuracy - 1e-7 * min(evaluation.loss, 100)


class EarlyStopScorer:
    """Scores a path a batch at a time, and stops once `finalists` others had a lower loss at the same point.

    The first partial score is of one validation batch under its own statistics, which needs no recalibration. Each
    later one is of all validation batches so far. The batches stay on the device, and paths that begin alike share
    the outputs of their first blocks. A score's `details` are its partial scores, as (accuracy, loss) pairs.

    Args:
        model: The supernet.
        task: What the labels mean.
        board: The scores of the other paths.
        calibration: Training pictures that recalibrate the batch norms.
        validation: The batches to score on.
        finalists: How many paths may lead at any point.
        cache_bytes: The most memory for shared outputs.
        value: Turns an evaluation into a score from 0 to 1.
        amp_mode: As for the engine.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        board: Scoreboard,
        calibration: Sequence[Tensor],
        validation: Sequence[Batch],
        finalists: int,
        cache_bytes: float,
        value: Callable[[Evaluation], float] = by_accuracy,
        amp_mode: str | None = None,
    ) -> None:
        self.model = model
        self.scoreboard = board
        self.calibration = calibration
        self.validation = validation
        self.finalists = finalists
        self.value = value
        self._choices = labelled(model)
        self._norms = batch_norms(model)
        self._first_batch = at_least_two(validation[0])
        self._evaluator = create_evaluator(model, task, amp_mode, model_fn=self._forward)
        pictures = len(validation[0][0]) + sum(map(len, calibration)) + sum(len(x) for x, _ in validation)
        self.prefixes = Prefixes(model, cache_bytes / pictures)
        self._batch_name: Hashable = None  # of the batch that is running
        self._batch_size = 0

    def in_order(self, paths: Iterable[Architecture]) -> list[Architecture]:
        """Sort paths so that neighbours begin alike."""
        return sorted(paths, key=lambda path: [repr(path[label]) for label, _ in self._choices])

    @contextmanager
    def running(self) -> Iterator[None]:
        """Prepare the model for `score`. It is as it was afterwards."""
        with ExitStack() as stack:
            for norm in self._norms:
                stack.callback(setattr, norm, "momentum", norm.momentum)
            stack.enter_context(scratch_buffers(self.model))
            stack.enter_context(selected(self.model, None))
            stack.enter_context(accelerated(self.model))
            stack.enter_context(self.prefixes.sharing())
            with single_process():
                self._step = stack.enter_context(self._evaluator.stepping())
            yield

    def score(self, path: Architecture) -> Score:
        select(self._choices, path)
        rivals = [score.details for score in self.scoreboard.scores.values()]
        partial_scores: list[tuple[float, float]] = []
        for index, evaluation in enumerate(self._partial_scores()):
            partial_scores.append((evaluation.accuracy, evaluation.loss))
            losses = [rival[index][1] for rival in rivals if len(rival) > index]
            ahead = sum(not loss > evaluation.loss for loss in losses)  # written so that all are ahead of NaN
            if ahead >= self.finalists:
                break
        is_complete = len(partial_scores) > len(self.validation)
        return Score(self.value(evaluation), evaluation.accuracy, evaluation.loss, is_complete, partial_scores)

    def _partial_scores(self) -> Iterator[Evaluation]:
        self._set_norms(training=True, momentum=0.0)
        yield Evaluation.from_totals(self._run("first", *self._first_batch))
        if self._norms:
            self._recalibrate()
        self._set_norms(training=False)
        totals = (self._run(index, x, y) for index, (x, y) in enumerate(self.validation))
        yield from map(Evaluation.from_totals, itertools.accumulate(totals))

    def _recalibrate(self) -> None:
        seen = 0
        for index, x in enumerate(self.calibration):
            seen += len(x)
            # This momentum makes the running statistics a mean over all pictures so far.
            self._set_norms(training=True, momentum=len(x) / seen)
            self._run(("calibration", index), x, None)

    def _set_norms(self, **attributes: Any) -> None:
        for norm in self._norms:
            vars(norm).update(attributes)  # a module's own setattr is slow

    def _run(self, name: Hashable, x: Tensor, y: Tensor | None) -> Tensor:
        self._batch_name = name
        self._batch_size = len(x)
        return self._step((x, y))

    def _forward(self, model: nn.Module, x: Tensor) -> Any:
        is_whole = len(x) == self._batch_size  # and not a piece of a batch that ran out of memory
        self.prefixes.begin(self._batch_name if is_whole else None, len(x))
        return model(x)
