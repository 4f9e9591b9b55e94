"""netcarve report: reads a run folder, finished or not, and writes its report.html."""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from netcarve import storage
from netcarve.errors import InputError
from netcarve.files import atomic, read_bytes, reading
from netcarve.job.folder import RunFolder
from netcarve.report.page import render
from netcarve.report.record import Record
from netcarve.storage.schemas import DIAGNOSIS, EVENT, GRAPH, MODEL, RESULT, SETTINGS, SUSPECTS, VERIFICATION, FileKind


def write_report(folder: RunFolder) -> Path:
    """Write the report and return its path. This takes no lock, so that it can follow a run that is still going."""
    folder.require_started()
    while True:
        record = _read(folder)
        try:
            page = render(record)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise InputError(f"A file in {folder} is damaged ({error!r}). Restore it from a copy.") from error
        with atomic(folder.report, f".report-{secrets.token_hex(6)}") as file:  # two writers must not share that file
            file.write(page.encode())
        if record.result or not folder.finished:  # else the run ended meanwhile, and this page is out of date
            return folder.report


def _read(folder: RunFolder) -> Record:
    def optional(path: Path, kind: FileKind) -> dict[str, Any]:
        return storage.read(path, kind) if os.path.exists(path) else {}

    return Record(
        path=str(folder),
        result=optional(folder.result, RESULT),  # first: once it is there, the other files are whole
        settings=storage.read(folder.settings, SETTINGS),
        events=_events(folder.events),
        diagnosis=optional(folder.diagnosis, DIAGNOSIS),
        suspects=optional(folder.suspects, SUSPECTS),
        verify=optional(folder.verification, VERIFICATION),
        model=optional(folder.model / "model.json", MODEL),
        graph=optional(folder.model / "graph.json", GRAPH),
        picks={path.parent.name: optional(path, RESULT) for path in folder.picks.glob("*/result.json")},
    )


def _events(path: Path) -> list[dict[str, Any]]:
    if not os.path.exists(path):
        return []
    *lines, _ = read_bytes(path).split(b"\n")  # the last line is empty, or still being written
    with reading(path):
        events = [json.loads(line, parse_constant=lambda _: None) for line in lines if line.strip()]
    return [storage.checked(event, EVENT, path) for event in events]
