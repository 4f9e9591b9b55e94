"""The course of a run, from its events: learning curves, and where time and memory went."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from netcarve.report.cautions import METRIC_KEYS, METRIC_NAMES
from netcarve.report.charts import COLOURS, Point, line_chart
from netcarve.report.formatting import duration
from netcarve.report.record import Json, Record
from netcarve.units import format_bytes

_START = "start-up"
_MIN_SHARE = 0.002  # the share of a run below which a phase is not listed
_MEMORY = {"memory": "in use", "peak_memory": "peak", "device_memory": "peak on the device"}


class Moment(NamedTuple):
    clock: float  # seconds of work, which run on through every resume
    elapsed: float  # since the event before
    phase: str  # the phase or stage that those seconds belong to
    event: Json


class Phase(NamedTuple):
    name: str
    colour: str
    share: float
    time: str
    peak: str


class History:
    """A run's events on one clock, and the charts that are drawn from them."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.moments = list(_moments(record.events))
        self.seconds = self.moments[-1].clock if self.moments else 0.0

    def phases(self) -> list[Phase]:
        spent: dict[str, float] = defaultdict(float)
        peaks: dict[str, float] = defaultdict(float)
        for _, elapsed, phase, event in self.moments:
            spent[phase] += elapsed
            peaks[phase] = max(peaks[phase], event.get("peak_memory") or 0)
        phases = []
        for index, (name, seconds) in enumerate(spent.items()):
            if seconds > _MIN_SHARE * self.seconds:
                colour = COLOURS[(index - 1) % len(COLOURS)]  # the start-up gets the last, which is grey
                peak = format_bytes(peaks[name]) if peaks[name] else ""
                phases.append(Phase(name, colour, seconds / self.seconds, duration(seconds), peak))
        return phases

    def curves(self) -> list[str]:
        accuracy: dict[str, list[Point]] = defaultdict(list)
        loss: dict[str, list[Point]] = defaultdict(list)
        is_paper_training = self.record.settings["request"].get("paper") and not self.record.searches
        split = "test" if is_paper_training else "validation"
        for clock, _, phase, event in self._progress():
            if event["event"] == "accuracy" and event["accuracy"] is not None:
                accuracy[phase].append((clock, 100 * event["accuracy"]))
            keys = {"loss": "training"} if event["event"] == "trained" else {"loss": split, "train_loss": "training"}
            for key, name in keys.items():
                if event.get(key) is not None:
                    loss[name].append((clock, event[key]))
        name = METRIC_NAMES[self.record.metric]
        final = self.record.result.get(METRIC_KEYS[self.record.metric], {}).get(split)
        if self.moments and final is not None and not self.record.result.get("trained_on_validation"):
            accuracy["exported model"].append((self.seconds, 100 * final))
        charts = ((accuracy, f"{split.capitalize()} {name}, %"), (loss, "Loss"))
        return [self._chart(series, name) for series, name in charts if series]

    def memory(self) -> str:
        series: dict[str, list[Point]] = defaultdict(list)
        for moment in self.moments:
            for key, name in _MEMORY.items():
                if isinstance(moment.event.get(key), int | float):  # the `settings` event has a text by that name
                    series[name].append((moment.clock, moment.event[key] / 1e6))
        return self._chart(series, "Memory, MB") if series else ""

    def _progress(self) -> list[Moment]:
        """Return the moments that report an accuracy or a loss. Of a step that a resume took again, keep the last."""
        kept: dict[tuple[str, str], list[tuple[int, Moment]]] = defaultdict(list)
        epoch = 0
        for moment in self.moments:
            kind = moment.event["event"]
            if kind == "epoch":
                epoch = moment.event["epoch"]
            elif kind in ("accuracy", "trained"):
                position = moment.event["step"] if kind == "accuracy" else epoch
                earlier = kept[kind, moment.phase]
                while earlier and earlier[-1][0] >= position:
                    earlier.pop()
                earlier.append((position, moment))
        return sorted((moment for series in kept.values() for _, moment in series), key=lambda moment: moment.clock)

    def _chart(self, series: Mapping[str, list[Point]], y_label: str) -> str:
        units = ((3600, "Hours"), (60, "Minutes"))
        unit, x_label = next((pair for pair in units if self.seconds >= 5 * pair[0]), (1, "Seconds"))
        return line_chart({name: [(x / unit, y) for x, y in line] for name, line in series.items()}, x_label, y_label)


def _moments(events: list[Json]) -> Iterator[Moment]:
    """Put the events on one clock. A resumed run's `seconds` restart at zero, and jump at the event `resumed`."""
    clock = previous = 0.0
    phase = _START
    has_settings = False
    for event in events:
        kind, seconds = event["event"], event["seconds"]
        if has_settings and kind == "phase" and event["phase"] == "load":  # a resume begins
            previous = 0.0
            phase = _START
            has_settings = False
        elapsed = 0.0 if kind == "resumed" else max(0.0, seconds - previous)
        clock += elapsed
        previous = seconds
        yield Moment(clock, elapsed, phase, event)
        if kind == "settings":
            has_settings = True
        elif kind in ("phase", "resumed"):
            phase = event["phase"]
        elif kind == "stage" and event["stages"] > 1:
            phase = f"stage {event['stage']}"
