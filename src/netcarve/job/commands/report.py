"""Reads a run folder, finished or not, and writes its report.html."""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from netcarve.errors import InputError
from netcarve.files import check_format, read_json, reading, storing
from netcarve.job import diagnosis, journal, run, settings
from netcarve.job.folder import RunFolder
from netcarve.report.page import render
from netcarve.report.record import Record

_OTHER_FORMAT = 1


def write_report(folder: RunFolder) -> Path:
    """It takes no lock, so that it can follow a run that is still going."""
    folder.require_started()
    while True:
        record = _read(folder)
        try:
            page = render(record)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise InputError(f"A file in {folder} is damaged ({error!r}). Restore it from a copy.") from error
        _replace(folder.report, page.encode())
        if record.result or not folder.finished:  # else the run ended meanwhile, and its report may just have gone
            return folder.report


def _replace(path: Path, content: bytes) -> None:
    own = path.with_name(f".report-{secrets.token_hex(6)}")  # two writers must not share a partial file
    try:
        with storing(path):
            own.write_bytes(content)
            os.replace(own, path)
    finally:
        with suppress(OSError):
            own.unlink()


def _read(folder: RunFolder) -> Record:
    def optional(path: Path, newest: int = _OTHER_FORMAT) -> dict[str, Any]:
        if not os.path.exists(path):
            return {}
        if not (content := read_json(path, newest)):
            raise InputError(f"{path} is damaged (it has no fields). Restore it from a copy.")
        return content

    return Record(
        path=str(folder),
        result=optional(folder.result, run.FORMAT),  # first: once it is there, the other files are whole
        settings=read_json(folder.settings, settings.FORMAT),
        events=_events(folder.events),
        diagnosis=optional(folder.diagnosis, diagnosis.FORMAT),
        verify=optional(folder.verification),
        model=optional(folder.model / "model.json"),
        graph=optional(folder.model / "graph.json"),
        picks={path.parent.name: optional(path, run.FORMAT) for path in folder.picks.glob("*/result.json")},
    )


def _events(path: Path) -> list[dict[str, Any]]:
    try:
        *lines, _torn = path.read_bytes().split(b"\n")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    with reading(path):
        events = [json.loads(line, parse_constant=lambda _: None) for line in lines if line.strip()]
        for event in events:
            check_format(event, journal.FORMAT, path)
    return events
