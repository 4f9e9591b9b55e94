"""Checkpoints that survive a crash, a torn file and a full disk."""

import logging
import os
import time
import zipfile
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
from netcarve.errors import InputError, OutOfMemory, first_line
from netcarve.files import atomic
from netcarve.storage.schemas import CHECKPOINT

log = logging.getLogger(__name__)
KEPT = 2


def save_state(path: Path, state: dict[str, Any]) -> None:
    """Write `state` atomically, with its tensors on the host."""
    with atomic(path) as file:
        torch.save({"format": CHECKPOINT.format, "state": map_tensors(lambda x: x.detach().cpu(), state)}, file)


def load_state(path: Path) -> dict[str, Any]:
    """Read what `save_state` wrote. This runs no code from the file, and raises if the file is damaged."""
    with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")
    content = torch.load(path, map_location="cpu", weights_only=True)
    return storage.migrate(CHECKPOINT, content, path)["state"]


class Checkpoints:
    """A folder with the two newest states of a run. Of several processes, only the first touches it.

    Args:
        folder: Where the files go.
        every_seconds: The least time between two of the checkpoints that `attach` saves during a run.
    """

    def __init__(self, folder: str | os.PathLike[str], every_seconds: float = 30) -> None:
        self.folder = Path(folder)
        self.every_seconds = every_seconds
        self._saved_at = time.monotonic()
        self._unreadable: set[Path] = set()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("checkpoint-" + "[0-9]" * 8 + ".pt"))

    def due(self) -> bool:
        """Return whether `every_seconds` have passed since the last save."""
        return time.monotonic() - self._saved_at >= self.every_seconds

    def save(self, state: dict[str, Any]) -> None:
        """Write `state` as the newest checkpoint, and delete all others but the last good one."""
        if team().leads:
            earlier = self._files()
            number = int(earlier[-1].stem[-8:]) + 1 if earlier else 1
            save_state(self.folder / f"checkpoint-{number:08d}.pt", state)
            good = [path for path in earlier if path not in self._unreadable]
            for path in set(earlier) - set(good[1 - KEPT :]):
                path.unlink(missing_ok=True)
        self._saved_at = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        """Return the newest state that is not damaged, or None if there is none."""
        return team().first(self._newest)

    def _newest(self) -> dict[str, Any] | None:
        for path in reversed(self._files()):
            try:
                return load_state(path)
            except InputError:
                raise
            except Exception as error:  # a torn file can fail in any of the readers' ways
                self._unreadable.add(path)
                reason = first_line(error)[:100]
                log.warning("%s is damaged (%s), so the run goes back to before it.", path.name, reason)
        return None

    def clear(self) -> None:
        """Delete every checkpoint."""
        if team().leads:
            for path in self._files():
                path.unlink()

    def attach(self, engine: Engine, **parts: Any) -> bool:
        """Resume from the newest checkpoint, if any, and save checkpoints from here on. Return whether it resumed.

        Args:
            engine: The engine to resume. Call this last, just before its `run`.
            **parts: The model, the optimizer and anything else with a `state_dict`, by name.
        """
        saver = _Saver(self, {**parts, "engine": engine})
        resumed = saver.resume()
        engine.add_event_handler(Events.ITERATION_COMPLETED, saver.save_if_due)
        engine.add_event_handler(Events.COMPLETED, saver.save)
        engine.add_event_handler(Events.EXCEPTION_RAISED, saver.on_error)
        return resumed


class _Saver:
    """Saves and restores some named objects, together with the random state."""

    def __init__(self, checkpoints: Checkpoints, parts: dict[str, Any]) -> None:
        self.checkpoints, self.parts = checkpoints, parts

    def _device(self) -> torch.device:
        models = [part for part in self.parts.values() if isinstance(part, nn.Module)]
        return own_device(models[0]) if models else torch.device("cpu")

    def resume(self) -> bool:
        saved = self.checkpoints.load()
        if saved is None:
            return False
        if set(saved["parts"]) != set(self.parts):
            folder = self.checkpoints.folder
            raise InputError(f"{folder} holds {sorted(saved['parts'])}, not {sorted(self.parts)}. Use another folder.")
        for name, part in self.parts.items():
            part.load_state_dict(saved["parts"][name])
        set_all_random_state(saved["random"], self._device())
        return True

    def save(self) -> None:
        states = {name: part.state_dict() for name, part in self.parts.items()}
        self.checkpoints.save({"parts": states, "random": all_random_state(self._device())})

    def save_if_due(self) -> None:
        if self.checkpoints.due():
            self.save()

    def on_error(self, error: BaseException) -> None:
        if isinstance(error, OutOfMemory):
            self.save()
        raise error
