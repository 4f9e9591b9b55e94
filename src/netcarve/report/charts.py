"""Charts as SVG text. Each stands alone as a file; inside a page, its classes let a style sheet recolour it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[float, float]
COLOURS = ("#2f74d0", "#d9730d", "#1f9a6c", "#c94a7d", "#8365d6", "#a08a14", "#1d9bb0", "#7d8590")
WIDTH = 440  # so that the letters can still be read on a phone
_RIGHT, _TOP, _PLOT, _BELOW = 16, 28, 200, 44
_LETTER = 6.8  # a generous mean width at 12 px
_MOST_POINTS, _MOST_DOTS = 400, 24
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Without control characters, or the lone surrogates that stand for a file name's undecodable bytes."""
    return _NOT_XML.sub("\ufffd", text)


def escaped(text: object) -> str:
    return escape(printable(str(text)))


def label(x: float, y: float, text: object, anchor: str = "middle", kind: str = "muted") -> str:
    return f'<text class="{kind}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="#4b5563">{escaped(text)}</text>'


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
        low, high = min(values, default=1), max(values, default=1)
        if log:
            first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
            first -= first == last
            stride, within = math.ceil((last - first) / 7), (1, 2, 5) if last - first <= 3 else (1,)
            ticks = [m * 10.0**power for power in range(first, last + stride, stride) for m in within]
            start = max((tick for tick in ticks if tick <= low and tick < high), default=ticks[0])
            end = min((tick for tick in ticks if tick >= high and tick > start), default=ticks[-1])
            return Axis(start, end, [tick for tick in ticks if start <= tick <= end], True)
        if high - low <= 1e-6 * abs(high):
            reach = abs(high) / 20 or 1
            low, high = low - reach, high + reach
        rough = (high - low) / 5
        unit = 10.0 ** math.floor(math.log10(rough))
        step = unit * next(m for m in (1, 2, 5, 10) if m * unit >= rough * (1 - 1e-9))
        ticks = [n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
        return Axis(ticks[0], ticks[-1], ticks)

    def share(self, value: float) -> float:
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def word(self, tick: float) -> str:
        largest = tick if self.log else max(-self.low, self.high)
        for suffix, size, least in (("G", 1e9, 1e9), ("M", 1e6, 1e6), ("k", 1e3, 1e4)):
            if tick and largest >= least:
                return f"{tick / size:.8g}{suffix}"
        return f"{tick:.8g}"


class Plot:
    """Two axes that hold some points."""

    def __init__(self, points: Sequence[Point], x_label: str, y_label: str, log_y: bool = False) -> None:
        self.x, self.y = Axis.over([x for x, _ in points]), Axis.over([y for _, y in points], log_y)
        self.x_label, self.y_label = x_label, y_label
        self.left = 14 + _LETTER * max(len(self.y.word(tick)) for tick in self.y.ticks)

    def place(self, x: float, y: float) -> Point:
        across, up = self.x.share(x) * (WIDTH - _RIGHT - self.left), self.y.share(y) * _PLOT
        return round(self.left + across, 1), round(_TOP + _PLOT - up, 1)

    def line(self, points: Iterable[Point], colour: str, extra: str = "") -> str:
        places = " ".join("{:g},{:g}".format(*self.place(*point)) for point in points)
        return (
            f'<polyline points="{places}" fill="none" stroke="{colour}" stroke-width="2" '
            f'stroke-linejoin="round"{extra}/>'
        )

    def dot(self, point: Point, colour: str, radius: float, extra: str = "") -> str:
        x, y = self.place(*point)
        return f'<circle cx="{x:g}" cy="{y:g}" r="{radius:g}" fill="{colour}"{extra}/>'

    def drawn(self, marks: Iterable[str], legend: Sequence[tuple[str, str]] = (), role: str = "img") -> str:
        """`legend` has a name and a colour for each entry."""
        bottom, parts = _TOP + _PLOT, [label(4, 14, self.y_label, "start")]
        for tick in self.y.ticks:
            y = self.place(self.x.low, tick)[1]
            parts.append(f'<path class="rule" d="M{self.left:g} {y:g}H{WIDTH - _RIGHT}" stroke="#e3e6ea"/>')
            parts.append(label(self.left - 8, y + 4, self.y.word(tick), "end"))
        for tick in self.x.ticks:
            x = self.place(tick, self.y.low)[0]
            parts.append(f'<path class="rule" d="M{x:g} {bottom}v5" stroke="#e3e6ea"/>')
            parts.append(label(x, bottom + 18, self.x.word(tick)))
        parts.append(label((self.left + WIDTH - _RIGHT) / 2, bottom + 36, self.x_label))
        x, y = float(WIDTH), bottom + _BELOW - 6
        for name, colour in legend:
            name = name if len(name) <= 54 else name[:53] + "…"
            if x + (room := 30 + _LETTER * len(name)) > WIDTH + 14:
                x, y = self.left, y + 19
            parts.append(f'<circle cx="{x + 5:.1f}" cy="{y - 4}" r="4.5" fill="{colour}"/>')
            parts.append(label(x + 15, y, name, "start", "ink"))
            x += room
        return svg(WIDTH, y + 8, f"{self.y_label} against {self.x_label}", [*parts, *marks], role)


def line_chart(series: Mapping[str, Sequence[Point]], x_label: str, y_label: str, *, log_y: bool = False) -> str:
    """Points that are not finite are left out. On a log axis, values up to zero lie on its floor."""
    lines = {name: [p for p in points if all(map(math.isfinite, p))] for name, points in series.items()}
    if log_y:
        least = min((y for points in lines.values() for _, y in points if y > 0), default=1)
        floor = Axis.over([least, least * 1000], True).low
        lines = {name: [(x, y if y > 0 else floor) for x, y in points] for name, points in lines.items()}
    plot = Plot([point for points in lines.values() for point in points], x_label, y_label, log_y)
    marks, legend = [], []
    for index, (name, points) in enumerate(lines.items()):
        colour, stride = COLOURS[index % len(COLOURS)], math.ceil(len(points) / _MOST_POINTS) or 1
        marks.append(plot.line([*points[:-1:stride], *points[-1:]], colour))
        marks += [plot.dot(point, colour, 2.6) for point in points if len(points) <= _MOST_DOTS]
        legend.append((name, colour))
    return plot.drawn(marks, legend)
