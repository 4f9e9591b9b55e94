"""The int8 model as C source, with an example for LiteRT for Microcontrollers."""

import logging
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from netcarve.export.targets.litert import Micro
from netcarve.export.templates import render
from netcarve.storage.schemas import MODEL

log = logging.getLogger(__name__)
# The resolver's methods that are not simply the operation's name in camel case.
_METHODS = {"PADV2": "PadV2"}
_PLAIN = frozenset(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789 _-.")


def _literal(text: str) -> str:
    """Return a C string of the text's UTF-8. An octal escape has three digits, so it takes in nothing after it."""
    content = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in content) + '"'


class CSource(Micro):
    name = "c"
    file = "c/model.tflite"

    def companions(self, content: bytes, entry: Mapping[str, Any], folder: Path) -> dict[str, bytes]:
        decision = self.metadata.get("decision") or {}
        if decision.get("unknown"):
            log.warning("The C example does not tell unknown pictures. It gives each picture its likeliest class.")
        rules = decision.get("recall", {})
        classes = self.metadata["classes"]
        values = {**entry} | {
            "format": MODEL.format,
            "size": len(content),
            "rows": textwrap.wrap(" ".join(f"{byte}," for byte in content), 116),
            "methods": [_METHODS.get(name, name.title().replace("_", "")) for name in entry["operations"]],
            "names": [_literal(name) for name in classes],
            "scores": self.metadata["scores"],
            "resize": self.metadata["resize"]["mode"],
            "temperature": float(decision.get("temperature") or 1),
            "thresholds": {classes.index(name): float(rule["threshold"]) for name, rule in rules.items()},
        }
        return {f"c/{name}": render(name, values) for name in ("model_data.h", "model_data.c", "example.cpp")}
