"""What an engine's handlers know of its run."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from numbers import Number
from typing import Any

from netcarve.engine.events import Events


@dataclass
class _Fields:
    iteration: int = 0  # from 1, over all epochs
    epoch: int = 0  # from 1
    epoch_length: int | None = None  # only an estimate, if the epochs last until the data ends
    max_epochs: int | None = None
    max_iters: int | None = None
    output: Any = None  # of the last iteration
    batch: Any = None
    dataloader: Any = None
    parts: list[Any] | None = None  # if processes have data of their own: the outputs that this one's metrics count
    metrics: dict[str, Any] = field(default_factory=dict)
    times: dict[str, float] = field(default_factory=dict)  # seconds, for EPOCH_COMPLETED and COMPLETED


class State(_Fields):
    """Where a run stands. Handlers read it as `engine.state`. Further keywords become attributes."""

    # For each event, the attribute that its filters count by. `Engine.register_events` adds to this.
    event_to_attr: dict[Hashable, str] = {
        Events.STARTED: "epoch",
        Events.EPOCH_STARTED: "epoch",
        Events.GET_BATCH_STARTED: "iteration",
        Events.GET_BATCH_COMPLETED: "iteration",
        Events.ITERATION_STARTED: "iteration",
        Events.ITERATION_COMPLETED: "iteration",
        Events.EPOCH_COMPLETED: "epoch",
        Events.COMPLETED: "epoch",
    }

    @functools.wraps(_Fields.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        known = {one.name: kwargs.pop(one.name) for one in fields(self) if one.name in kwargs}
        super().__init__(*args, **known)
        vars(self).update(kwargs)

    def get_event_attrib_value(self, event_name: Hashable) -> int:
        """Return the count that belongs to an event: the epoch, the iteration, or that of `event_to_attr`."""
        if event_name not in self.event_to_attr:
            raise RuntimeError(f"Nothing counts the event {event_name!r}. Give register_events an event_to_attr.")
        return getattr(self, self.event_to_attr[event_name], 0)

    def __repr__(self) -> str:
        lines = ["State:"]
        for name, value in vars(self).items():
            is_short = value is None or isinstance(value, Number | str)
            lines.append(f"    {name}: {value if is_short else type(value).__name__}")
        return "\n".join(lines)
