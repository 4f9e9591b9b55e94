"""Stands between a method and its folder: progress, checkpoints, interruptions and audits."""

import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from netcarve.engine import Audit, Checkpoints, Engine, Events, audit_transfers, processes
from netcarve.engine.checkpoints import load_state, save_state
from netcarve.engine.recovery import is_out_of_memory
from netcarve.errors import InputError
from netcarve.job.budget import Budget
from netcarve.job.folder import RunFolder
from netcarve.job.journal import Journal
from netcarve.methods.context import Supervisor, Work

CHECKPOINT_SECONDS = 20
_AUDITED = (3, 5)  # the first and last step; earlier ones create the optimizer's state


def kept_supernet(run: str | Path) -> dict[str, Any]:
    """As a search stored it."""
    try:
        return load_state(path := RunFolder(run).checkpoints / "supernet.pt")
    except InputError:
        raise
    except Exception as error:  # a torn file can fail in any of the readers' ways
        reason = getattr(error, "strerror", None) or "it is damaged"
        raise InputError(
            f"The search's supernet, {path}, cannot be read: {reason}. Restore it, or search again."
        ) from error


class RunSupervisor(Supervisor):
    method: Work

    def __init__(self, folder: RunFolder, journal: Journal, budget: Budget, stop: threading.Event, audit: bool) -> None:
        self.folder, self.journal, self.budget, self.stop, self.audit = folder, journal, budget, stop, audit
        self.checkpoints = Checkpoints(folder.checkpoints, CHECKPOINT_SECONDS)
        self.team, self._shared_warnings = processes.team(), 0

    def take_charge(self, method: Work) -> None:
        """Bring a fresh method to the newest checkpoint, if there is one."""
        self.method = method
        self.budget.begin = self.team.most([self.budget.stopwatch.spent])[0]
        if (saved := self.checkpoints.load()) is not None:
            try:
                method.load_state_dict(saved["method"])
            except (RuntimeError, ValueError, LookupError) as error:
                if is_out_of_memory(error):
                    raise
                raise InputError(
                    f"The checkpoint in {self.folder} does not fit the space and the method as they are now. "
                    "Put their code back as it was, or start a new run."
                ) from error
            self.budget.load_state_dict(saved["budget"])
            self.journal.warnings = list(dict.fromkeys(saved["warnings"] + self.journal.warnings))
            self.emit("resumed", phase=method.phase, step=method.step)
        self._agree()

    def _agree(self) -> bool:
        """Whether any process has been asked to stop. They also share their clock and their warnings."""
        journal, stopwatch = self.journal, self.budget.stopwatch
        if self.team.size == 1:
            return self.stop.is_set()
        news = journal.warnings[self._shared_warnings :]
        stop, self.budget.agreed, any_news = self.team.most([self.stop.is_set(), stopwatch.spent, bool(news)])
        for rank, warnings in enumerate(self.team.gather(news) if any_news else ()):
            for warning in warnings if self.team.leads else ():
                journal.warn(warning if warning in journal.warnings else f"Process {rank}: {warning}")
        self._shared_warnings = len(journal.warnings)
        return bool(stop)

    def emit(self, event: str, **fields: Any) -> None:
        self.journal.emit(event, **fields)

    def pause(self) -> None:
        step, stop = self.method.step, self._agree()
        self.journal.show("progress", fraction=self.budget.fraction(step), left=self.budget.seconds_left(step))
        if stop or self.checkpoints.due():
            self.save()
        if stop:
            self.team.raise_together(KeyboardInterrupt())  # so that none ends before the checkpoint is written

    def save(self) -> None:
        if not self.team.leads:
            return
        state = {"method": self.method.state_dict(), "budget": self.budget.state_dict()}
        self.checkpoints.save(state | {"warnings": self.journal.warnings})

    def keep(self, name: str, state: dict[str, Any]) -> None:
        if self.team.leads:
            save_state(self.folder.checkpoints / f"{name}.pt", state)

    def watch(self, trainer: Engine) -> None:
        if not self.audit:
            return
        stack, (first, last) = ExitStack(), _AUDITED
        audits: list[Audit] = []

        @trainer.on(Events.GET_BATCH_STARTED(after=first - 1, before=last + 1))
        def begin() -> None:
            audits.append(stack.enter_context(audit_transfers()))

        # This comes before the method's own handler, so scoring and checkpoints are not in the audit.
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: stack.close())

        @trainer.on(Events.EXCEPTION_RAISED)
        def abandon(error: BaseException) -> None:
            stack.close()
            raise error

        @trainer.on(Events.ITERATION_COMPLETED(once=last) | Events.COMPLETED)
        def report() -> None:
            if audits:
                self.emit("audit", steps=len(audits), report=str(Audit.joined(audits)))
                audits.clear()
