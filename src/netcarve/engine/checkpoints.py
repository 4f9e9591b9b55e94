"""Checkpoints that survive a crash, a torn file and a full disk."""

import logging
import os
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from netcarve import storage
from netcarve.engine.events import Events
from netcarve.engine.loop import Engine
from netcarve.engine.nested import map_tensors
from netcarve.engine.placement import own_device
from netcarve.engine.processes import team
from netcarve.engine.snapshots import all_random_state, set_all_random_state
from netcarve.errors import InputError, OutOfMemory
from netcarve.files import atomic
from netcarve.storage.schemas import CHECKPOINT

log = logging.getLogger(__name__)
KEPT = 2


def save_state(path: Path, state: dict[str, Any]) -> None:
    with atomic(path) as file:
        torch.save({"format": CHECKPOINT.format, "state": map_tensors(lambda x: x.detach().cpu(), state)}, file)


def load_state(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")
    content = torch.load(path, map_location="cpu", weights_only=True)
    return storage.migrate(CHECKPOINT, content, path)["state"]


class Checkpoints:
    """A folder with the two newest states of a run. Of several processes, only the first touches it."""

    def __init__(self, folder: str | os.PathLike[str], every_seconds: float = 30) -> None:
        self.folder, self.every_seconds = Path(folder), every_seconds
        self._saved_at = time.monotonic()
        self._unreadable: set[Path] = set()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("checkpoint-" + "[0-9]" * 8 + ".pt"))

    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.every_seconds

    def save(self, state: dict[str, Any]) -> None:
        if not team().leads:
            self._saved_at = time.monotonic()
            return
        earlier = self._files()
        number = int(earlier[-1].stem[-8:]) + 1 if earlier else 1
        save_state(self.folder / f"checkpoint-{number:08d}.pt", state)
        good = [path for path in earlier if path not in self._unreadable]
        for path in set(earlier) - set(good[1 - KEPT :]):
            path.unlink(missing_ok=True)
        self._saved_at = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        """The newest state that is whole, or None if there is none."""
        return team().first(self._newest)

    def _newest(self) -> dict[str, Any] | None:
        for path in reversed(self._files()):
            try:
                return load_state(path)
            except InputError:
                raise
            except Exception as error:  # a torn file can fail in any of the readers' ways
                self._unreadable.add(path)
                reason = str(error).partition("\n")[0][:100]
                log.warning("%s is damaged (%s), so the run goes back to before it.", path.name, reason)
        return None

    def clear(self) -> None:
        for path in self._files() if team().leads else ():
            path.unlink()

    def attach(self, engine: Engine, **parts: Any) -> bool:
        """Resume `engine` and `parts` (the model, the optimizer, anything with a `state_dict`) if there is
        a checkpoint, and save them from now on. Returns whether it resumed. Call it last, just before `run`.
        """
        models = [part for part in parts.values() if isinstance(part, nn.Module)]
        everything = {**parts, "engine": engine}

        def device() -> torch.device:
            return own_device(models[0]) if models else torch.device("cpu")

        def save() -> None:
            states = {name: part.state_dict() for name, part in everything.items()}
            self.save({"parts": states, "random": all_random_state(device())})

        def save_if_due() -> None:
            if self.due():
                save()

        def stop(error: BaseException) -> None:
            if isinstance(error, OutOfMemory):
                save()
            raise error

        if (saved := self.load()) is not None:
            if set(saved["parts"]) != set(everything):
                raise InputError(
                    f"{self.folder} holds {sorted(saved['parts'])}, not {sorted(everything)}. Use another folder."
                )
            for name, part in everything.items():
                part.load_state_dict(saved["parts"][name])
            set_all_random_state(saved["random"], device())
        handlers: list[tuple[Any, Callable]] = [
            (Events.ITERATION_COMPLETED, save_if_due),
            (Events.COMPLETED, save),
            (Events.EXCEPTION_RAISED, stop),
        ]
        for event, handler in handlers:
            engine.add_event_handler(event, handler)
        return saved is not None
