"""Atomic writes, and clear errors for files that cannot be written or read."""

import hashlib
import json
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from netcarve.errors import InputError, StorageError

PARTIAL = ".partial"
# What the standard library raises for a zip file that is damaged in one place or another.
ZIP_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    NotImplementedError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)
NPZ_DAMAGE = (*ZIP_DAMAGE, LookupError, RuntimeError)  # an array may also be missing, or seem to be encrypted


@contextmanager
def storing(path: Path) -> Iterator[None]:
    """Turn the system's failure to write `path` into one clear error."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(error, StorageError) or not isinstance(cause, OSError):
            raise
        raise StorageError(
            f"Cannot write {path}: {cause.strerror or cause}. Free some space or choose another place."
        ) from error


@contextmanager
def atomic(path: Path, partial_name: str | None = None) -> Iterator[BinaryIO]:
    """Write a file so that readers, and a crash, see either all of it or what was there before."""
    partial = path.with_name(partial_name or path.name + PARTIAL)
    try:
        with storing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as file:
        file.write(content)


def write_json(path: Path, content: Any) -> None:
    """Write JSON in a form that another tool defines. netcarve's own files go through `storage.write`."""
    write_bytes(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def read_bytes(path: Path, advice: str = "Check the path.") -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {advice}") from error


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_intact(path: Path, expected: str | None) -> bytes:
    """Return a file's content, if it has the `expected` checksum. Older releases stored none."""
    content = read_bytes(path, "Restore it from a copy.")
    if expected is not None and checksum(content) != expected:
        raise InputError(
            f"{path} cannot be loaded: it is damaged or was changed, since its checksum is not the one that was "
            "stored. Restore it from a copy."
        )
    return content


def read_json(path: Path) -> dict[str, Any]:
    """Parse a file that holds a JSON object. `storage.read` also checks it against a schema."""
    text = read_bytes(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, as the files that netcarve writes do.")
    return content


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn a missing or ill-typed field of a stored file into one clear error."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{source} is damaged ({error!r}). Restore it from a copy.") from error
