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
    """So that a factory gives the same labels every time."""
    _counters.append(itertools.count(1))
    try:
        yield
    finally:
        _counters.pop()


def _numbered(labels: Iterable[str]) -> list[str]:
    return sorted(filter(_AUTOMATIC.fullmatch, labels), key=lambda label: [*map(int, re.findall(r"\d+", label))])


def relabelled(values: Mapping[str, Any], labels: Sequence[str], unlabelled: Collection[str] = ()) -> dict[str, Any]:
    """Made-up labels go, in order, to the choices that have none of their own: to all, if no label matches."""
    theirs, ours = _numbered(values), _numbered(labels) or list(unlabelled)
    if len(theirs) != len(ours) and not set(values) & set(labels):
        ours = list(labels)
    names = dict(zip(theirs, ours)) if len(theirs) == len(ours) else {}
    return {names.get(key, key): value for key, value in values.items()}
