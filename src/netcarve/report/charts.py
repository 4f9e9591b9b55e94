"""Charts as SVG text. Each stands alone as a file; inside a page, its classes let a style sheet recolour it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[float, float]
COLOURS = ("#2f74d0", "#d9730d", "#1f9a6c", "#c94a7d", "#8365d6", "#a08a14", "#1d9bb0", "#7d8590")
WIDTH = 440  # so that the letters can still be read on a phone
_PLOT_HEIGHT = 200
_MARGIN_RIGHT = 16
_MARGIN_TOP = 28
_MARGIN_BOTTOM = 44
_LETTER_WIDTH = 6.8  # a generous mean width at 12 px
_MAX_POINTS, _MAX_DOTS = 400, 24
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Replace control characters, and the lone surrogates that stand for a file name's undecodable bytes."""
    return _NOT_XML.sub("\ufffd", text)


def escaped(text: object) -> str:
    return escape(printable(str(text)))


def label(x: float, y: float, text: object, anchor: str = "middle", css: str = "muted") -> str:
    return f'<text class="{css}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="#4b5563">{escaped(text)}</text>'


def svg(width: float, height: float, name: str, parts: Iterable[str], role: str = "img") -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:g} {height:g}" width="{width:g}" '
        f'height="{height:g}" role="{role}" aria-label="{escaped(name)}" font-family="system-ui, sans-serif" '
        f'font-size="12"><rect class="paper" width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]
    log: bool = False

    @staticmethod
    def over(values: Sequence[float], log: bool = False) -> "Axis":
        """Return an axis with round ticks that spans the values."""
        low = min(values, default=1)
        high = max(values, default=1)
        return Axis._logarithmic(low, high) if log else Axis._linear(low, high)

    @staticmethod
    def _logarithmic(low: float, high: float) -> "Axis":
        last = math.ceil(math.log10(high))
        first = min(math.floor(math.log10(low)), last - 1)
        stride = math.ceil((last - first) / 7)
        multiples = (1, 2, 5) if last - first <= 3 else (1,)
        ticks = [m * 10.0**power for power in range(first, last + stride, stride) for m in multiples]
        start = max((tick for tick in ticks if tick <= low and tick < high), default=ticks[0])
        end = min((tick for tick in ticks if tick >= high and tick > start), default=ticks[-1])
        return Axis(start, end, [tick for tick in ticks if start <= tick <= end], log=True)

    @staticmethod
    def _linear(low: float, high: float) -> "Axis":
        if high - low <= 1e-6 * abs(high):
            margin = abs(high) / 20 or 1
            low, high = low - margin, high + margin
        rough_step = (high - low) / 5
        unit = 10.0 ** math.floor(math.log10(rough_step))
        step = unit * next(m for m in (1, 2, 5, 10) if m * unit >= rough_step * (1 - 1e-9))
        ticks = [n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
        return Axis(ticks[0], ticks[-1], ticks)

    def fraction(self, value: float) -> float:
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def tick_label(self, tick: float) -> str:
        largest = tick if self.log else max(-self.low, self.high)
        for suffix, size, threshold in (("G", 1e9, 1e9), ("M", 1e6, 1e6), ("k", 1e3, 1e4)):
            if tick and largest >= threshold:
                return f"{tick / size:.8g}{suffix}"
        return f"{tick:.8g}"


class Plot:
    """A pair of axes that are wide enough for `points`, and the SVG of marks on them."""

    def __init__(self, points: Sequence[Point], x_label: str, y_label: str, log_y: bool = False) -> None:
        self.x = Axis.over([x for x, _ in points])
        self.y = Axis.over([y for _, y in points], log_y)
        self.x_label, self.y_label = x_label, y_label
        self.left = 14 + _LETTER_WIDTH * max(len(self.y.tick_label(tick)) for tick in self.y.ticks)

    def to_pixels(self, x: float, y: float) -> Point:
        across = self.x.fraction(x) * (WIDTH - _MARGIN_RIGHT - self.left)
        up = self.y.fraction(y) * _PLOT_HEIGHT
        return round(self.left + across, 1), round(_MARGIN_TOP + _PLOT_HEIGHT - up, 1)

    def line(self, points: Iterable[Point], colour: str, extra: str = "") -> str:
        pixels = " ".join("{:g},{:g}".format(*self.to_pixels(*point)) for point in points)
        return (
            f'<polyline points="{pixels}" fill="none" stroke="{colour}" stroke-width="2" '
            f'stroke-linejoin="round"{extra}/>'
        )

    def dot(self, point: Point, colour: str, radius: float, extra: str = "") -> str:
        x, y = self.to_pixels(*point)
        return f'<circle cx="{x:g}" cy="{y:g}" r="{radius:g}" fill="{colour}"{extra}/>'

    def render(self, marks: Iterable[str], legend: Sequence[tuple[str, str]] = (), role: str = "img") -> str:
        """Return the whole chart. `legend` has a name and a colour for each entry."""
        bottom = _MARGIN_TOP + _PLOT_HEIGHT
        parts = [label(4, 14, self.y_label, "start")]
        for tick in self.y.ticks:
            y = self.to_pixels(self.x.low, tick)[1]
            parts.append(f'<path class="rule" d="M{self.left:g} {y:g}H{WIDTH - _MARGIN_RIGHT}" stroke="#e3e6ea"/>')
            parts.append(label(self.left - 8, y + 4, self.y.tick_label(tick), "end"))
        for tick in self.x.ticks:
            x = self.to_pixels(tick, self.y.low)[0]
            parts.append(f'<path class="rule" d="M{x:g} {bottom}v5" stroke="#e3e6ea"/>')
            parts.append(label(x, bottom + 18, self.x.tick_label(tick)))
        parts.append(label((self.left + WIDTH - _MARGIN_RIGHT) / 2, bottom + 36, self.x_label))
        x = float(WIDTH)  # so that the first entry starts a row
        y = bottom + _MARGIN_BOTTOM - 6
        for name, colour in legend:
            name = name if len(name) <= 54 else name[:53] + "…"
            width = 30 + _LETTER_WIDTH * len(name)
            if x + width > WIDTH + 14:
                x, y = self.left, y + 19
            parts.append(f'<circle cx="{x + 5:.1f}" cy="{y - 4}" r="4.5" fill="{colour}"/>')
            parts.append(label(x + 15, y, name, "start", "ink"))
            x += width
        return svg(WIDTH, y + 8, f"{self.y_label} against {self.x_label}", [*parts, *marks], role)


def line_chart(series: Mapping[str, Sequence[Point]], x_label: str, y_label: str, *, log_y: bool = False) -> str:
    """Return a line for each series, without points that are not finite. On a log axis, zero lies on the floor."""
    lines = {name: [p for p in points if all(map(math.isfinite, p))] for name, points in series.items()}
    if log_y:
        least = min((y for points in lines.values() for _, y in points if y > 0), default=1)
        floor = Axis.over([least, least * 1000], True).low
        lines = {name: [(x, y if y > 0 else floor) for x, y in points] for name, points in lines.items()}
    plot = Plot([point for points in lines.values() for point in points], x_label, y_label, log_y)
    marks, legend = [], []
    for index, (name, points) in enumerate(lines.items()):
        colour = COLOURS[index % len(COLOURS)]
        stride = math.ceil(len(points) / _MAX_POINTS) or 1
        marks.append(plot.line([*points[:-1:stride], *points[-1:]], colour))
        if len(points) <= _MAX_DOTS:
            marks += [plot.dot(point, colour, 2.6) for point in points]
        legend.append((name, colour))
    return plot.render(marks, legend)
