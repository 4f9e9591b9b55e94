"""One process's part of a batch that several processes share."""

from collections.abc import Iterable
from typing import Any, NamedTuple

FEW = 2  # samples for each process. With fewer, it matters whether batch norm needs two.


class Place(NamedTuple):
    """A process's number, among so many."""

    rank: int = 0
    processes: int = 1

    def rows(self, size: int) -> slice | None:
        """Return the rows of a batch that this process makes, or None if it must make them all."""
        rank, count = self
        if count == 1 or size < FEW * count:
            return None
        return slice(size * rank // count, size * (rank + 1) // count)


class BatchPart(tuple):
    """The inputs and the targets of some `rows` of a batch, with the `labels` of all its rows."""

    rows: slice
    labels: Any

    def __new__(cls, pair: Iterable[Any], rows: slice, labels: Any) -> "BatchPart":
        part = super().__new__(cls, pair)
        part.rows, part.labels = rows, labels
        return part

    def _make(self, pair: Iterable[Any]) -> "BatchPart":
        """Return the same part with other inputs and targets. The name is that of a named tuple's method."""
        return BatchPart(pair, self.rows, self.labels)


def with_labels(batch: tuple, labels: Any) -> Any:
    """Return a batch, or a part of it, with other `labels`, which are those of the whole batch."""
    if isinstance(batch, BatchPart):
        return BatchPart((batch[0], labels[batch.rows]), batch.rows, labels)
    return batch[0], labels


def all_labels(batch: tuple) -> Any:
    """Return the labels of the whole batch, given the batch or a part of it."""
    return batch.labels if isinstance(batch, BatchPart) else batch[1]
