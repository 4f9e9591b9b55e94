"""The front of accuracy against cost, with what is known of each of its points."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from netcarve.models.catalogue import space_called
from netcarve.report.charts import COLOURS, Plot, Point, escaped
from netcarve.report.record import Json, Record, score_of
from netcarve.report.wording import milliseconds, percent
from netcarve.units import format_count

_COSTS = {"latency_ms": "Predicted latency, ms", "params": "Parameters", "macs": "MACs"}
_FRONT, _PICKED, _OTHERS = COLOURS[0], COLOURS[1], COLOURS[-1]
_MOST_OTHERS = 600


class Entry(NamedTuple):
    id: str
    picked: bool
    facts: list[tuple[str, str]]
    parts: list[tuple[str, str]]
    remark: str
    command: str


class Front(NamedTuple):
    chart: str
    caption: str
    entries: list[Entry]
    first_shown: str


def front(record: Record) -> Front | None:
    found = record.result.get("front") if record.result else record.candidates
    if not (scored := [one for one in found or () if score_of(one) is not None]):
        return None
    cost = _cost(record, scored)
    points = sorted(scored if record.result else _unbeaten(scored, cost), key=lambda one: one[cost])
    ids = {one["id"] for one in points}
    others = [one for one in record.candidates if one["id"] not in ids]
    estimates = bool(record.result) and all(_accuracy(record, one) is not None for one in points)
    height, y_label, caption = _heights(record, points, estimates)

    def placed(entries: list[Json]) -> list[Point]:
        return [(one[cost], y) for one in entries if (y := height(one)) is not None and one.get(cost) is not None]

    line, cloud = placed(points), [] if estimates else placed(others[:: math.ceil(len(others) / _MOST_OTHERS) or 1])
    plot = Plot(line + cloud, _COSTS[cost], y_label)
    marks = [plot.dot(point, _OTHERS, 2.5, ' opacity=".45"') for point in cloud]
    rising = [point for index, point in enumerate(line) if all(point[1] >= y for _, y in line[:index])]
    marks.append(plot.line(rising, _FRONT, ' opacity=".4"' + ' stroke-dasharray="5 4"' * estimates))
    for one, point in zip(points, line):
        marks.append(_mark(plot, one, point, hollow=estimates and _measured(record, one) is None))
    legend = [("picked", _PICKED)] * any(one.get("picked") for one in points)
    legend += [("front", _FRONT)] + [("other candidates", _OTHERS)] * bool(cloud)
    shown = next((one for one in points if one.get("picked")), points[-1])
    return Front(plot.drawn(marks, legend, "group"), caption, [_entry(record, one) for one in points], str(shown["id"]))


def _heights(record: Record, points: list[Json], estimates: bool) -> tuple[Callable[[Json], float | None], str, str]:
    """The most telling figure that every point has, its name, and what to say of it."""
    if estimates:
        caption = "Filled points are measured. Hollow ones are estimates."
        return lambda one: _hundred(_accuracy(record, one)), "Validation accuracy, %", caption
    if all(one.get("supernet_accuracy") is not None for one in points):
        caption = "These accuracies are from before finishing."
        return lambda one: _hundred(one.get("supernet_accuracy")), "Accuracy in the search, %", caption
    return score_of, "Score", "The score ranks networks. It is not an accuracy."


def _hundred(fraction: float | None) -> float | None:
    return None if fraction is None else 100 * fraction


def _cost(record: Record, entries: list[Json]) -> str:
    if all(one.get("latency_ms") is not None for one in entries):
        return "latency_ms"
    request = record.settings["request"]
    return "params" if request["max_params"] and not request["max_macs"] else "macs"


def _unbeaten(candidates: list[Json], cost: str) -> Iterator[Json]:
    best = -math.inf
    for one in sorted(candidates, key=lambda one: (one[cost], -(score_of(one) or 0))):
        if (score := score_of(one) or 0) > best:
            best = score
            yield one


def _finished(record: Record, one: Json) -> Json:
    return record.result if one.get("picked") else record.picks.get(str(one["id"]), {})


def _measured(record: Record, one: Json) -> float | None:
    return _finished(record, one).get("accuracy", {}).get("validation")


def _accuracy(record: Record, one: Json) -> float | None:
    return one.get("estimated_accuracy") if (measured := _measured(record, one)) is None else measured


def _mark(plot: Plot, one: Json, point: Point, hollow: bool) -> str:
    colour, name = _PICKED if one.get("picked") else _FRONT, escaped(one["id"])
    halo = plot.dot(point, colour, 13, ' class="halo" fill-opacity="0"')
    dot = plot.dot(point, colour, 5, f' stroke="{colour}" stroke-width="2"' + ' class="paper"' * hollow)
    return f'<g data-point="{name}" tabindex="0" role="button" aria-label="Network {name}">{halo}{dot}</g>'


def _entry(record: Record, one: Json) -> Entry:
    finished, facts = _finished(record, one), []
    if (accuracy := _accuracy(record, one)) is not None:
        is_estimate = _measured(record, one) is None
        text = f"≈{percent(accuracy)}, an estimate" if is_estimate else f"{percent(accuracy)}, measured"
        facts.append(("Validation", text))
    if (supernet := one.get("supernet_accuracy")) is not None:
        facts.append(("In the search", percent(supernet)))
    if one.get("score") is not None and one["score"] != supernet:
        facts.append(("Score", f"{one['score']:.4g}"))
    latencies = ((one.get("latency_ms"), "predicted"), (finished.get("latency_ms"), "measured here"))
    if known := [f"{milliseconds(amount)} {how}" for amount, how in latencies if amount is not None]:
        facts.append(("Latency", ", ".join(known)))
    facts.append(("Size", f"{format_count(one['macs'])} MACs, {format_count(one['params'])} parameters"))
    command = record.command("export", "--pick", one["id"])
    if not record.result:
        remark = "Once the run has finished, a point that is still on the front exports with:"
    elif one.get("picked") and record.result.get("trained", True):
        remark, command = "This is the run's own model.", record.command("export")
    elif finished and not one.get("picked"):
        remark = f"It is finished, in picks/{one['id']}, by:"
    else:
        remark = "Finish and export it, with no new search:"
    parts = space_called(record.space).info.describe(one["architecture"])
    return Entry(str(one["id"]), bool(one.get("picked")), facts, parts, remark, command)
