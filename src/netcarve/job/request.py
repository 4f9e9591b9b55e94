"""What the user asked for, checked before any work is done."""

import json
import operator
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from netcarve.data.augmentation import parse_kinds
from netcarve.data.dataset import listing
from netcarve.data.sources import locate
from netcarve.errors import InputError
from netcarve.methods.catalogue import DEFAULT, METHODS
from netcarve.methods.searchers import SEARCHERS
from netcarve.models.catalogue import SPACES, read_architecture, space_called, space_of
from netcarve.models.own import OwnSpace
from netcarve.models.space import ElasticSpace
from netcarve.own_code import is_reference, load, reference_to
from netcarve.space import Architecture
from netcarve.units import parse_bytes, parse_count, parse_seconds, parse_size


@dataclass(frozen=True)
class Request:
    """Plain JSON values throughout. None leaves a choice to netcarve."""

    data: str
    arch: str | dict[str, Any] | None  # None for a search
    time: float | None
    epochs: int | None
    max_macs: int | None
    max_params: int | None
    image_size: list[int] | None
    augment: list[str] | None
    seed: int
    device: str
    memory: int | None
    method: str
    space: str
    searcher: str | None
    options: dict[str, Any]
    paper: bool = False  # follow the P-DARTS paper's protocol, not netcarve's
    devices: int | None = None  # processes to start on this machine
    objects: dict[str, Any] = field(default_factory=dict)  # those given from Python, which alone are not stored

    def own(self, what: str) -> Any:
        """The user's own space, method or searcher."""
        return self.objects[what] if what in self.objects else load(getattr(self, what), what)


def live_objects(**given: Any) -> dict[str, Any]:
    return {what: thing for what, thing in given.items() if not isinstance(thing, str | os.PathLike | None)}


def make_request(
    data: Any, arch: Any = None, method: Any = None, space: Any = None, options: Any = None, **given: Any
) -> Request:
    def parsed(name: str, parse: Any) -> Any:
        return None if given.get(name) is None else parse(given[name], "--" + name.replace("_", "-"))

    if given.get("time") is not None and given.get("epochs") is not None:
        raise InputError("Give --time or --epochs, not both: each sets the length of the run.")
    if not isinstance(options or {}, Mapping):
        raise InputError(f"options must map names to values, as {{'order': 2}} does, not be {options!r}.")
    size, kinds = parsed("image_size", parse_size), parse_kinds(given.get("augment", "auto"))
    arch = arch if arch is None or arch == "default" else read_architecture(arch)
    parts = {"method": method, "space": space, "searcher": given.get("searcher")}
    method, space, searcher = _parts(arch, **parts)
    return Request(
        time=parsed("time", parse_seconds),
        epochs=parsed("epochs", lambda value, what: _whole(value, what, 1)),
        max_macs=parsed("max_macs", _limit),
        max_params=parsed("max_params", _limit),
        image_size=size and list(size),
        augment=None if kinds is None else list(kinds),
        seed=_whole(given["seed"], "--seed", 0),
        device=str(given["device"] or "auto"),
        memory=parsed("memory", parse_bytes),
        data=locate(data),
        arch=_plain(space_called(space).checked(arch)) if isinstance(arch, Mapping) else arch,
        method=method,
        space=space,
        searcher=searcher,
        objects=live_objects(**parts),
        options=_plain(options or {}),
        devices=parsed("devices", lambda value, what: _whole(value, what, 1)),
        paper=given.get("paper", False),
    )


def _limit(value: Any, what: str) -> int:
    return max(1, parse_count(value, what))  # 0 would read as no limit


def _whole(value: Any, what: str, least: int) -> int:
    if not (hasattr(value, "__index__") and least <= operator.index(value) < 2**63):
        raise InputError(f"{what} is {value!r}, but must be a whole number from {least}.")
    return operator.index(value)


def parse_options(assignments: Iterable[str]) -> dict[str, Any]:
    """From the texts of --set, such as "order=2" or "add_layers=0,3,6"."""

    def value(text: str) -> Any:
        with suppress(ValueError):
            return json.loads(text.lower())
        with suppress(ValueError):
            return float(text)
        return text

    options = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals and text):
            raise InputError(f"--set takes NAME=VALUE, such as order=2, not {assignment!r}.")
        values = [value(part.strip()) for part in text.split(",") if part.strip()]
        options[name.replace("-", "_")] = values if "," in text else values[0]
    return options


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """As it comes back from settings.json, so that a repeated request equals the stored one."""
    return json.loads(json.dumps(dict(Architecture(values))))


def _named(given: Any, known: Iterable[str], what: str, default: str) -> str:
    """A built-in name, or the reference to something of the user's."""
    if not isinstance(given, str) or is_reference(given):
        return reference_to(given, default)
    if (name := given.lower().replace("-", "")) not in known:
        raise InputError(f"There is no {what} {given!r}. Give one of {', '.join(known)}, or your own as FILE.py:NAME.")
    return name


def _parts(arch: Any, method: Any, space: Any, searcher: Any) -> tuple[str, str, str | None]:
    """The method and the space default to those that suit each other."""
    searcher = None if searcher is None else _named(searcher, SEARCHERS, "searcher", "Searcher")
    space = None if space is None else _named(space, SPACES, "space", "build")
    if isinstance(arch, Mapping) and (space := space or space_of(arch).name) == OwnSpace.name:
        raise InputError(
            f"The architecture's labels ({listing(list(arch))}) are not those of a built-in space. Give the space "
            "that it is from, with --space FILE.py:build."
        )
    if arch is not None:
        return "train", space or ElasticSpace.name, None
    suited = "spos" if searcher else space_called(space or ElasticSpace.name).method
    method = suited if method is None else _named(method, (DEFAULT, *METHODS), "method", "Method")
    own = ElasticSpace.name if method == DEFAULT else METHODS.get(method, METHODS["spos"]).default_space
    return method, space or own, searcher
