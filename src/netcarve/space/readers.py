"""Reads the values of an architecture as people and NNI write them, against the choices of a space."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from netcarve.space.architecture import plain_value
from netcarve.space.choice import Choice, InputChoice, LayerChoice

_AUTOMATIC = re.compile(r"(?:LayerChoice|InputChoice|(?:model|global)[_/])\d+(?:[_/]\d+)*")


def in_numeric_order(labels: Sequence[str]) -> list[str]:
    return sorted(labels, key=lambda label: [*map(int, re.findall(r"\d+", label))])


def relabelled(values: Mapping[str, Any], labels: Sequence[str]) -> dict[str, Any]:
    """NNI numbers the choices that have no label. Those numbers go, in order, to the labels that are missing."""
    numbered = in_numeric_order([key for key in values if key not in labels and _AUTOMATIC.fullmatch(key)])
    missing = [label for label in labels if label not in values]
    names = dict(zip(numbered, missing)) if len(numbered) == len(missing) else {}
    return {names.get(key, key): value for key, value in values.items()}


def places(value: Any, names: Sequence[Any]) -> tuple[Any, ...]:
    """The candidates that a mask, indices or names select. What selects none of them is left as it is."""
    items = value if isinstance(value, tuple) else (value,)
    if len(items) == len(names) and {type(item) for item in items} in ({bool}, {float}):
        return tuple(place for place, item in enumerate(items) if item)
    texts = [str(name) for name in names]
    return tuple(
        texts.index(item) if item in texts else repr(item) if type(item) is not int else item for item in items
    )


def one_of(value: Any, names: Sequence[Any]) -> Any:
    """The name that a value selects, or else the value."""
    if value in names and not isinstance(value, bool):
        return value
    chosen = places(value, names)
    return names[chosen[0]] if len(chosen) == 1 and chosen[0] in range(len(names)) else value


def interpreted(found: Sequence[tuple[str, Choice]], architecture: Mapping[str, Any]) -> dict[str, Any]:
    """With each value in its choice's own form, if it can be read at all."""
    values = {label: plain_value(value, label) for label, value in architecture.items()}
    if any(label not in values for label, _ in found):
        values = relabelled(values, list(dict(found)))
    for label, choice in dict(found).items():
        if label not in values:
            continue
        if isinstance(choice, InputChoice):
            chosen = places(values[label], getattr(choice, "choose_from", range(choice.n_candidates)))
            if all(type(place) is int for place in chosen):
                values[label] = tuple(sorted(chosen))
        elif isinstance(choice, LayerChoice) and (values[label] not in choice.values or type(values[label]) is bool):
            unused = not places(values[label], choice.values) and any(isinstance(c, InputChoice) for _, c in found)
            values[label] = choice.values[0] if unused else one_of(values[label], choice.values)
    return values
