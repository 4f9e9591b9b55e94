"""Stands between a pipeline and its folder: progress, checkpoints, interruptions and audits."""

import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from netcarve import storage
from netcarve.engine import Audit, Checkpoints, Engine, Events, audit_transfers, processes
from netcarve.engine.checkpoints import load_state, save_state
from netcarve.engine.nested import map_tensors
from netcarve.engine.recovery import is_out_of_memory
from netcarve.errors import InputError
from netcarve.job.folder import RunFolder
from netcarve.job.journal import Journal
from netcarve.job.settings import Settings
from netcarve.methods.auto.selection import Selection
from netcarve.methods.pipeline import Pipeline
from netcarve.storage.schemas import RUN_STATE
from netcarve.training.clock import Budget
from netcarve.training.context import Supervisor

CHECKPOINT_SECONDS = 20
_SUPERNET_FILE = "supernet.pt"
_FIRST_AUDITED = 3  # earlier steps create the optimizer's state
_LAST_AUDITED = 5


def load_supernet(run: str | Path) -> dict[str, Any]:
    """Return what the search of a run stored at its end."""
    return load_kept(RunFolder(run).checkpoints / _SUPERNET_FILE, "The search's supernet")


def load_kept(path: Path, what: str) -> dict[str, Any]:
    """Return a state that a run needs, and has no older copy of. `what` names it in the error."""
    try:
        return map_tensors(_without_nan, load_state(path))
    except InputError:
        raise
    except Exception as error:  # a torn file can fail in any of the readers' ways
        reason = getattr(error, "strerror", None) or "it is damaged"
        raise InputError(f"{what}, {path}, cannot be read: {reason}. Restore it, or search again.") from error


def _without_nan(tensor: Tensor) -> Tensor:
    if tensor.isnan().any():
        raise ValueError("a tensor holds NaN")
    return tensor


class RunSupervisor(Supervisor):
    """Supervises a pipeline, or the selection that comes before one, whose checkpoints are in a folder of their own."""

    pipeline: Pipeline | Selection
    checkpoints: Checkpoints

    def __init__(self, folder: RunFolder, journal: Journal, budget: Budget, stop: threading.Event, audit: bool) -> None:
        self.folder = folder
        self.journal = journal
        self.budget = budget
        self.stop = stop
        self.audit = audit
        self.team = processes.team()
        self._shared_warnings = 0

    def attach(self, pipeline: Pipeline | Selection, settings: Settings) -> None:
        """Start the clock, and bring a fresh pipeline to the newest checkpoint if there is one."""
        self.pipeline = pipeline
        place = self.folder.selection if isinstance(pipeline, Selection) else self.folder.checkpoints
        self.checkpoints = Checkpoints(place, CHECKPOINT_SECONDS)
        (self.budget.begin,) = self.team.most([self.budget.stopwatch.spent])
        saved = self.checkpoints.load()
        if saved is not None:
            saved["settings"] = vars(settings)  # the migration of an old checkpoint reads them
            self._restore(storage.migrate(RUN_STATE, saved, self.folder.checkpoints))
        self._synchronise()

    def _restore(self, saved: dict[str, Any]) -> None:
        try:
            self.pipeline.load_state_dict(saved["pipeline"])
        except (RuntimeError, ValueError, LookupError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"The checkpoint in {self.folder} does not fit the space and the method as they are now. "
                "Put their code back as it was, or start a new run."
            ) from error
        self.budget.load_state_dict(saved["budget"])
        self.journal.warnings = list(dict.fromkeys(saved["warnings"] + self.journal.warnings))
        self.emit("resumed", phase=self.pipeline.phase, step=self.pipeline.step)

    def _synchronise(self) -> bool:
        """Share the clock and new warnings among the processes, and return whether any was asked to stop."""
        if self.team.size == 1:
            return self.stop.is_set()
        new = self.journal.warnings[self._shared_warnings :]
        stop, self.budget.agreed, any_new = self.team.most([self.stop.is_set(), self.budget.stopwatch.spent, bool(new)])
        if any_new:
            self._collect_warnings(new)
        self._shared_warnings = len(self.journal.warnings)
        return bool(stop)

    def _collect_warnings(self, own: list[str]) -> None:
        by_rank = self.team.gather(own)
        if not self.team.leads:
            return
        for rank, warnings in enumerate(by_rank):
            for warning in warnings:
                if warning not in self.journal.warnings:
                    self.journal.warn(f"Process {rank}: {warning}")

    def emit(self, event: str, **fields: Any) -> None:
        self.journal.emit(event, **fields)

    def pause(self) -> None:
        stop = self._synchronise()
        step = self.pipeline.step
        self.journal.show("progress", fraction=self.budget.progress(step), left=self.budget.seconds_left(step))
        if stop or self.checkpoints.due():
            self.save()
        if stop:
            self.team.raise_together(KeyboardInterrupt())  # so that none ends before the checkpoint is written

    def save(self) -> None:
        if self.team.leads:
            state = {"pipeline": self.pipeline.state_dict(), "budget": self.budget.state_dict()}
            self.checkpoints.save({"format": RUN_STATE.format, **state, "warnings": self.journal.warnings})

    def save_supernet(self, state: dict[str, Any]) -> None:
        if self.team.leads:
            save_state(self.folder.checkpoints / _SUPERNET_FILE, state)

    def watch(self, trainer: Engine) -> None:
        if self.audit:
            _StepAuditor(self.journal, trainer)


class _StepAuditor:
    """Audits a few of an engine's steps, and emits one report of them."""

    def __init__(self, journal: Journal, engine: Engine) -> None:
        self.journal = journal
        self.audits: list[Audit] = []
        self.stack = ExitStack()
        engine.add_event_handler(
            Events.GET_BATCH_STARTED(after=_FIRST_AUDITED - 1, before=_LAST_AUDITED + 1), self.begin
        )
        # This comes before the trainer's own handler, so scoring and checkpoints are not in the audit.
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.end)
        engine.add_event_handler(Events.EXCEPTION_RAISED, self.abandon)
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=_LAST_AUDITED) | Events.COMPLETED, self.report)

    def begin(self) -> None:
        self.audits.append(self.stack.enter_context(audit_transfers()))

    def end(self) -> None:
        self.stack.close()

    def abandon(self, error: BaseException) -> None:
        self.end()
        raise error

    def report(self) -> None:
        if self.audits:
            self.journal.emit("audit", steps=len(self.audits), report=str(Audit.joined(self.audits)))
            self.audits.clear()
