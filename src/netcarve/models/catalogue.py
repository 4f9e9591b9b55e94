"""The built-in spaces and networks by name, and the reading of an architecture in any of its forms."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from netcarve.errors import InputError
from netcarve.models.capsules.space import PUBLISHED as CAPSNET
from netcarve.models.capsules.space import CapsuleSpace
from netcarve.models.darts import nni_files
from netcarve.models.darts.genotype import Genotype
from netcarve.models.darts.published import PUBLISHED
from netcarve.models.darts.space import DartsSpace
from netcarve.models.macro import MacroSpace
from netcarve.models.nb201 import Nb201Space
from netcarve.models.own import OwnSpace
from netcarve.models.resnet.space import ResNetSpace
from netcarve.models.space import ElasticSpace, Space, Values
from netcarve.models.spos import LABELS, ShuffleNetSpace
from netcarve.models.spos import PUBLISHED as SPOS
from netcarve.space import Architecture
from netcarve.space.numbering import relabelled

_TABULATED = (Nb201Space, MacroSpace)
SPACES: dict[str, type[Space]] = {
    space.name: space for space in (ElasticSpace, DartsSpace, ShuffleNetSpace, CapsuleSpace, ResNetSpace, *_TABULATED)
}
NAMED: dict[str, Values] = {name: cells._asdict() for name, cells in PUBLISHED.items()} | {
    "SPOS": SPOS,
    "CapsNet": CAPSNET,
}
_LARGEST_FILE = 100_000_000


def space_of(architecture: Values) -> type[Space]:
    """The built-in space that an architecture's labels belong to, or else the class of users' own."""
    if set(Genotype._fields) & set(architecture) or any(map(nni_files.LABEL.fullmatch, architecture)):
        return DartsSpace
    for kind in _TABULATED:
        if set(kind.labels) == set(architecture) - set(kind.size) and architecture[kind.labels[0]] in kind.operations:
            return kind
    if len(set(LABELS) & set(relabelled(architecture, LABELS))) > len(LABELS) // 2:
        return ShuffleNetSpace
    if {"primary.kinds", "routing.rounds"} & set(architecture):
        return CapsuleSpace
    if {"block", "resolution", "stages"} <= set(architecture):
        return ResNetSpace
    return ElasticSpace if {"stem.width", "stem.reduction", "stem.stride"} & set(architecture) else OwnSpace


def space_called(name: str) -> type[Space]:
    """Enough to describe an architecture, with none of a user's code."""
    return SPACES.get(name, OwnSpace)


def is_code(text: str) -> bool:
    """Whether it is how a benchmark's table writes an architecture."""
    return any(kind.from_code(text.strip()) for kind in _TABULATED)


def named(name: str) -> Values | None:
    return next((values for known, values in NAMED.items() if known.lower() == name.lower()), None)


def genotype(source: str) -> Genotype:
    """From a published name such as "PDARTS", a genotype's text, or a file or run folder that holds one."""
    return Genotype.of(DartsSpace.checked(read_architecture(source)))


def read_architecture(source: Any) -> Architecture:
    """From a mapping, a genotype or its text, a name, a file or a run folder. It is not checked against a space."""
    if hasattr(source, "_asdict"):
        return Architecture(Genotype.of(source._asdict())._asdict())
    if isinstance(source, Mapping):
        return Architecture(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"An architecture is a mapping, a file, a name or a genotype, not a {type(source).__name__}.")
    if isinstance(source, str) and (values := named(source)):
        return Architecture(values)
    text, name = os.fspath(source), None
    if re.fullmatch(r"[\[(]?(\d[ ,]*){20}[\])]?", text.strip()) and not os.path.exists(text):
        return Architecture(dict(zip(LABELS, map(int, re.findall(r"\d", text)))))
    if not os.path.exists(path := Path(os.path.expanduser(text))):
        if coded := next(filter(None, (kind.from_code(text.strip()) for kind in _TABULATED)), None):
            return coded
        if "Genotype" in text and "(" in text:
            return Architecture(Genotype.parse(text)._asdict())
        place, _, name = str(path).rpartition(":")
        if not os.path.isfile(path := Path(place)):
            raise InputError(
                f"There is no architecture {text!r}. Give an architecture.json, a run folder, a genotype or its "
                f"file, or a name: {', '.join(['default', *NAMED])}."
            )
    if path.is_dir():
        logged = (path / "log.txt").exists() and not (path / "settings.json").exists()
        path /= "log.txt" if logged else "architecture.json"
    return Architecture.load(path) if path.suffix.lower() == ".json" else _from_text(path, name)


def _from_text(path: Path, name: str | None) -> Architecture:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{path} is too large to be an architecture or a log. Copy the genotype out of it.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    if text.lstrip().startswith("{"):
        return Architecture.from_json(text)
    if "Genotype" not in text:
        raise InputError(
            f"{path} is not valid JSON and holds no genotype. Give an architecture.json, or a genotype's file."
        )
    try:
        return Architecture(Genotype.parse(text, name)._asdict())
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
