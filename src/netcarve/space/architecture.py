"""One network of a space, as data."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from netcarve import storage
from netcarve.errors import InputError
from netcarve.files import read_json
from netcarve.storage.schemas import ARCHITECTURE


def plain_value(value: Any, label: str | None) -> Any:
    """Return a choice's value in a form that is hashable and survives JSON."""
    if type(value) in (int, str):  # the usual case, and planning asks a hundred thousand times
        return value
    if isinstance(value, list | tuple):
        return tuple(plain_value(item, label) for item in value)
    if hasattr(value, "tolist"):  # of NumPy or PyTorch
        return plain_value(value.tolist(), label)
    if isinstance(value, Mapping) and "_idx" in value:  # as NNI's tuners write a choice
        return plain_value(value["_idx"], label)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InputError(f"{label!r} has the value {value!r}. Use text, finite numbers or lists of those.")


class Architecture(Mapping[str, Any]):
    """A frozen, hashable mapping from each choice's label to its value. `|` gives a changed copy.

    Args:
        values: The value of each label: text, a finite number, None, or a list of those.
        **more: Further labels and their values.
    """

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        merged = {**(values or {}), **more}
        self._values = {str(label): plain_value(value, label) for label, value in merged.items()}

    def __getitem__(self, label: str) -> Any:
        return self._values[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __or__(self, changes: Mapping[str, Any]) -> "Architecture":
        return Architecture({**self._values, **changes})

    def __repr__(self) -> str:
        return f"Architecture({self._values!r})"

    def to_json(self) -> str:
        """Return the text that `from_json` reads."""
        return json.dumps(self._stored(), indent=2)

    def save(self, path: str | os.PathLike[str], **about: Any) -> None:
        """Write a JSON file at `path`. `about` adds fields to it, beside the choices."""
        storage.write(Path(path), ARCHITECTURE, self._stored() | about)

    def _stored(self) -> dict[str, Any]:
        return {"format": ARCHITECTURE.format, "choices": self._values}

    @classmethod
    def from_json(cls, text: str | bytes) -> "Architecture":
        """Read what `to_json` wrote, or a bare object from label to value."""
        try:
            content = json.loads(text)
        except ValueError as error:
            raise InputError(f"The architecture is not valid JSON: {error}.") from error
        if not isinstance(content, dict):
            raise InputError("An architecture must be a JSON object from label to value.")
        return cls._from_content(content, "The architecture")

    @classmethod
    def _from_content(cls, content: dict[str, Any], source: object) -> "Architecture":
        if isinstance(content.get("choices"), dict):
            return cls(storage.checked(content, ARCHITECTURE, source)["choices"])
        return cls(content)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Architecture":
        """Read the JSON file at `path`, as `from_json` reads text."""
        return cls._from_content(read_json(Path(path)), path)
