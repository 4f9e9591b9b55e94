"""The built-in spaces and networks by name, and the reading of an architecture in any of its forms."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from netcarve.errors import InputError
from netcarve.files import read_bytes
from netcarve.models.capsules.space import CapsuleSpace
from netcarve.models.cuts.space import CutSpace
from netcarve.models.darts.genotype import Genotype
from netcarve.models.darts.space import DartsSpace
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.macro import MacroSpace
from netcarve.models.nb201 import Nb201Space
from netcarve.models.own import OwnSpace
from netcarve.models.resnet.space import ResNetSpace
from netcarve.models.space import Space, Values
from netcarve.models.spos import ShuffleNetSpace
from netcarve.space import Architecture
from netcarve.text_files import decode_text

SPACES: dict[str, type[Space]] = {
    "elastic": ElasticSpace,
    "darts": DartsSpace,
    "shufflenet": ShuffleNetSpace,
    "capsnet": CapsuleSpace,
    "resnet": ResNetSpace,
    "nb201": Nb201Space,
    "macro": MacroSpace,
}
NAMED = {name: architecture for space in SPACES.values() for name, architecture in space.info.named.items()}
_LARGEST_FILE = 100_000_000
_LONGEST_LABEL = 1000


def space_of(architecture: Values) -> type[Space]:
    """Return the built-in space that an architecture's labels belong to, or else the class of users' own."""
    # The default space is asked last, since others share its label "stem.width".
    spaces: list[type[Space]] = [CutSpace, *sorted(SPACES.values(), key=lambda space: space is ElasticSpace)]
    return next((space for space in spaces if space.info.recognises(architecture)), OwnSpace)


def space_called(name: str) -> type[Space]:
    """Return a run's space. A user's gives a class with enough `info` to describe it, and loads none of their code."""
    return CutSpace if name == CutSpace.info.name else SPACES.get(name, OwnSpace)


def from_code(text: str) -> Architecture | None:
    """Read an architecture in a space's short form, such as a benchmark's digits. Return None for any other text."""
    for space in SPACES.values():
        if architecture := space.info.from_code(text.strip()):
            return architecture
    return None


def named(name: str) -> Values | None:
    """Return the published architecture of that name, in upper or lower case."""
    return next((values for known, values in NAMED.items() if known.lower() == name.lower()), None)


def genotype(source: str) -> Genotype:
    """Read a genotype. Nothing in a file is run.

    Args:
        source: A published name such as "PDARTS", a genotype's text, or a file or run folder that holds one.
    """
    return Genotype.of(DartsSpace.info.validate(read_architecture(source)))


def read_architecture(source: Any) -> Architecture:
    """Read a mapping, a genotype or its text, a name, a code, a file or a run folder. No space checks it yet."""
    if isinstance(source, str) and not source:
        raise InputError("The architecture's name is empty. Give a file, a run folder, a genotype or a name.")
    try:
        architecture = _read_any_form(source)
    except RecursionError as error:
        raise InputError(
            "The architecture's values are nested too deeply. Compare with an architecture.json."
        ) from error
    if any(len(label) > _LONGEST_LABEL for label in architecture):
        raise InputError(
            f"A label of the architecture has over {_LONGEST_LABEL} characters. Compare with an architecture.json."
        )
    return architecture


def _read_any_form(source: Any) -> Architecture:
    if hasattr(source, "_asdict"):
        return Architecture(Genotype.of(source._asdict())._asdict())
    if isinstance(source, Mapping):
        return Architecture(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"An architecture is a mapping, a file, a name or a genotype, not a {type(source).__name__}.")
    published = named(source) if isinstance(source, str) else None
    if published:
        return Architecture(published)
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))
    if os.path.exists(path):
        return _from_path(path)
    if architecture := from_code(text):
        return architecture
    if "Genotype" in text and "(" in text:
        return Architecture(Genotype.parse(text)._asdict())
    file, _, name = str(path).rpartition(":")
    if os.path.isfile(file):
        return _from_path(Path(file), name)
    raise InputError(
        f"There is no architecture {text!r}. Give an architecture.json, a run folder, a genotype or its "
        f"file, or a name: {', '.join(['default', *NAMED])}."
    )


def _from_path(path: Path, name: str | None = None) -> Architecture:
    """Read a file or a run folder. `name` chooses among the genotypes of a file."""
    if path.is_dir():
        only_log = (path / "log.txt").exists() and not (path / "settings.json").exists()
        path /= "log.txt" if only_log else "architecture.json"
    if os.path.isfile(path) and path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{path} is too large to be an architecture or a log. Copy the genotype out of it.")
    return Architecture.load(path) if path.suffix.lower() == ".json" else _from_text(path, name)


def _from_text(path: Path, name: str | None) -> Architecture:
    text, _ = decode_text(read_bytes(path))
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
