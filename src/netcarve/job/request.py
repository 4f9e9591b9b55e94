"""What the user asked for, checked before any work is done."""

import operator
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netcarve.data.augmentation import parse_kinds
from netcarve.data.sources import locate
from netcarve.errors import InputError
from netcarve.models import elastic
from netcarve.space import Architecture
from netcarve.units import parse_bytes, parse_count, parse_seconds, parse_size

NAMED_ARCHITECTURES = ("default",)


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


def make_request(data: Any, arch: Any = None, **given: Any) -> Request:
    def parsed(name: str, parse: Any) -> Any:
        return None if given[name] is None else parse(given[name], "--" + name.replace("_", "-"))

    if given["time"] is not None and given["epochs"] is not None:
        raise InputError("Give --time or --epochs, not both: each sets the length of the run.")
    size, kinds = parsed("image_size", parse_size), parse_kinds(given["augment"])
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
        arch=arch if arch is None or arch in NAMED_ARCHITECTURES else dict(read_architecture(arch)),
    )


def _limit(value: Any, what: str) -> int:
    return max(1, parse_count(value, what))  # 0 would read as no limit


def _whole(value: Any, what: str, least: int) -> int:
    if not (hasattr(value, "__index__") and least <= operator.index(value) < 2**63):
        raise InputError(f"{what} is {value!r}, but must be a whole number from {least}.")
    return operator.index(value)


def read_architecture(source: Any) -> Architecture:
    """From a mapping, an architecture file or a run folder."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not os.path.exists(path):
            raise InputError(
                f"There is no architecture {os.fspath(source)!r}. Give an architecture.json, a run folder, "
                f"or a name: {', '.join(NAMED_ARCHITECTURES)}."
            )
        source = Architecture.load(path / "architecture.json" if path.is_dir() else path)
    elastic.validate(architecture := Architecture(source))
    return architecture
