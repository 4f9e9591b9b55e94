"""Reads the values of an architecture as people and NNI write them, against the choices of a space."""

from collections.abc import Mapping, Sequence
from typing import Any

from netcarve.space.architecture import plain_value
from netcarve.space.choice import Choice, InputChoice, LayerChoice
from netcarve.space.numbering import relabelled


def places(value: Any, names: Sequence[Any]) -> tuple[Any, ...]:
    """Return the indices of the candidates that a mask, indices or names select. An unknown item becomes text."""
    items = value if isinstance(value, tuple) else (value,)
    if len(items) == len(names) and {type(item) for item in items} in ({bool}, {float}):
        return tuple(index for index, item in enumerate(items) if item)
    texts = [str(name) for name in names]
    return tuple(_index_of(item, texts) for item in items)


def _index_of(item: Any, names: list[str]) -> int | str:
    if item in names:
        return names.index(item)
    return item if type(item) is int else repr(item)


def one_of(value: Any, names: Sequence[Any]) -> Any:
    """Return the name that a value selects, or else the value."""
    if value in names and not isinstance(value, bool):
        return value
    if type(value) is int and any(type(name) is int for name in names):  # then it is no index
        return value
    chosen = places(value, names)
    return names[chosen[0]] if len(chosen) == 1 and chosen[0] in range(len(names)) else value


def parse_values(pairs: Sequence[tuple[str, Choice]], architecture: Mapping[str, Any]) -> dict[str, Any]:
    """Return the architecture with each value in its choice's own form, where it can be read at all."""
    values = {label: plain_value(value, label) for label, value in architecture.items()}
    if any(label not in values for label, _ in pairs):
        values = relabelled(values, list(dict(pairs)), [label for label, choice in pairs if choice.label is None])
    for label, choice in dict(pairs).items():
        if label not in values:
            continue
        if isinstance(choice, InputChoice):
            chosen = places(values[label], getattr(choice, "choose_from", range(choice.n_candidates)))
            if all(type(place) is int for place in chosen):
                values[label] = tuple(sorted(chosen))
        elif isinstance(choice, LayerChoice) and (values[label] not in choice.values or type(values[label]) is bool):
            # NNI selects nothing on an edge that no input choice uses.
            unused = not places(values[label], choice.values) and any(isinstance(c, InputChoice) for _, c in pairs)
            values[label] = choice.values[0] if unused else one_of(values[label], choice.values)
    return values
