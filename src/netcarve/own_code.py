"""Loads and calls what users have written: a space, a method or a searcher."""

import functools
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from netcarve.errors import InputError, NetcarveError

IN_PYTHON = "python:"


def is_reference(name: str) -> bool:
    return ".py:" in name or name.endswith(".py")


def reference_to(target: Any, default: str) -> str:
    """Return how a run's settings name a user's code: FILE.py:NAME with the whole path, or python:NAME."""
    if not isinstance(target, str | os.PathLike):
        return IN_PYTHON + getattr(target, "__name__", type(target).__name__)
    path = os.fspath(target)
    name = default
    if ".py:" in path:
        path, _, name = path.rpartition(":")
    return f"{os.path.abspath(os.path.expanduser(path))}:{name}"


def load(reference: str, what: str) -> Any:
    """Return the object that FILE.py:NAME names. `what` is the setting that gave it, for messages."""
    if reference.startswith(IN_PYTHON):
        functions = "resume, evaluate, export_run" if what == "task" else "resume, export_run"
        raise InputError(
            f"This run's {what} was given from Python, as {reference.removeprefix(IN_PYTHON)}. Give it again, "
            f"as {what}=..., to netcarve.{functions} or verify_run."
        )
    path, _, name = reference.rpartition(":")
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}. Give --{what} as FILE.py:NAME.")
    module = _module(path, Path(path).read_bytes())
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{path} has no {name!r}. It defines: {', '.join(defined) or 'nothing'}.")
    return getattr(module, name)


@functools.cache
def _module(path: str, source: bytes) -> ModuleType:
    """Run a file as a module, once for each version of it. Like a script, it can import the files beside it."""
    spec: Any = importlib.util.spec_from_file_location(f"netcarve_own_{Path(path).stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    folder = os.path.dirname(path)
    if folder not in sys.path:
        sys.path.append(folder)
    with blamed(f"Running {path}"):
        exec(compile(source, path, "exec"), vars(module))
    return module


@contextmanager
def blamed(activity: str) -> Iterator[None]:
    """Turn a failure in a user's code into one message that says where it was."""
    try:
        yield
    except (NetcarveError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        package = os.path.dirname(__file__)
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(package)]
        user_frames = [f for f in frames if "-packages" not in f.filename]
        where = f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else ""
        raise InputError(
            f"{activity} failed{where}: {type(error).__name__}: {error}. Mend it and try again."
        ) from error
