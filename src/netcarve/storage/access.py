"""Reads and writes a stored file, and holds it to its schema."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from netcarve.errors import InputError, NetcarveError
from netcarve.files import read_json, write_bytes
from netcarve.storage.migrations import migrate
from netcarve.storage.schemas import FileKind


def read(path: Path, kind: FileKind) -> dict[str, Any]:
    """Return a file's content as plain data in the newest format. It keeps "format" and every key that is open."""
    return checked(read_json(path), kind, path)


def checked(content: Any, kind: FileKind, source: object) -> dict[str, Any]:
    """Migrate and validate JSON that is parsed already. An error names `source` and the field that is wrong."""
    if not isinstance(content, dict):
        raise InputError(f"{source} is damaged (it holds no JSON object). Restore it from a copy.")
    content = migrate(kind, content, source)
    try:
        msgspec.convert(content, kind.schema)
    except ValueError as error:
        raise InputError(f"{source} is damaged ({error}). Restore it from a copy.") from error
    return content


def write(path: Path, kind: FileKind, content: Mapping[str, Any]) -> None:
    """Validate `content`, put the format number first, and write the file atomically."""
    text = json.dumps({"format": kind.format, **content}, indent=kind.indent, allow_nan=False)
    try:
        msgspec.convert(json.loads(text), kind.schema)  # parsed again, since that is what a reader will see
    except ValueError as error:
        raise NetcarveError(f"{path} would not fit its schema ({error}). This is a bug.") from error
    write_bytes(path, f"{text}\n".encode())
