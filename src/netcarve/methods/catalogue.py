"""The built-in methods by name, and the options that they and the spaces take."""

import math
from typing import Any

from netcarve.errors import InputError
from netcarve.methods.base import Method
from netcarve.methods.darts.beta_darts import BetaDarts
from netcarve.methods.darts.darts_pt import DartsPt
from netcarve.methods.darts.drnas import DrNas
from netcarve.methods.darts.gdas import Gdas
from netcarve.methods.darts.method import Darts
from netcarve.methods.darts.pcdarts import PcDarts
from netcarve.methods.darts.pdarts import PDarts
from netcarve.methods.darts.proxyless import Proxyless
from netcarve.methods.oneshot.enas import Enas
from netcarve.methods.oneshot.fairnas import FairNas
from netcarve.methods.oneshot.sandwich import Sandwich
from netcarve.methods.oneshot.single_path import SinglePath
from netcarve.methods.zero_cost import MostMacs, MostParams, Naswot, SynFlow
from netcarve.models.space import Values

DEFAULT, TRANSFER = "carve", "transfer"  # their winners keep their weights
METHODS: dict[str, type[Method]] = {
    "spos": SinglePath,
    "fairnas": FairNas,
    "sandwich": Sandwich,
    "enas": Enas,
    "darts": Darts,
    "pcdarts": PcDarts,
    "pdarts": PDarts,
    "betadarts": BetaDarts,
    "dartspt": DartsPt,
    "drnas": DrNas,
    "gdas": Gdas,
    "proxyless": Proxyless,
    "naswot": Naswot,
    "synflow": SynFlow,
    "params": MostParams,
    "macs": MostMacs,
}


def sorted_out(given: Values, *owners: Values) -> list[dict[str, Any]]:
    """The given options, each with the first owner whose defaults have it, and of that default's type."""
    shares: list[dict[str, Any]] = [{} for _ in owners]
    for key, value in given.items():
        if (index := next((i for i, defaults in enumerate(owners) if key in defaults), None)) is None:
            known = ", ".join(dict.fromkeys(name for defaults in owners for name in defaults))
            raise InputError(
                f"There is no option {key!r} here. " + (f"There are: {known}." if known else "Leave it out.")
            )
        shares[index][key] = _like(owners[index][key], value, key)
    return shares


def _like(default: Any, value: Any, key: str, signed: bool = False) -> Any:
    if isinstance(default, tuple | list):
        items = value if isinstance(value, tuple | list) else [value]
        return tuple(_like(default[0] if default else 0, item, key, signed=True) for item in items)
    if not isinstance(default, int | float | str):
        return value
    if isinstance(default, float) and type(value) is int:
        value = float(value)
    if type(value) is not type(default) or not (
        isinstance(value, str) or (-math.inf if signed else -1e-30) < value < math.inf
    ):
        kind = {bool: "true or false", int: "a whole number", float: "a number", str: "a name"}[type(default)]
        floor = " from 0" * (type(default) in (int, float) and not signed)
        raise InputError(f"The option {key} is {value!r}, but must be {kind}{floor}.")
    return value
