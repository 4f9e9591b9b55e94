"""The course of a run, from its events: learning curves, and where time and memory went."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from netcarve.report.charts import COLOURS, Point, line_chart
from netcarve.report.record import Json, Record
from netcarve.report.wording import duration, size

_START = "start-up"
_BRIEF = 0.002  # the share of a run below which a phase is not listed
_MEMORY = {"memory": "in use", "peak_memory": "peak", "device_memory": "peak on the device"}


class Moment(NamedTuple):
    clock: float  # seconds of work, over all the sittings of a run that was resumed
    took: float  # since the event before
    part: str  # the phase or stage that those seconds belong to
    event: Json


class Phase(NamedTuple):
    name: str
    colour: str
    share: float
    time: str
    peak: str


class History:
    def __init__(self, record: Record) -> None:
        self.record, self.moments = record, [*_moments(record.events)]
        self.seconds = self.moments[-1].clock if self.moments else 0.0

    def phases(self) -> list[Phase]:
        spent: dict[str, float] = defaultdict(float)
        peaks: dict[str, float] = defaultdict(float)
        for _, took, part, event in self.moments:
            spent[part] += took
            peaks[part] = max(peaks[part], event.get("peak_memory") or 0)
        return [
            Phase(part, COLOURS[(n - 1) % len(COLOURS)], took / self.seconds, duration(took), _size(peaks[part]))
            for n, (part, took) in enumerate(spent.items())
            if took > _BRIEF * self.seconds
        ]

    def curves(self) -> list[str]:
        accuracy: dict[str, list[Point]] = defaultdict(list)
        loss: dict[str, list[Point]] = defaultdict(list)
        watched = "test" if self.record.settings["request"].get("paper") and not self.record.searches else "validation"
        for clock, _, part, event in self._reports():
            if event["event"] == "accuracy" and event["accuracy"] is not None:
                accuracy[part].append((clock, 100 * event["accuracy"]))
            keys = {"loss": "training"} if event["event"] == "trained" else {"loss": watched, "train_loss": "training"}
            for key, name in keys.items():
                if event.get(key) is not None:
                    loss[name].append((clock, event[key]))
        if self.moments and (final := self.record.result.get("accuracy", {}).get(watched)) is not None:
            accuracy["exported model"].append((self.seconds, 100 * final))
        charts = ((accuracy, f"{watched.capitalize()} accuracy, %"), (loss, "Loss"))
        return [self._chart(series, name) for series, name in charts if series]

    def memory(self) -> str:
        series: dict[str, list[Point]] = defaultdict(list)
        for moment in self.moments:
            for key, name in _MEMORY.items():
                if isinstance(moment.event.get(key), int | float):  # the `settings` event has a text by that name
                    series[name].append((moment.clock, moment.event[key] / 1e6))
        return self._chart(series, "Memory, MB") if series else ""

    def _reports(self) -> list[Moment]:
        """Those of steps that were lost, and taken again after a resume, give way to the later ones."""
        kept: dict[tuple[str, str], list[tuple[int, Moment]]] = defaultdict(list)
        epoch = 0
        for moment in self.moments:
            if (kind := moment.event["event"]) == "epoch":
                epoch = moment.event["epoch"]
            elif kind in ("accuracy", "trained"):
                place, earlier = moment.event["step"] if kind == "accuracy" else epoch, kept[kind, moment.part]
                while earlier and earlier[-1][0] >= place:
                    earlier.pop()
                earlier.append((place, moment))
        return sorted((moment for series in kept.values() for _, moment in series), key=lambda moment: moment.clock)

    def _chart(self, series: Mapping[str, list[Point]], y_label: str) -> str:
        units = ((3600, "Hours"), (60, "Minutes"))
        unit, x_label = next((pair for pair in units if self.seconds >= 5 * pair[0]), (1, "Seconds"))
        return line_chart({name: [(x / unit, y) for x, y in line] for name, line in series.items()}, x_label, y_label)


def _size(count: float) -> str:
    return size(count) if count else ""


def _moments(events: list[Json]) -> Iterator[Moment]:
    """A resumed run's `seconds` start again from zero, and jump at `resumed` by those of its checkpoint."""
    clock, before, part, settled = 0.0, 0.0, _START, False
    for event in events:
        kind, seconds = event["event"], event["seconds"]
        if settled and kind == "phase" and event["phase"] == "load":
            before, part, settled = 0.0, _START, False
        took = 0.0 if kind == "resumed" else max(0.0, seconds - before)
        clock, before, settled = clock + took, seconds, settled or kind == "settings"
        yield Moment(clock, took, part, event)
        if kind in ("phase", "resumed"):
            part = event["phase"]
        elif kind == "stage" and event["stages"] > 1:
            part = f"stage {event['stage']}"
