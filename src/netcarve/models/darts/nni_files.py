"""Reads the cells that NNI's DARTS example, and its later model hub, write."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from netcarve.errors import InputError
from netcarve.models.darts.genotype import CELLS, MAX_NODES, Genotype
from netcarve.models.darts.operations import STANDARD
from netcarve.space.readers import places

LABEL = re.compile(r"(normal|reduce)(_n\d+_(p\d+|switch)|/(op|input)_\d+_\d+)")
_EXAMPLE_NAMES = ("maxpool", "avgpool", "skipconnect", "sepconv3x3", "sepconv5x5", "dilconv3x3", "dilconv5x5")


def genotype_from_nni(values: Mapping[str, Any]) -> Genotype:
    fields: dict[str, Any] = {}
    for cell in CELLS:
        nodes = [n for n in range(2, 2 + MAX_NODES) if {f"{cell}/op_{n}_0", f"{cell}_n{n}_p0"} & set(values)]
        fields[cell] = [edge for node in nodes for edge in _edges(values, cell, node)]
        fields[f"{cell}_concat"] = nodes
    return Genotype.of(fields)


def _edges(values: Mapping[str, Any], cell: str, node: int) -> Iterator[tuple[Any, int]]:
    """Yield the operation and the source of each of a node's two edges."""
    if f"{cell}/op_{node}_0" in values:  # the model hub's form
        for slot in (0, 1):
            (source,) = _selected(values, f"{cell}/input_{node}_{slot}", range(node), 1)
            yield values.get(f"{cell}/op_{node}_{slot}"), source
    else:
        labels = [f"{cell}_n{node}_p{source}" for source in range(node)]
        for source in _selected(values, f"{cell}_n{node}_switch", labels, 2):
            (index,) = _selected(values, labels[source], _EXAMPLE_NAMES, 1)
            yield STANDARD[1 + index], source  # the example has no "none"


def _selected(values: Mapping[str, Any], label: str, names: Any, count: int) -> tuple[Any, ...]:
    """Return the indices of the `count` names that a label selects."""
    indices = places(values[label], names) if label in values else ()
    if len(indices) != count or any(index not in range(len(names)) for index in indices):
        state = f"is {values[label]!r}" if label in values else "is missing"
        raise InputError(f"In the architecture, {label!r} {state}. It must select {count} of {list(names)}.")
    return indices
