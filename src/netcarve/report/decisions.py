"""The sections about a model's decisions: how its probabilities hold, its worst answers, and suspect labels."""

from typing import NamedTuple

from netcarve.report.charts import COLOURS, Plot
from netcarve.report.data_uris import require_data_uri
from netcarve.report.formatting import percent
from netcarve.report.record import Record

_CORNERS = [(0.0, 0.0), (100.0, 100.0)]
_DASHED = ' stroke-dasharray="4 4"'
_GREY = COLOURS[-1]
_TAGS_SHOWN = 20
_LONGEST_TEXT = 120


class Chart(NamedTuple):
    title: str
    svg: str
    caption: str


class Shown(NamedTuple):
    """A picture in a gallery."""

    picture: str
    label: str
    answer: str
    file: str = ""


class Suspects(NamedTuple):
    found: int
    samples: int
    shown: list[Shown]


def charts(record: Record) -> list[Chart]:
    drawn = (_reliability(record), _precision_and_recall(record), _scatter(record))
    return [chart for chart in drawn if chart]


def _reliability(record: Record) -> Chart | None:
    found = record.diagnosis.get("reliability")
    if not found:
        return None
    plot = Plot(_CORNERS, "Probability that it states, %", "Share that is right, %")
    most = max(count for _, _, count in found["bins"])
    marks = [plot.line(_CORNERS, _GREY, _DASHED)]
    for stated, right, count in found["bins"]:
        radius = round(2 + 7 * (count / most) ** 0.5, 1)
        marks.append(plot.dot((100 * stated, 100 * right), COLOURS[0], radius, ' fill-opacity=".75"'))
    caption = (
        f"On the {found['split']} pictures, its probabilities are off by {100 * found['error']:.1f} points on average. "
        "Dots on the line are honest ones. A small dot stands for few pictures, and strays by chance."
    )
    return Chart("Calibration", plot.render(marks), caption)


def _precision_and_recall(record: Record) -> Chart | None:
    curve = record.diagnosis.get("curve")
    if not curve:
        return None
    plot = Plot(_CORNERS, "Recall, %", "Precision, %")
    marks = [plot.line([(100 * recall, 100 * precision) for recall, precision in curve["points"]], COLOURS[0])]
    caption = f"Of the class {curve['name'][:_LONGEST_TEXT]}, on {curve['source']}."
    if chosen := curve.get("chosen"):
        marks.append(plot.dot((100 * chosen[0], 100 * chosen[1]), COLOURS[1], 5))
        caption += f" The dot is the model's threshold: {percent(chosen[0])} recall at {percent(chosen[1])} precision."
    else:
        caption += " netcarve calibrate --recall sets a threshold on it."
    return Chart("Precision against recall", plot.render(marks), caption)


def _scatter(record: Record) -> Chart | None:
    points = [(label, answer) for label, answer in record.diagnosis.get("scatter", ())]
    if not points:
        return None
    values = [value for point in points for value in point]
    ends = [(min(values), min(values)), (max(values), max(values))]
    plot = Plot(ends, "Label", "Answer")
    marks = [plot.line(ends, _GREY, _DASHED), *(plot.dot(p, COLOURS[0], 2.6, ' fill-opacity=".55"') for p in points)]
    caption = f"For {record.classes[0][:_LONGEST_TEXT]}, on {len(points):,} {record.diagnosis['split']} pictures."
    return Chart("Answers against labels", plot.render(marks), caption)


def weakest_tags(record: Record) -> list[tuple[str, list[str]]]:
    """Return, for the tags with the lowest average precision, that and their precision and recall."""
    result, split = record.result, record.diagnosis.get("split")
    if not (result.get("average_precision") and split):
        return []
    columns = [result[key][split] for key in ("average_precision", "tag_precision", "recall")]
    rows = sorted((row for row in zip(record.classes, *columns) if row[1] is not None), key=lambda row: row[1])
    return [(name, ["" if x is None else percent(x) for x in figures]) for name, *figures in rows[:_TAGS_SHOWN]]


def _shown(picture: str, *texts: str) -> Shown:
    return Shown(require_data_uri(picture), *(text[-_LONGEST_TEXT:] or "no tag" for text in texts))


def misses(record: Record) -> list[Shown]:
    return [_shown(miss["picture"], miss["label"], miss["answer"]) for miss in record.diagnosis.get("misses", ())]


def suspects(record: Record) -> Suspects | None:
    if not record.suspects:
        return None
    rows = record.suspects["suspects"]
    shown = [
        _shown(row["picture"], row["label"], row["suggested"], row["file"].replace("\\", "/").rpartition("/")[2])
        for row in rows
        if row.get("picture")
    ]
    return Suspects(len(rows), record.suspects["samples"], shown)
