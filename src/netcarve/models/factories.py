"""Calls a user's factory, which is written as build(input_shape, classes)."""

import inspect
from collections.abc import Callable
from typing import Any

from netcarve.errors import InputError
from netcarve.models.space import Shapes


def shape_arguments(factory: Callable[..., Any], shapes: Shapes, what: str, **synonyms: int) -> dict[str, Any]:
    """Match the input shape and the classes to a factory's parameters, by name or else by position.

    `what` is the thing that it builds, for messages. `synonyms` are the values for parameters of other names.
    """
    known = shapes._asdict() | synonyms
    parameters = inspect.signature(factory).parameters
    required = [p.name for p in parameters.values() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    unknown = [name for name in required if name not in known]
    if not unknown:
        return {name: known[name] for name in parameters if name in known}
    if len(required) != len(shapes):
        raise InputError(f"The {what}'s factory needs {unknown[0]!r}. Write it as build(input_shape, classes).")
    return dict(zip(required, shapes))
