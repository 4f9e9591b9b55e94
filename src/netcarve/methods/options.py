"""Checks the options of --set against the defaults of a method and a space."""

import math
from typing import Any

from netcarve.errors import InputError
from netcarve.models.space import Values

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a name"}


def split_options(given: Values, *owners: Values) -> list[dict[str, Any]]:
    """Give each option to the first owner whose defaults have it, converted to the type of that default."""
    shares: list[dict[str, Any]] = [{} for _ in owners]
    for key, value in given.items():
        for share, defaults in zip(shares, owners):
            if key in defaults:
                share[key] = _convert(value, defaults[key], key)
                break
        else:
            known = ", ".join(dict.fromkeys(name for defaults in owners for name in defaults))
            way_out = f"There are: {known}." if known else "Leave it out."
            raise InputError(f"There is no option {key!r} here. {way_out}")
    return shares


def _convert(value: Any, default: Any, key: str, may_be_negative: bool = False) -> Any:
    if isinstance(default, tuple | list):
        items = value if isinstance(value, tuple | list) else [value]
        return tuple(_convert(item, default[0] if default else 0, key, may_be_negative=True) for item in items)
    kind = type(default)
    if kind not in _KINDS:
        return value
    if kind is float and type(value) is int:
        value = float(value)
    is_number = kind in (int, float)
    is_valid = type(value) is kind
    if is_valid and is_number:
        is_valid = -math.inf < value < math.inf and (may_be_negative or value >= 0)
    if not is_valid:
        floor = " from 0" if is_number and not may_be_negative else ""
        raise InputError(f"The option {key} is {value!r}, but must be {_KINDS[kind]}{floor}.")
    return value
