"""What `netcarve verify` found."""

from typing import NamedTuple

from netcarve.report.charts import COLOURS, Plot
from netcarve.report.glance import Figure
from netcarve.report.record import Record
from netcarve.report.wording import counted


class Verdict(NamedTuple):
    sentence: str
    figures: list[Figure]
    chart: str
    command: str


def verdict(record: Record) -> Verdict | None:
    found, command = record.verify, record.command("verify")
    if not found:
        unchecked = "That has not been checked. This trains the pick and random networks of like cost, and compares:"
        return Verdict(unchecked, [], "", command) if record.result and record.searches else None
    trials = [trial for trial in found.get("trials", ()) if trial.get("accuracy") is not None]
    chart = _chart([trial for trial in trials if trial.get("score") is not None], found.get("split", "validation"))
    if "verdict" not in found:
        return Verdict(f"The check is unfinished, with {counted(len(trials), 'network')} trained.", [], chart, command)
    figures = []
    for key, name, scale in (("gain", "Points gained over random", 100), ("tau", "Kendall's tau of the scores", 1)):
        if found.get(key) is not None:
            ends = " to ".join(f"{scale * end:+.2f}" for end in found.get(f"{key}_interval") or ())
            figures.append(Figure(name, f"{scale * found[key]:+.2f}", ends and f"interval {ends}"))
    return Verdict(found["verdict"], figures, chart, "")


def _chart(trials: list[dict], split: str) -> str:
    if not trials:
        return ""
    points = [(trial["score"], 100 * trial["accuracy"]) for trial in trials]
    plot = Plot(points, "Score in the search", f"{split.capitalize()} accuracy from scratch, %")
    marks = [plot.dot(point, COLOURS[bool(trial["picked"])], 5) for trial, point in zip(trials, points)]
    return plot.drawn(marks, [("picked", COLOURS[1]), ("random", COLOURS[0])])
