"""The Pareto front of accuracy against cost, with what is known of each of its points."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from netcarve.models.catalogue import space_called
from netcarve.report.cautions import METRIC_NAMES, plain_name
from netcarve.report.charts import COLOURS, Plot, Point, escaped
from netcarve.report.formatting import milliseconds, percent
from netcarve.report.record import Json, Record, score_of
from netcarve.units import format_count

_AXIS_LABELS = {
    "latency_ms": "Predicted latency, ms",
    "params": "Parameters",
    "macs": "MACs",
    "accuracy": "Validation {plain}, %",
    "supernet_accuracy": "{} in the search, %",
    "score": "Score",
}
_CAPTIONS = {  # the chart shows the first of these metrics that the whole front has
    "accuracy": "Filled points are measured. Hollow ones are estimates.",
    "supernet_accuracy": "These accuracies are from before finishing.",
    "score": "The score ranks networks. It is not an accuracy.",
}
_FRONT_COLOUR = COLOURS[0]
_PICKED_COLOUR = COLOURS[1]
_OTHERS_COLOUR = COLOURS[-1]
_MAX_OTHERS = 600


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
    candidates = record.result.get("front") if record.result else record.candidates
    scored = [candidate for candidate in candidates or () if score_of(candidate) is not None]
    if not scored:
        return None
    cost = _cost_key(record, scored)
    members = sorted(scored if record.result else _undominated(scored, cost), key=lambda member: member[cost])
    if record.result and all(_accuracy(record, member) is not None for member in members):
        metric = "accuracy"
    elif all(member.get("supernet_accuracy") is not None for member in members):
        metric = "supernet_accuracy"
    else:
        metric = "score"
    first_shown = next((member for member in members if member.get("picked")), members[-1])
    entries = [_entry(record, member) for member in members]
    return Front(_chart(record, members, cost, metric), _CAPTIONS[metric], entries, str(first_shown["id"]))


def _chart(record: Record, members: list[Json], cost: str, metric: str) -> str:
    has_estimates = metric == "accuracy"  # which the candidates off the front lack
    ids = {member["id"] for member in members}
    others = [candidate for candidate in record.candidates if candidate["id"] not in ids]
    stride = math.ceil(len(others) / _MAX_OTHERS) or 1
    line = _points(record, members, cost, metric)
    cloud = [] if has_estimates else _points(record, others[::stride], cost, metric)
    plot = Plot(
        line + cloud,
        _AXIS_LABELS[cost],
        _AXIS_LABELS[metric].format(_name_in_search(record), plain=plain_name(record.metric)),
    )
    marks = [plot.dot(point, _OTHERS_COLOUR, 2.5, ' opacity=".45"') for point in cloud]
    rising = [point for index, point in enumerate(line) if all(point[1] >= y for _, y in line[:index])]
    dashes = ' stroke-dasharray="5 4"' if has_estimates else ""
    marks.append(plot.line(rising, _FRONT_COLOUR, f' opacity=".4"{dashes}'))
    for member, point in zip(members, line):
        marks.append(_mark(plot, member, point, hollow=has_estimates and _measured_accuracy(record, member) is None))
    legend = [("front", _FRONT_COLOUR)]
    if any(member.get("picked") for member in members):
        legend.insert(0, ("picked", _PICKED_COLOUR))
    if cloud:
        legend.append(("other candidates", _OTHERS_COLOUR))
    return plot.render(marks, legend, "group")


def _points(record: Record, candidates: list[Json], cost: str, metric: str) -> list[Point]:
    """Return (cost, metric) for the candidates that have both. Accuracies are in percent."""
    points = []
    for candidate in candidates:
        if metric == "accuracy":
            value = _accuracy(record, candidate)
        else:
            value = score_of(candidate) if metric == "score" else candidate.get(metric)
        if value is not None and candidate.get(cost) is not None:
            points.append((candidate[cost], value if metric == "score" else 100 * value))
    return points


def _cost_key(record: Record, candidates: list[Json]) -> str:
    if all(candidate.get("latency_ms") is not None for candidate in candidates):
        return "latency_ms"
    request = record.settings["request"]
    return "params" if request["max_params"] and not request["max_macs"] else "macs"


def _undominated(candidates: list[Json], cost: str) -> Iterator[Json]:
    best = -math.inf
    for candidate in sorted(candidates, key=lambda candidate: (candidate[cost], -(score_of(candidate) or 0))):
        score = score_of(candidate) or 0
        if score > best:
            best = score
            yield candidate


def _result_of(record: Record, member: Json) -> Json:
    """Return the result.json of a member that was finished, or an empty dict."""
    return record.result if member.get("picked") else record.picks.get(str(member["id"]), {})


def _name_in_search(record: Record) -> str:
    """Return what a candidate's score measures. The probes of the method auto take every class alike."""
    is_probed = record.settings["method"] == "fine_tune"
    return f"Probe {plain_name(record.metric)}" if is_probed else METRIC_NAMES[record.metric].capitalize()


def _measured_accuracy(record: Record, member: Json) -> float | None:
    return _result_of(record, member).get("accuracy", {}).get("validation")


def _accuracy(record: Record, member: Json) -> float | None:
    measured = _measured_accuracy(record, member)
    return member.get("estimated_accuracy") if measured is None else measured


def _mark(plot: Plot, member: Json, point: Point, hollow: bool) -> str:
    colour = _PICKED_COLOUR if member.get("picked") else _FRONT_COLOUR
    name = escaped(member["id"])
    fill = ' class="paper"' if hollow else ""
    halo = plot.dot(point, colour, 13, ' class="halo" fill-opacity="0"')
    dot = plot.dot(point, colour, 5, f' stroke="{colour}" stroke-width="2"{fill}')
    return f'<g data-point="{name}" tabindex="0" role="button" aria-label="Network {name}">{halo}{dot}</g>'


def _facts(record: Record, member: Json) -> Iterator[tuple[str, str]]:
    accuracy = _accuracy(record, member)
    if accuracy is not None:
        is_estimate = _measured_accuracy(record, member) is None
        yield (
            f"Validation {plain_name(record.metric)}",
            f"≈{percent(accuracy)}, an estimate" if is_estimate else f"{percent(accuracy)}, measured",
        )
    supernet_accuracy = member.get("supernet_accuracy")
    if supernet_accuracy is not None:
        yield f"{_name_in_search(record)} in the search", percent(supernet_accuracy)
    if member.get("score") not in (None, supernet_accuracy):
        yield "Score", f"{member['score']:.4g}"
    latencies = {"predicted": member.get("latency_ms"), "measured here": _result_of(record, member).get("latency_ms")}
    if known := [f"{milliseconds(amount)} {source}" for source, amount in latencies.items() if amount is not None]:
        yield "Latency", ", ".join(known)
    yield "Size", f"{format_count(member['macs'])} MACs, {format_count(member['params'])} parameters"


def _entry(record: Record, member: Json) -> Entry:
    command = record.command("export", "--pick", member["id"])
    if not record.result:
        remark = "Once the run has finished, a point that is still on the front exports with:"
    elif member.get("picked") and record.result.get("trained", True):
        remark = "This is the run's own model."
        command = record.command("export")
    elif _result_of(record, member) and not member.get("picked"):
        remark = f"It is finished, in picks/{member['id']}, by:"
    else:
        remark = "Finish and export it, with no new search:"
    parts = space_called(record.space).info.describe(member["architecture"])
    return Entry(str(member["id"]), bool(member.get("picked")), list(_facts(record, member)), parts, remark, command)
