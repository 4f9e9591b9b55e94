"""Lays out and prints lines."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from netcarve.safe_text import printable

Facts = dict[str, Any]
Row = tuple[str, str]  # a label and its text


def show(lines: Iterable[str], file: TextIO | None = None) -> None:
    for line in lines:
        print(printable(line), file=file, flush=True)


def show_json(value: Any) -> None:
    show(json.dumps(value, indent=2).splitlines())


def warning_lines(messages: Iterable[str]) -> list[str]:
    return [f"Warning: {message}" for message in messages]


def labelled(rows: Sequence[Row]) -> list[str]:
    width = max([9, *(len(label) for label, _ in rows)])
    return [f"  {label:<{width}}  {text}" for label, text in rows]


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Align all columns to the right but the last, which holds a name of any width."""
    widths = [max(len(str(row[column])) for row in rows) for column in range(len(rows[0]) - 1)]
    return ["  " + "  ".join([*(str(x).rjust(width) for x, width in zip(row, widths)), str(row[-1])]) for row in rows]
