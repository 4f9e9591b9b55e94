"""Lays out and prints lines. Users' text stays text, in a terminal and in a spreadsheet."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

Facts = dict[str, Any]
Row = tuple[str, str]  # a label and its text
_DIRECTION_MARKS = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: object) -> str:
    """Return the text as one line, with whatever a terminal would obey spelled out."""
    return "".join(
        c.encode("unicode_escape").decode()
        if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") or c in _DIRECTION_MARKS
        else c
        for c in str(text)
    )


def show(lines: Iterable[str], file: TextIO | None = None) -> None:
    for line in lines:
        print(printable(line), file=file, flush=True)


def show_json(value: Any) -> None:
    show(json.dumps(value, indent=2).splitlines())


def warning_lines(messages: Iterable[str]) -> list[str]:
    return [f"Warning: {message}" for message in messages]


def csv_cell(text: str) -> str:
    """Return the text, after an apostrophe if a spreadsheet would run it as a formula."""
    text = printable(text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[0-9]+", text)
    return "'" + text if is_formula else text


def labelled(rows: Sequence[Row]) -> list[str]:
    width = max([9, *(len(label) for label, _ in rows)])
    return [f"  {label:<{width}}  {text}" for label, text in rows]


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Align all columns to the right but the last, which holds a name of any width."""
    widths = [max(len(str(row[column])) for row in rows) for column in range(len(rows[0]) - 1)]
    return ["  " + "  ".join([*(str(x).rjust(width) for x, width in zip(row, widths)), str(row[-1])]) for row in rows]
