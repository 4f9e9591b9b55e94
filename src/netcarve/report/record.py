"""What a run's files say, as plain JSON values. A file that is not there is empty."""

import functools
from dataclasses import dataclass, field
from typing import Any

from netcarve import shell

Json = dict[str, Any]


@dataclass(frozen=True)
class Record:
    """The contents of a run folder."""

    path: str
    settings: Json
    events: list[Json]
    result: Json
    diagnosis: Json
    verify: Json
    model: Json
    graph: Json
    picks: dict[str, Json]  # the results of the front's other points that were finished, by id
    suspects: Json = field(default_factory=dict)

    def command(self, name: str, *arguments: object) -> str:
        return shell.join(["netcarve", name, as_argument(self.path), *map(str, arguments)])

    def all(self, *kinds: str) -> list[Json]:
        return [event for event in self.events if event["event"] in kinds]

    def last(self, *kinds: str) -> Json:
        return next(reversed(self.all(*kinds)), {})

    @property
    def classes(self) -> list[str]:
        return self.settings["data"]["classes"]

    @property
    def metric(self) -> str:
        """What the run trains and searches for: a key of `cautions.METRIC_NAMES`."""
        return self.settings["data"]["metric"]

    @property
    def task(self) -> str:
        return self.settings["data"].get("label_kind", "classes")

    @property
    def space(self) -> str:
        return self.settings.get("space", "elastic")

    @property
    def searches(self) -> bool:
        request = self.settings["request"]
        return self.settings["method"] != "train" and request.get("pick") is None and not request.get("updates")

    @property
    def architecture(self) -> Json:
        """The picked architecture, which is empty until the search has decided."""
        if source := self.result or self.last("winner", "picked"):
            return source["architecture"]
        return {} if self.searches else next(iter(self.settings["architectures"]), {})

    @functools.cached_property
    def candidates(self) -> list[Json]:
        """The scored candidates, each once, though a resumed run may have scored one again."""
        return list({event["id"]: event for event in self.all("candidate")}.values())


def as_argument(path: str) -> str:
    """Return a path that a command line cannot take for a flag."""
    return f"./{path}" if path.startswith("-") else path


def score_of(candidate: Json) -> float | None:
    return candidate.get("score", candidate.get("supernet_accuracy"))
