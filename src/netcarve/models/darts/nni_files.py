"""Reads the cells that NNI's DARTS example, and its later model hub, write."""

import re
from collections.abc import Mapping
from typing import Any

from netcarve.errors import InputError
from netcarve.models.darts.genotype import CELLS, MAX_NODES, Genotype
from netcarve.models.darts.operations import STANDARD
from netcarve.space.readers import places

LABEL = re.compile(r"(normal|reduce)(_n\d+_(p\d+|switch)|/(op|input)_\d+_\d+)")
_EXAMPLE_NAMES = ("maxpool", "avgpool", "skipconnect", "sepconv3x3", "sepconv5x5", "dilconv3x3", "dilconv5x5")


def genotype_from_nni(values: Mapping[str, Any]) -> Genotype:
    def read(label: str, names: Any, count: int) -> tuple[Any, ...]:
        chosen = places(values[label], names) if label in values else ()
        if len(chosen) != count or any(place not in range(len(names)) for place in chosen):
            found = f"is {values[label]!r}" if label in values else "is missing"
            raise InputError(f"In the architecture, {label!r} {found}. It must select {count} of {list(names)}.")
        return chosen

    def entries(cell: str, node: int) -> list[tuple]:
        if f"{cell}/op_{node}_0" in values:
            return [
                (values.get(f"{cell}/op_{node}_{k}"), *read(f"{cell}/input_{node}_{k}", range(node), 1)) for k in (0, 1)
            ]
        edges = [f"{cell}_n{node}_p{source}" for source in range(node)]
        sources = read(f"{cell}_n{node}_switch", edges, 2)
        return [(STANDARD[1 + read(edges[source], _EXAMPLE_NAMES, 1)[0]], source) for source in sources]

    parts: dict[str, Any] = {}
    for cell in CELLS:
        nodes = [n for n in range(2, 2 + MAX_NODES) if {f"{cell}/op_{n}_0", f"{cell}_n{n}_p0"} & set(values)]
        parts |= {cell: [entry for node in nodes for entry in entries(cell, node)], f"{cell}_concat": nodes}
    return Genotype.of(parts)
