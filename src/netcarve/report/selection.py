"""Lays out what the method auto tried, for the report and for the terminal."""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple

from netcarve.models.cuts.labels import NATURAL_END
from netcarve.report.formatting import milliseconds, percent
from netcarve.report.record import Json, Record
from netcarve.units import format_count

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "probe_accuracy": ("probe acc.", percent),
    "probe_error": ("sq. error", "{:.3f}".format),
    "trial_accuracy": ("trial acc.", percent),
    "trial_loss": ("loss", "{:.3f}".format),
    "epochs": ("epochs", "{:.3g}".format),
    "macs": ("MACs", format_count),
    "latency_ms": ("latency", lambda ms: f"≈{milliseconds(ms)}"),
}


class Section(NamedTuple):
    heading: list[str]
    rows: list[list[str]]
    reasons: list[str]


def candidate_name(candidate: Json) -> str:
    if candidate["start"] == "scratch":
        return "a network from scratch"
    parts = [f"{PurePath(candidate['start']).name} at {candidate['resolution']} pixels"]
    if candidate["end"] != NATURAL_END:
        parts.append("without its last stage")
    if candidate["is_pruned"]:
        parts.append("pruned")
    if candidate["precision"] == "int8":
        parts.append("int8")
    if candidate["rate"] != 1:
        parts.append(f"rate x{candidate['rate']:g}")
    return ", ".join(parts)


def tried_table(selection: Json, metric: str) -> list[list[str]]:
    """Return a heading, and a row for each candidate. The last column has their names."""
    tried = selection["tried"]
    columns = {key: column for key, column in _COLUMNS.items() if any(row.get(key) is not None for row in tried)}
    if metric == "balanced" and "trial_accuracy" in columns:
        columns["trial_accuracy"] = ("trial balanced acc.", percent)
    if metric == "r2":
        columns = {key: (name.replace("acc.", "R²"), spell) for key, (name, spell) in columns.items()}
    table = [[*(name for name, _ in columns.values()), "candidate"]]
    for row in tried:
        cells = ["" if row.get(key) is None else spell(row[key]) for key, (_, spell) in columns.items()]
        table.append([*cells, candidate_name(row) + (" (the winner)" if row["picked"] else "")])
    return table


def reasons(selection: Json) -> list[str]:
    sentences = list(selection["reasons"])
    if count := selection.get("unlabelled"):
        sentences.append(f"It trained on {count:,} unlabelled pictures too, as model-labelled ones.")
    if selection["lacking"]:
        sentences.append(f"Not tried, for lack of their weights: {', '.join(selection['lacking'])}.")
    return sentences


def section(record: Record) -> Section | None:
    selection = record.result.get("selection") or record.settings.get("selection")
    if not selection:
        return None
    heading, *rows = tried_table(selection, record.metric)
    return Section(heading, rows, reasons(selection))
