"""The run folder: who may use it, and what it holds."""

import errno
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from netcarve import shell
from netcarve.errors import InputError
from netcarve.files import storing

log = logging.getLogger(__name__)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as Lustre and NFS may be mounted


class SuggestedPath(str):
    """The path of a run folder that the user did not choose, and to which a number may be added if it is taken."""


class RunFolder:
    """The paths of a run's files, and the checks that keep one run from overwriting another."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if path == "":
            raise InputError("The path is empty. Give a path, or . for the working directory.")
        self.path = Path(os.path.expanduser(path))
        self.settings = self.path / "settings.json"
        self.events = self.path / "events.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.selection = self.checkpoints / "selection"  # the checkpoints of the method auto, until it has chosen
        self.start = self.checkpoints / "start.pt"  # the weights and the teacher's lessons that it chose
        self.result = self.path / "result.json"
        self.model = self.path / "model"
        self.architecture = self.path / "architecture.json"
        self.genotype = self.path / "genotype.txt"
        self.inputs = self.path / "inputs.png"
        self.groups = self.path / "groups.npz"
        self.reconstructions = self.path / "reconstructions.png"
        self.report = self.path / "report.html"
        self.diagnosis = self.path / "diagnosis.json"
        self.suspects = self.path / "suspects.json"
        self.suspects_table = self.path / "suspects.csv"
        self.verification = self.path / "verify.json"
        self.picks = self.path / "picks"
        self.log = self.path / "log.txt"
        self.tensorboard = self.path / "tensorboard"
        self.will_log = False  # whether a new run writes log.txt. If not, a log.txt here may be the user's own.

    @staticmethod
    def for_data(data: str) -> "RunFolder":
        """Return runs/NAME, named after the data."""
        stem = re.sub(r"^python:|(\.tar)?\.[a-z]\w{1,6}$", "", Path(data).name)
        name = re.sub(r"[^\w.-]+", "-", stem).strip("-.") or "run"
        return RunFolder(Path("runs", name))

    def create_numbered(self) -> "RunFolder":
        """Create and return the first of NAME, NAME-2 and so on that does not exist. No other process gets the same."""
        with storing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(1):
                folder = RunFolder(f"{self.path}-{number}" if number > 1 else self.path)
                with suppress(FileExistsError):
                    folder.path.mkdir()
                    break
        folder.will_log = self.will_log
        return folder

    def __str__(self) -> str:
        return str(self.path)

    @property
    def quoted(self) -> str:
        return shell.quote(str(self.path))

    @property
    def _contents(self) -> list[Path]:
        """Return what a run writes. The result comes first, so that a half-cleared folder never looks finished."""
        paths = [self.result, self.checkpoints, self.model, self.architecture, self.genotype]
        paths += [self.inputs, self.groups, self.reconstructions]
        if self.will_log or self._setting("request", "paper"):
            paths.append(self.log)
        paths += [self.events, self.report, self.diagnosis, self.verification, self.picks]
        if os.path.exists(self.suspects):  # without that, a suspects.csv here may be the user's own
            paths += [self.suspects_table, self.suspects]
        if self._setting("request", "tensorboard"):
            paths.append(self.tensorboard)
        return [*paths, self.settings]

    def _setting(self, section: str, key: str) -> object:
        with suppress(OSError, ValueError, TypeError, LookupError):
            return json.loads(self.settings.read_bytes())[section][key]
        return None

    @property
    def started(self) -> bool:
        return self._setting("versions", "netcarve") is not None

    @property
    def finished(self) -> bool:
        return os.path.exists(self.result)

    def require_started(self) -> None:
        if not os.path.exists(self.settings):
            raise InputError(f"{self} is not a run folder: it has no settings.json. Give the folder of a run.")

    def require_creatable(self) -> None:
        """Raise an InputError unless a folder can be created beside this one."""
        self._require_writable(self.path.parent)

    def _require_writable(self, place: Path) -> None:
        nearest = next(path for path in (place, *place.absolute().parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"Cannot write to {self}: {nearest} is not a writable folder. Choose another --out.")

    def require_free(self, overwrite: bool) -> None:
        """Raise an InputError unless a new run can be written here."""
        self._require_writable(self.path)
        if not self.started:
            if taken := [path.name for path in self._contents if os.path.lexists(path)]:
                raise InputError(f"{self} is not a run folder, and already has {taken[0]}. Choose another --out.")
        elif not overwrite:
            hint = "" if self.finished else f" Carry on with `netcarve resume {self.quoted}`."
            raise InputError(
                f"{self} holds {'a finished' if self.finished else 'an unfinished'} run.{hint} "
                "For a new run, choose another --out or add --overwrite."
            )
        for lock in self.picks.glob("**/.lock"):  # a pick is a run of its own, and holds only its own lock
            with RunFolder(lock.parent).locked(
                f"Replacing {self} would delete it, so wait for that process or stop it."
            ):
                pass

    def clear(self) -> None:
        with storing(self.path):
            for path in self._contents:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)

    @contextmanager
    def locked(self, advice: str = "Wait for it, or choose another --out.") -> Iterator[None]:
        """Lock the folder. The system drops the lock when its holder dies, however and wherever that happens."""
        # A marker file in its place would outlive a job that died on another node.
        lock = filelock.FileLock(self.path / ".lock", fallback_to_soft=False)
        with storing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout as error:
                raise InputError(f"Another process is using {self}. {advice}") from error
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                log.warning("The file system of %s has no locks. Let only one process use the folder.", self)
        try:
            yield
        finally:
            lock.release()
