"""Reads a run folder, finished or not, and writes its report.html."""

from pathlib import Path

from netcarve.job.folder import RunFolder


def write_report(folder: RunFolder) -> Path:
    return folder.path / "report.html"
