"""Reads and writes a stored file, and holds it to its schema."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from netcarve.errors import InputError, NetcarveError
from netcarve.files import checksum, read_json, write_bytes
from netcarve.storage.migrations import migrate
from netcarve.storage.schemas import ARCHITECTURE, FileKind

_LARGEST = 1e100  # of any number, so that sums and products of a few stay finite
_CHECKSUM = "sha256"


def read(path: Path, kind: FileKind) -> dict[str, Any]:
    """Return a file's content as plain data in the newest format. It keeps "format" and every key that is open."""
    return checked(read_json(path), kind, path)


def checked(content: Any, kind: FileKind, source: object) -> dict[str, Any]:
    """Migrate and validate JSON that is parsed already. An error names `source` and the field that is wrong."""
    if not isinstance(content, dict):
        raise InputError(f"{source} is damaged (it holds no JSON object). Restore it from a copy.")
    largest = sys.float_info.max if kind is ARCHITECTURE else _LARGEST  # a user's choices may be any numbers
    if place := unusable_number(content, largest):
        raise InputError(f"{source} is damaged (the number at `{place}` is out of range). Restore it from a copy.")
    is_changed = kind.has_checksum and _CHECKSUM in content and content[_CHECKSUM] != _checksum(content)
    content = migrate(kind, content, source)
    try:
        msgspec.convert(content, kind.schema)
    except ValueError as error:
        raise InputError(f"{source} is damaged ({error}). Restore it from a copy.") from error
    if is_changed:
        raise InputError(f"{source} is damaged (its content does not match its checksum). Restore it from a copy.")
    return content


def unusable_number(content: Any, largest: float = _LARGEST) -> str | None:
    """Return the place in parsed JSON of a number that is NaN, infinite or nearly so, or None if there is none."""
    pending = [("$", content)]
    while pending:
        place, value = pending.pop()
        if isinstance(value, dict):
            pending += [(f"{place}.{key}", item) for key, item in value.items()]
        elif isinstance(value, list):
            pending += [(f"{place}[{index}]", item) for index, item in enumerate(value)]
        elif isinstance(value, int | float) and not abs(value) <= largest:
            return place
    return None


def _checksum(content: Mapping[str, Any]) -> str:
    """Hash the values and not the file, whose line endings may change on its way to another system."""
    values = {key: value for key, value in content.items() if key != _CHECKSUM}
    return checksum(json.dumps(values).encode())


def write(path: Path, kind: FileKind, content: Mapping[str, Any]) -> None:
    """Validate `content`, put the format number first, and write the file atomically."""
    content = {"format": kind.format, **content}
    if kind.has_checksum:
        content[_CHECKSUM] = _checksum(content)
    text = json.dumps(content, indent=kind.indent, allow_nan=False)
    try:
        msgspec.convert(json.loads(text), kind.schema)  # parsed again, since that is what a reader will see
    except ValueError as error:
        raise NetcarveError(f"{path} would not fit its schema ({error}). This is a bug.") from error
    write_bytes(path, f"{text}\n".encode())
