"""What `netcarve verify` found."""

from typing import NamedTuple

from netcarve.report.charts import COLOURS, Plot
from netcarve.report.glance import Figure
from netcarve.report.record import Json, Record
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
    chart = _chart(trials, found.get("split", "validation"))
    if "verdict" not in found:
        return Verdict(f"The check is unfinished, with {counted(len(trials), 'network')} trained.", [], chart, command)
    figures = []
    for key, name, scale in (("gain", "Points gained over random", 100), ("tau", "Kendall's tau of the scores", 1)):
        if found.get(key) is not None:
            ends = " to ".join(f"{scale * end:+.2f}" for end in found.get(f"{key}_interval") or ())
            figures.append(Figure(name, f"{scale * found[key]:+.2f}", ends and f"95% interval {ends}"))
    return Verdict(found["verdict"], figures, chart, "")


def _chart(trials: list[Json], split: str) -> str:
    """Each training of the pick is a level line, since it has no score that compares with the others'."""
    scored = [trial for trial in trials if not trial["picked"] and trial.get("score") is not None]
    if not (points := [(trial["score"], 100 * trial["accuracy"]) for trial in scored]):
        return ""
    levels = [100 * trial["accuracy"] for trial in trials if trial["picked"]]
    extent = points + [(points[0][0], level) for level in levels]
    plot = Plot(extent, "Score in the search", f"{split.capitalize()} accuracy from scratch, %")
    marks = [plot.line([(plot.x.low, level), (plot.x.high, level)], COLOURS[1], ' opacity=".7"') for level in levels]
    marks += [plot.dot(point, COLOURS[0], 5) for point in points]
    return plot.drawn(marks, [("the pick, each time", COLOURS[1]), ("random networks", COLOURS[0])])
