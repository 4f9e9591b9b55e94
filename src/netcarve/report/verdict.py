"""The section on the results of `netcarve verify`."""

from typing import NamedTuple

from netcarve.report.cautions import METRIC_NAMES
from netcarve.report.charts import COLOURS, Plot
from netcarve.report.formatting import plural
from netcarve.report.overview import Figure
from netcarve.report.record import Json, Record


class Verdict(NamedTuple):
    sentence: str
    figures: list[Figure]
    chart: str
    command: str


def verdict(record: Record) -> Verdict | None:
    results = record.verify
    command = record.command("verify")
    if not results:
        unchecked = "That has not been checked. This trains the pick and random networks of like cost, and compares:"
        return Verdict(unchecked, [], "", command) if record.result and record.searches else None
    trials = [trial for trial in results.get("trials", ()) if trial.get("accuracy") is not None]
    chart = _chart(trials, f"{results.get('split', 'validation')} {METRIC_NAMES[record.metric]}")
    if "verdict" not in results:
        return Verdict(f"The check is unfinished, with {plural(len(trials), 'network')} trained.", [], chart, command)
    figures = []
    for key, name, scale in (("gain", "Points gained over random", 100), ("tau", "Kendall's tau of the scores", 1)):
        if results.get(key) is not None:
            ends = " to ".join(f"{scale * end:+.2f}" for end in results.get(f"{key}_interval") or ())
            figures.append(Figure(name, f"{scale * results[key]:+.2f}", f"95% interval {ends}" if ends else ""))
    return Verdict(results["verdict"], figures, chart, "")


def _chart(trials: list[Json], measure: str) -> str:
    """Draw each training of the pick as a level line, since it has no score that compares with the others'."""
    scored = [trial for trial in trials if not trial["picked"] and trial.get("score") is not None]
    points = [(trial["score"], 100 * trial["accuracy"]) for trial in scored]
    if not points:
        return ""
    levels = [100 * trial["accuracy"] for trial in trials if trial["picked"]]
    extent = points + [(points[0][0], level) for level in levels]
    plot = Plot(extent, "Score in the search", f"{measure.capitalize()} from scratch, %")
    marks = [plot.line([(plot.x.low, level), (plot.x.high, level)], COLOURS[1], ' opacity=".7"') for level in levels]
    marks += [plot.dot(point, COLOURS[0], 5) for point in points]
    return plot.render(marks, [("the pick, each time", COLOURS[1]), ("random networks", COLOURS[0])])
