"""What Ignite's handlers and checkpoints ask of an engine beyond its public names. Ignite is never imported here."""

import functools
import sys
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from netcarve.engine.handlers import EventSource
from netcarve.errors import InputError


class PassesForIgnite(EventSource):
    """Lets an engine pass the checks that `EarlyStopping` and `ProgressBar` make."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` falls back on this, so the engine counts as one of Ignite's once a program has imported that."""
        theirs = getattr(sys.modules.get("ignite.engine"), "Engine", object)
        ours: Any = type(self)
        return ours if issubclass(ours, theirs) else _subclass_of(ours, theirs)

    @property
    def _allowed_events(self) -> Collection[Hashable]:
        return self._handlers.keys()


@functools.cache
def _subclass_of(ours: type, theirs: type) -> type:
    return type(ours.__name__, (ours, theirs), {})


def counts_of(saved: Mapping[str, Any]) -> tuple[int, int]:
    """Return the iterations and the whole epochs that are done, from a state in Ignite's form, which has only one."""
    length = saved.get("epoch_length")
    done = saved.get("iteration", saved.get("epoch"))
    has_limit = "max_epochs" in saved or "max_iters" in saved
    if done is None or not has_limit or (done and not length):
        raise InputError(
            "The state of an engine needs iteration or epoch, max_epochs or max_iters, and epoch_length. "
            f"This one has {', '.join(key for key, value in saved.items() if value is not None) or 'nothing'}."
        )
    if not length:
        return 0, 0
    return (done, done // length) if "iteration" in saved else (done * length, done)
