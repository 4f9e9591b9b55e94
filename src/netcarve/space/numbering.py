"""The labels that NNI makes up for choices that have none. Its files depend on them."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

_AUTOMATIC = re.compile(r"(?:LayerChoice|InputChoice|(?:model|global)[_/])\d+(?:[_/]\d+)*")
_counters = [itertools.count(1)]  # one for the whole process, as in NNI


def next_number() -> int:
    return next(_counters[-1])


@contextmanager
def numbering_afresh() -> Iterator[None]:
    """Number from 1 within a block, so that a factory gives the same labels every time."""
    _counters.append(itertools.count(1))
    try:
        yield
    finally:
        _counters.pop()


def _numbered(labels: Iterable[str]) -> list[str]:
    return sorted(filter(_AUTOMATIC.fullmatch, labels), key=lambda label: [*map(int, re.findall(r"\d+", label))])


def relabelled(values: Mapping[str, Any], labels: Sequence[str], unlabelled: Collection[str] = ()) -> dict[str, Any]:
    """Give the values of made-up labels, in order, to the choices without a label: to all, if no label matches."""
    stored = _numbered(values)
    targets = _numbered(labels) or list(unlabelled)
    if len(stored) != len(targets) and not set(values) & set(labels):
        targets = list(labels)
    names = dict(zip(stored, targets)) if len(stored) == len(targets) else {}
    return {names.get(key, key): value for key, value in values.items()}
