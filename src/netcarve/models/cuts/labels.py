"""The labels of a cut's architecture, which can be read without the network.

network                    where the weights came from
resolution                 the side to which a first layer resizes the picture, which keeps its proportions
end                        "head", or the last layer before an early end
LAYER (block)              "keep" or "drop", for a residual block
LAYER (64 channels)        how many of them stay. Likewise "(32 groups)" and "(12 heads)".
"""

import itertools
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from netcarve.errors import InputError
from netcarve.space import Architecture

NETWORK = "network"
RESOLUTION = "resolution"
END = "end"
NATURAL_END = "head"
KEEP = "keep"
DROP = "drop"
_BLOCK_SUFFIX = " (block)"
_GROUP = re.compile(r"(.*) \((\d+) (channels|groups|heads)\)", re.DOTALL)
_LINE = 90  # characters


def block_label(name: str) -> str:
    return name + _BLOCK_SUFFIX


def group_label(name: str, size: int, noun: str) -> str:
    return f"{name} ({size} {noun})"


def is_cut(architecture: Mapping[str, Any]) -> bool:
    return {NETWORK, RESOLUTION, END} <= set(architecture)


def validate(architecture: Mapping[str, Any]) -> Architecture:
    """Check what can be checked of an architecture without its network."""
    if not is_cut(architecture):
        raise InputError(
            "The architecture is not a cut of a trained network. Give the folder of a run that had --model or "
            "--pretrained, or leave those out."
        )
    for label, value in architecture.items():
        group = _GROUP.fullmatch(label)
        if group:
            is_valid = type(value) is int and 1 <= value <= int(group[2])
        elif label == RESOLUTION:
            is_valid = type(value) is int and 1 <= value <= 4096
        elif label.endswith(_BLOCK_SUFFIX):
            is_valid = value in (KEEP, DROP)
        else:
            is_valid = label in (NETWORK, END) and isinstance(value, str)
        if not is_valid:
            raise InputError(f"{label!r} cannot be {value!r} in a cut. Compare with a run's architecture.json.")
    return Architecture(architecture)


def describe(architecture: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return rows that say what a cut takes out of its network."""
    rows = [("resolution", f"{architecture[RESOLUTION]} pixels a side")]
    if architecture[END] != NATURAL_END:
        rows.append(("end", f"after {architecture[END]}, without the stages that follow"))
    blocks = [label.removesuffix(_BLOCK_SUFFIX) for label, value in architecture.items() if value == DROP]
    if blocks:
        rows.append(("blocks", f"without {some_of(blocks)}"))
    groups = [(_GROUP.fullmatch(label), value) for label, value in architecture.items()]
    narrowed = [f"{group[1]} {kept}/{group[2]}" for group, kept in groups if group and kept < int(group[2])]
    rows.append(("widths", some_of(narrowed) if narrowed else "as in the original"))
    return rows


def some_of(names: list[str]) -> str:
    """List as many names as fit on a line, and count the rest."""
    ends = itertools.accumulate(len(name) + 2 for name in names)
    shown = [name for name, end in zip(names, ends) if end <= _LINE] or names[:1]
    rest = len(names) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest > 0 else "")


def common_path(names: list[str]) -> str:
    """Return the path of the innermost module that holds all these layers."""
    return posixpath.commonpath([name.replace(".", "/").lstrip("/") for name in names]).replace("/", ".")
